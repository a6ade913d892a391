"""setup.cfg, setup.py and built metadata. setup.py is read, never run."""

import ast
import configparser
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from regraft_compat.errors import BadUsage
from regraft_compat.project.declarations import Declarations, Line, Selection
from regraft_compat.project.files import read_bytes, read_text
from regraft_compat.project.formats import pip
from regraft_compat.sources.catalog import parse_requirement
from regraft_compat.sources.files import read_metadata, required_python
from regraft_compat.symbols import syntax

_EXTRA = re.compile(r'extra == "([^"]*)"')


class _Text(NamedTuple):
    """One line of a string in setup.py, and where that string is."""

    content: str
    rows: range
    column: int = 0


def read_built(path: Path, found: Declarations) -> None:
    content, fixed = read_bytes(path), "it is built from the project's source; edit that"
    found.python = found.python or required_python(content)
    lines = [line for text in read_metadata(content)[1] for line in found.parse(text, path, (), fixed=fixed)]
    by_extra: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        for extra in _EXTRA.findall(line.marker) or [""]:
            by_extra[extra].append(replace(line, marker=_given(extra, line.marker)))
    base = by_extra.pop("", [])
    found.selections.append(Selection("", base, is_base=True))
    found.selections += [Selection(extra, base + more) for extra, more in by_extra.items()]


def _given(extra: str, marker: str) -> str:
    """What is left to decide once this extra is asked for."""
    if _EXTRA.fullmatch(marker):
        return ""
    return _EXTRA.sub(lambda test: 'os_name != ""' if test[1] == extra else 'os_name == ""', marker)


def read_cfg(path: Path, found: Declarations) -> None:
    rows = read_text(path, "replace").splitlines()
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes="#")
    try:
        parser.read_file(rows)
    except configparser.Error:
        raise BadUsage(f"{path} is not a valid configuration file") from None

    def listed(section: str, option: str) -> list[Line]:
        value = parser.get(section, option, fallback="").strip()
        if value.startswith("file:"):
            names = [name.strip() for name in value.removeprefix("file:").split(",")]
            return [line for name in names for line in pip.read(path.parent / name, found, name).lines]
        entries = value.splitlines()
        if len(entries) == 1 and not parse_requirement(entries[0]):
            entries = [entry.strip() for entry in entries[0].split(";")]
        row, lines = _find(rows, rf"\[{section}\]", 0), []
        row = _find(rows, rf"\s*{re.escape(option)}\s*[=:]", row)
        for entry in filter(None, entries):
            row = _find(rows, rf"([^#]*[=:;])?\s*{re.escape(entry)}\s*($|[#;])", row)
            lines += found.parse(entry, path, range(row, row + 1))
        return lines

    found.python = found.python or parser.get("options", "python_requires", fallback="").strip()
    base = listed("options", "install_requires") or listed("options", "install-requires")
    found.selections.append(Selection("", base, is_base=True))
    for name in parser.options(extras) if parser.has_section(extras := "options.extras_require") else ():
        found.selections.append(Selection(name, base + listed(extras, name)))


def _find(rows: list[str], pattern: str, start: int) -> int:
    return next((row for row in range(start, len(rows)) if re.match(pattern, rows[row], re.I)), start)


def read_py(path: Path, found: Declarations, otherwise: list[Line]) -> None:
    """`otherwise` is the base where the script names none, as when it reads requirements.txt."""

    def lines(texts: list[_Text], bare: bool = False) -> list[Line]:
        valid = (text for text in texts if parse_requirement(text.content))
        parsed = (
            line for text in valid for line in found.parse(text.content, path, text.rows, column=text.column)
        )
        return [line for line in parsed if bare or line.specifier]  # most lone words are no requirement

    try:
        tree = syntax.parse(syntax.decode(read_bytes(path)))
    except syntax.UNPARSABLE:  # a scan names it; its requirements are still there to see
        rows = enumerate(read_text(path, "replace").splitlines())
        texts = [
            _Text(text, range(n, n + 1))
            for n, row in rows
            for text in re.findall(r"""["']([^"']+)["']""", row)
        ]
        found.selections.append(Selection("", lines(texts), is_base=True))
        return
    script = _Script(tree)
    found.python = found.python or "".join(text.content for text in script.given("python_requires")[:1])
    base = lines(script.given("install_requires"), bare=True)
    found.selections.append(Selection("", base, is_base=True))
    taken = set(base)
    for name, texts in script.lists():
        if others := [line for line in lines(texts, bare=bool(name)) if line not in taken]:
            found.selections.append(Selection(name, (base or otherwise) + others))
            taken.update(others)


class _Script:
    def __init__(self, tree: ast.Module) -> None:
        self._nodes = list(ast.walk(tree))
        self._assigned = {
            syntax.dotted(target): node.value
            for node in tree.body
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
            for target in syntax.targets(node)
        }

    def given(self, keyword: str) -> list[_Text]:
        return [text for value in self._values(keyword) for text in self._texts(value, set())]

    def lists(self) -> Iterator[tuple[str, list[_Text]]]:
        """The extras by name; then every other list and string, since any may end up a requirement."""
        for table in self._values("extras_require"):
            table = self._assigned.get(syntax.dotted(table), table)
            if isinstance(table, ast.Dict):
                for key, value in zip(table.keys, table.values, strict=True):
                    yield syntax.string(key) or "", self._texts(value, set())
        for node in self._nodes:
            if isinstance(node, ast.List | ast.Tuple | ast.Set):
                yield "", [text for item in node.elts for text in _rows(item)]
        yield from (("", _rows(node)) for node in self._nodes if isinstance(node, ast.Constant))

    def _values(self, keyword: str) -> list[ast.expr]:
        return [node.value for node in self._nodes if isinstance(node, ast.keyword) and node.arg == keyword]

    def _texts(self, node: ast.expr, seen: set[str]) -> list[_Text]:
        if isinstance(node, ast.Name) and node.id in self._assigned and node.id not in seen:
            seen.add(node.id)
            return self._texts(self._assigned[node.id], seen)
        if isinstance(node, ast.BinOp | ast.List | ast.Tuple | ast.Starred):
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            return [text for part in parts for text in self._texts(part, seen)]
        return _rows(node)


def _rows(node: ast.expr) -> list[_Text]:
    place = range(node.lineno - 1, node.end_lineno or node.lineno), node.col_offset
    return [_Text(row.strip(), *place) for row in (syntax.string(node) or "").splitlines() if row.strip()]
