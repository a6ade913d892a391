"""Put a replacement into a function's text, so that all around it, comments too, stays as it was."""

import ast
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from regraft.rewriting.matching import WILDCARD, Match
from regraft.rewriting.source import FunctionSource, first_line

_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict)
_STRINGS = (ast.Constant, ast.JoinedStr)
_SHARED_LINE = "the matched statement shares its line with another"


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
            text = self._render(match, replacement.strip())
            if isinstance(match.nodes[0], ast.expr) and self._needs_brackets(text, match.nodes[0]):
                text = f"({text})"
            data = data[:start] + text.encode() + data[end:]
        return data.decode().partition("\n")[2]

    def prepend(self, statements: str) -> str:
        function = self._function
        has_docstring = ast.get_docstring(function) is not None
        first = function.body[min(has_docstring, len(function.body) - 1)]
        start = self._line_starts[first_line(first) - 1]
        added = textwrap.indent(statements.strip(), self._indentation(first)) + "\n"
        return (self._data[:start] + added.encode() + self._data[start:]).decode().partition("\n")[2]

    def _render(self, match: Match, replacement: str) -> str:
        for name, captured in match.captures.items():
            if captured == []:
                replacement = re.sub(rf"\$\*{name}\b(, *)?", "", replacement)
        lines = [self._fill(line, match) for line in replacement.split("\n")]
        if isinstance(match.nodes[0], ast.expr) or (len(lines) == 1 and self._is_simple(lines[0])):
            return "\n".join(lines)
        if self._data[self._span(match.nodes)[1] :].lstrip(b" \t").startswith(b";"):
            raise SyntaxError(_SHARED_LINE)
        return ("\n" + self._indentation(match.nodes[0])).join(lines)

    def _fill(self, line: str, match: Match) -> str:
        def fill(wildcard: re.Match[str]) -> str:
            star, name = wildcard.groups()
            if name == "MATCH" and isinstance(match.nodes[0], ast.stmt):
                return self._deeper(match.nodes, line[: len(line) - len(line.lstrip())])
            if star:
                return ", ".join(map(self._argument, match.captures[name]))
            node = match.nodes[0] if name == "MATCH" else match.captures[name]
            is_number_with_dot = isinstance(node, ast.Constant) and line.startswith(".", wildcard.end())
            return f"({self._text([node])})" if is_number_with_dot else self._operand(node)

        return WILDCARD.sub(fill, line)

    def _deeper(self, statements: Sequence[ast.stmt], extra: str) -> str:
        """The statements' text with its later lines indented further, but for those inside a string."""
        strings = [n for part in statements for n in ast.walk(part) if isinstance(n, _STRINGS)]
        inside = {line for n in strings for line in range(n.lineno + 1, (n.end_lineno or 0) + 1)}
        first, *later = self._text(statements).split("\n")
        numbered = enumerate(later, first_line(statements[0]) + 1)
        return "\n".join(
            [first, *(text if n in inside or not text else extra + text for n, text in numbered)]
        )

    @staticmethod
    def _is_simple(statement: str) -> bool:
        return not re.match(r"@|(if|for|while|with|try|def|class|async)\b", statement)

    def _needs_brackets(self, text: str, replaced: ast.expr) -> bool:
        start, end = self._span([replaced])
        touches_a_word = self._data[start - 1 : start].isalnum() or self._data[end : end + 1].isalnum()
        if touches_a_word or isinstance(replaced, ast.GeneratorExp):  # its brackets may be a call's
            return True
        return not isinstance(ast.parse(f"({text})", mode="eval").body, _ATOMS)

    def _argument(self, node: ast.AST) -> str:
        return self._text([node]) if isinstance(node, ast.keyword | ast.Starred) else self._operand(node)

    def _operand(self, node: ast.AST) -> str:
        text = self._text([node])
        if any(isinstance(part, ast.Slice) for part in getattr(node, "elts", [node])):
            return text  # valid only between square brackets, where it needs no others
        return text if isinstance(node, (*_ATOMS, ast.Constant)) and "\n" not in text else f"({text})"

    def _indentation(self, statement: ast.stmt) -> str:
        start = self._line_starts[statement.lineno - 1]
        before = self._data[start : start + statement.col_offset].decode()
        if before.strip():
            raise SyntaxError(_SHARED_LINE)
        return before

    def _span(self, nodes: Any) -> tuple[int, int]:
        first, last = nodes[0], nodes[-1]
        start = self._line_starts[first_line(first) - 1] + first.col_offset
        return start, self._line_starts[last.end_lineno - 1] + last.end_col_offset

    def _text(self, nodes: Any) -> str:
        start, end = self._span(nodes)
        return self._data[start:end].decode()
