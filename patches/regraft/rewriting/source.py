"""A function's text, with what is needed to compile it away from its module."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType

Function = ast.FunctionDef | ast.AsyncFunctionDef


def split_lines(text: str) -> list[str]:
    """Split where Python's tokenizer does: `str.splitlines` also breaks at form feeds."""
    return re.sub(r"\r\n?", "\n", text).split("\n")


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


@dataclass(frozen=True)
class FunctionSource:
    text: str  # from `def` to the last line, indented as in the file
    path: str
    line: int  # of `def` in the file
    owner: str | None  # the defining class

    @classmethod
    def from_module(cls, text: str, path: str, qualname: str, line: int | None = None) -> "FunctionSource":
        """Find `function` or `Class.method` in a module: the definition around `line`, else the last."""
        *owners, name = qualname.split(".")
        scope: ast.AST = _parse(text, path)
        for part in (*owners, name):
            found = [node for node in _definitions(scope) if node.name == part]
            found = [
                node for node in found if line is None or first_line(node) <= line <= (node.end_lineno or 0)
            ]
            if not found:
                raise LookupError(f"{path} does not define {qualname}")
            scope = found[-1]
        if not isinstance(scope, Function):
            raise LookupError(f"{qualname} in {path} is not a function")
        return cls.from_node(text, path, scope, owners[-1] if owners else None)

    @classmethod
    def from_node(cls, text: str, path: str, node: Function, owner: str | None) -> "FunctionSource":
        lines = split_lines(text)[node.lineno - 1 : node.end_lineno]
        return cls("\n".join(lines) + "\n", path, node.lineno, owner)

    @property
    def standalone(self) -> str:
        """The text under a one-line header that keeps its indentation, `super()` and name mangling."""
        if self.owner:
            return f"class {self.owner}:\n{self.text}"
        return f"if True:\n{self.text}" if self.text[0].isspace() else f"\n{self.text}"

    @cached_property
    def tree(self) -> Function:
        module = ast.parse(self.standalone, self.path)
        return next(node for node in ast.walk(module) if isinstance(node, Function))

    def compile(self, filename: str, flags: int = 0) -> CodeType:
        code = compile(self.standalone, filename, "exec", flags=flags, dont_inherit=True)
        for name in filter(None, (self.owner, self.tree.name)):
            code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
        return code


@lru_cache(maxsize=2)  # several rules in a row ask for the same large module
def _parse(text: str, path: str) -> ast.Module:
    return ast.parse(text, path)


def _definitions(scope: ast.AST) -> Iterator[Function | ast.ClassDef]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, Function | ast.ClassDef):
            yield node
        elif not isinstance(node, ast.expr):
            yield from _definitions(node)
