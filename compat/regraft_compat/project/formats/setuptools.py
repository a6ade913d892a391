"""setup.cfg, setup.py and built metadata. setup.py is read, never run."""

import ast
import configparser
import re
from collections.abc import Iterator
from pathlib import Path

from regraft_compat.errors import BadUsage
from regraft_compat.project.declarations import Declarations, Line, Selection
from regraft_compat.project.files import read_bytes, read_text
from regraft_compat.project.formats import pip
from regraft_compat.sources.catalog import parse_requirement
from regraft_compat.sources.files import read_metadata, required_python
from regraft_compat.symbols import syntax


def read_built(path: Path, found: Declarations) -> None:
    content, fixed = read_bytes(path), "it is built from the project's source; edit that"
    found.python = found.python or required_python(content)
    lines = [line for text in read_metadata(content)[1] for line in found.parse(text, path, (), fixed=fixed)]
    found.selections.append(Selection("", lines, is_base=True))


def read_cfg(path: Path, found: Declarations) -> None:
    text, parser = read_text(path, "replace"), configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(text)
    except configparser.Error:
        raise BadUsage(f"{path} is not a valid configuration file") from None
    rows = text.splitlines()

    def listed(section: str, option: str) -> list[Line]:
        value = parser.get(section, option, fallback="").strip()
        if value.startswith("file:"):
            names = [name.strip() for name in value.removeprefix("file:").split(",")]
            return [line for name in names for line in pip.read(path.parent / name, found, name).lines]
        entries = [re.sub(r"(^|\s)#.*", "", entry).strip() for entry in value.splitlines()]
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

    def lines(texts: list[tuple[str, int, int]], bare: bool = False) -> list[Line]:
        valid = (each for each in texts if parse_requirement(each[0]))
        parsed = (
            line for text, first, last in valid for line in found.parse(text, path, range(first - 1, last))
        )
        return [line for line in parsed if bare or line.window]  # most lone words are no requirement

    try:
        tree = syntax.parse(syntax.decode(read_bytes(path)))
    except syntax.UNPARSABLE:  # a scan names it; its requirements are still there to see
        rows = enumerate(read_text(path, "replace").splitlines(), 1)
        texts = [(text, n, n) for n, row in rows for text in re.findall(r"""["']([^"']+)["']""", row)]
        found.selections.append(Selection("", lines(texts), is_base=True))
        return
    script = _Script(tree)
    found.python = found.python or "".join(text for text, _, _ in script.given("python_requires")[:1])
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

    def given(self, keyword: str) -> list[tuple[str, int, int]]:
        return [text for value in self._values(keyword) for text in self._texts(value, set())]

    def lists(self) -> Iterator[tuple[str, list[tuple[str, int, int]]]]:
        """The extras by name; then every other list and string, since any may end up a requirement."""
        for table in self._values("extras_require"):
            table = self._assigned.get(syntax.dotted(table), table)
            for key, value in (
                zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ()
            ):
                yield syntax.string(key) or "", self._texts(value, set())
        for node in self._nodes:
            if isinstance(node, ast.List | ast.Tuple | ast.Set):
                yield "", [text for item in node.elts for text in _rows(item)]
        yield from (("", _rows(node)) for node in self._nodes if isinstance(node, ast.Constant))

    def _values(self, keyword: str) -> list[ast.expr]:
        return [node.value for node in self._nodes if isinstance(node, ast.keyword) and node.arg == keyword]

    def _texts(self, node: ast.expr, seen: set[str]) -> list[tuple[str, int, int]]:
        if isinstance(node, ast.Name) and node.id in self._assigned and node.id not in seen:
            seen.add(node.id)
            return self._texts(self._assigned[node.id], seen)
        if isinstance(node, ast.BinOp | ast.List | ast.Tuple | ast.Starred):
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            return [text for part in parts for text in self._texts(part, seen)]
        return _rows(node)


def _rows(node: ast.expr) -> list[tuple[str, int, int]]:
    """Each line of a string, with the lines of the file on which the string starts and ends."""
    rows = (syntax.string(node) or "").splitlines()
    return [(row.strip(), node.lineno, node.end_lineno or node.lineno) for row in rows if row.strip()]
