"""Find the parser behind each launch command, and behind each recipe that a command names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape
from pathlib import Path

from regraft_compat.claims.names import Importable
from regraft_compat.disk import Refused
from regraft_compat.scanning import installs
from regraft_compat.scanning.files import FileKind, module_name, read_source
from regraft_compat.scanning.inventory import Recipe, Usage
from regraft_compat.scanning.recipes.launches import VLLM_SERVER, Launch, launch_in
from regraft_compat.scanning.recipes.parsers import VLLM_SERVE, Parser, Setting, any_of, of_trl_script
from regraft_compat.scanning.recipes.scripts import commands_in, examples_in
from regraft_compat.scanning.recipes.shell import UNKNOWN
from regraft_compat.scanning.recipes.yaml_keys import read_keys
from regraft_compat.scanning.values import Location, Use

_HAVE_COMMANDS = ("shell", "make", "notebook")
_MAY_PARSE = re.compile(rb"TrlParser|HfArgumentParser|Parser\((?<!\bArgumentParser\()")


class Linker:
    """The files to check may be few, but their scripts and commands are sought in the whole project."""

    def __init__(
        self,
        usage: Usage,
        root: Path,
        everything: Callable[[], Mapping[Path, FileKind]],
        parser_of: Callable[[Path], Parser | None],
    ) -> None:
        self._usage, self._root, self._everything, self._parser_of = usage, root, everything, parser_of
        self._linked: dict[Path, list[Parser]] = defaultdict(list)  # by a recipe's resolved path

    def read(self, documents: Mapping[Path, FileKind], named: Sequence[Path]) -> None:
        for path, kind in documents.items():
            if kind in _HAVE_COMMANDS:
                self._read_commands(path, kind)
            elif kind == "python" and (specifiers := installs.by_metadata(_content(path))):
                self._usage.installs[str(path)] = specifiers
        recipes = {path.resolve(): path for path, kind in documents.items() if kind == "recipe"}
        if recipes:
            self._link_from_elsewhere({path.resolve() for path in documents})
        # JSON is not looked for, but a command may name it.
        folders = [path.resolve() for path in named]
        for path in self._linked:
            if path.suffix == ".json" and any(map(path.is_relative_to, folders)):
                recipes.setdefault(path, Path(os.path.relpath(path)))
        for resolved, path in recipes.items():
            self._read_recipe(path, self._linked.get(resolved, []), path in named)

    def _read_commands(self, path: Path, kind: FileKind) -> None:
        usage, doubts = self._usage, list[str]()
        try:
            commands = list(commands_in(path, kind, doubts.append))
        except Refused as error:
            usage.unread.append(f"{path} {error}")
            usage.read.discard(str(path))
            return
        if kind == "notebook" and (specifiers := installs.by_commands(command for _, command in commands)):
            usage.installs[str(path)] = specifiers
        for cell, command in commands:
            if not (launch := launch_in(command)):
                continue
            where = Location(str(path), cell, launch.line)
            if launch.trl_module:
                usage.uses.append(Use(Importable(launch.trl_module), "import", True, where))
            if parser := self._link(launch, path):
                flags = (
                    Setting(
                        flag.name.replace("-", "_"), Location(str(path), cell, flag.line), (flag.value or "",)
                    )
                    for flag in launch.flags
                )
                usage.uses += parser.uses(flags, flags=True)
                if launch.is_open:
                    doubts.append(f"{where} passes arguments that are known only when it runs")
            elif launch.flags and UNKNOWN in launch.script.rpartition("/")[2]:
                doubts.append(f"{where} passes flags to a script whose name is known only when it runs")
            elif launch.flags and launch.script in command.words and not self._find(launch.script, path):
                name = launch.script.rpartition("/")[2]
                doubts.append(f"{where} passes flags to {name}, which is not in the project")
        usage.skipped += dict.fromkeys(doubts)
        if kind != "notebook" and not doubts:
            usage.read.add(str(path))

    def _link_from_elsewhere(self, done: set[Path]) -> None:
        for path, kind in self._files.items():
            try:
                if kind in _HAVE_COMMANDS and path not in done:
                    commands = [command for _, command in commands_in(path, kind, lambda doubt: None)]
                else:
                    commands = list(examples_in(path)) if kind == "prose" or path in self._parsers else []
            except Refused:
                continue  # it is not among the files to check
            for launch in filter(None, map(launch_in, commands)):
                self._link(launch, path)

    def _link(self, launch: Launch, origin: Path) -> Parser | None:
        parser = self._parser_for(launch, origin)
        if parser and parser.reads_recipes and launch.recipe and UNKNOWN not in Path(launch.recipe).name:
            found = self._find(launch.recipe, origin)
            if len(found) == 1:
                self._linked[found[0]].append(parser)
        return parser

    def _parser_for(self, launch: Launch, origin: Path) -> Parser | None:
        if module := launch.trl_module:
            return of_trl_script(module)
        if launch.script == VLLM_SERVER:
            return VLLM_SERVE
        if launch.script == UNKNOWN or not (launch.flags or launch.recipe or launch.is_open):
            return None
        scripts = self._find(launch.script, origin)
        scripts = scripts or self._find(launch.script.removesuffix(".py") + "/__main__.py", origin)
        if len(scripts) == 1 and scripts[0] in self._parsers:
            return self._parsers[scripts[0]]
        parsers = [parser for script in scripts for parser in self._parsers_near(script)]
        return any_of(parsers) if parsers else None

    def _parsers_near(self, script: Path) -> list[Parser]:
        """Its own, or else those of the modules that it imports."""
        if script in self._parsers:
            return [self._parsers[script]]
        lines = re.findall(rb"^\s*(?:from|import) .*", _content(script), re.MULTILINE)
        words = set(re.findall(r"\w+", b" ".join(lines).decode(errors="replace")))
        return [p for path, p in self._parsers.items() if module_name(path).rpartition(".")[2] in words]

    def _find(self, written: str, origin: Path) -> list[Path]:
        """The folder that a command runs in is not known: the file's, the project's, or any other."""
        for folder in (origin.parent, self._root):
            if UNKNOWN not in written and os.path.isfile(folder / written):
                return [(folder / written).resolve()]
        *folders, name = written.split("/")
        tail = re.split(rf"(?:^|/)(?:\.\.?|[^/]*{UNKNOWN}[^/]*)(?=/)", "/".join([*folders, ""]))[-1]
        pattern = "*/" + escape((tail + name).lstrip("/")).replace(UNKNOWN, "*")
        candidates = self._scripts if UNKNOWN in name else self._by_name.get(name, [])
        return [path for path in candidates if fnmatchcase(path.as_posix(), pattern)]

    def _read_recipe(self, path: Path, parsers: list[Parser], named: bool) -> None:
        usage = self._usage
        candidates = [p for p in self._parsers.values() if p.reads_recipes and not parsers]
        if not parsers and not candidates:
            return usage.leave_recipe(str(path), named)
        try:
            keys = read_keys(path)
        except Refused as error:
            is_template = not (parsers or named) and b"{{" in _content(path)
            hint = "" if parsers or named else "; if it is no recipe, add it to `exclude`"
            return (usage.skipped if is_template else usage.unread).append(f"{path} {error}{hint}")
        settings = [
            Setting(key, Location(str(path), 0, line), values) for key, (line, values) in keys.items()
        ]
        if not settings:
            usage.leave_recipe(str(path), named)
        elif parsers:
            usage.uses += (use for parser in parsers for use in parser.uses(settings, flags=False))
            usage.read.add(str(path))
        else:
            usage.recipes.append(Recipe(str(path), settings, candidates, named))

    @cached_property
    def _files(self) -> dict[Path, FileKind]:
        return {path.resolve(): kind for path, kind in self._everything().items()}

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in self._files:
            paths[path.name].append(path)
        return paths

    @cached_property
    def _scripts(self) -> list[Path]:
        return [path for path, kind in self._files.items() if kind == "python"]

    @cached_property
    def _parsers(self) -> dict[Path, Parser]:
        likely = (path for path in self._scripts if _MAY_PARSE.search(_content(path)))
        return {path: parser for path in likely if (parser := self._parser_of(path))}


def _content(path: Path) -> bytes:
    try:
        return read_source(path)
    except Refused:
        return b""
