"""Put a replacement into a function's text, so that all around it, comments too, stays as it was."""

import ast
import re
import textwrap
from typing import Any

from regraft.rewriting.matching import WILDCARD, Match
from regraft.rewriting.source import FunctionSource

_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict, ast.Slice)


class Splicer:
    """Works in bytes, because `ast` counts columns in UTF-8."""

    def __init__(self, source: FunctionSource) -> None:
        self._function = source.tree
        self._data = source.standalone.encode()
        self._line_starts = [0, *(m.end() for m in re.finditer(b"\n", self._data))]

    def replace(self, matches: list[Match], replacement: str) -> str:
        data = self._data
        for match in reversed(matches):
            start, end = self._span(match.nodes)
            data = data[:start] + self._render(match, replacement.strip()).encode() + data[end:]
        return data.decode().partition("\n")[2]

    def prepend(self, statements: str) -> str:
        function = self._function
        has_docstring = ast.get_docstring(function) is not None
        first = function.body[min(has_docstring, len(function.body) - 1)]
        top = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
        start = self._line_starts[top - 1]
        added = textwrap.indent(statements.strip(), self._indentation(first)) + "\n"
        return (self._data[:start] + added.encode() + self._data[start:]).decode().partition("\n")[2]

    def _render(self, match: Match, replacement: str) -> str:
        is_statement = isinstance(match.nodes[0], ast.stmt)

        def fill(wildcard: re.Match[str]) -> str:
            if wildcard[2] == "MATCH":
                return self._text(match.nodes) if is_statement else self._operand(match.nodes[0])
            if wildcard[1]:
                return ", ".join(map(self._argument, match.captures[wildcard[2]]))
            return self._operand(match.captures[wildcard[2]])

        for name, captured in match.captures.items():
            if captured == []:
                replacement = re.sub(rf"\$\*{name}\b(, *)?", "", replacement)
        if is_statement:
            if "\n" in replacement:
                replacement = replacement.replace("\n", "\n" + self._indentation(match.nodes[0]))
            return WILDCARD.sub(fill, replacement)
        text = WILDCARD.sub(fill, replacement)
        is_atom = isinstance(ast.parse(f"({text})", mode="eval").body, _ATOMS)
        return text if is_atom else f"({text})"

    def _argument(self, node: ast.AST) -> str:
        return self._text([node]) if isinstance(node, ast.keyword | ast.Starred) else self._operand(node)

    def _operand(self, node: ast.AST) -> str:
        text = self._text([node])
        return text if isinstance(node, (*_ATOMS, ast.Constant)) and "\n" not in text else f"({text})"

    def _indentation(self, statement: ast.stmt) -> str:
        start = self._line_starts[statement.lineno - 1]
        before = self._data[start : start + statement.col_offset].decode()
        if before.strip():
            raise SyntaxError("the matched statement shares its line with another")
        return before

    def _span(self, nodes: Any) -> tuple[int, int]:
        first, last = nodes[0], nodes[-1]
        start = self._line_starts[first.lineno - 1] + first.col_offset
        return start, self._line_starts[last.end_lineno - 1] + last.end_col_offset

    def _text(self, nodes: Any) -> str:
        start, end = self._span(nodes)
        return self._data[start:end].decode()
