"""What a module or a class binds, and what each statement refers to. From the text alone."""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib.util import resolve_name

from regraft.rewriting.source import Function, first_line, split_lines
from regraft.upstream.sources.digests import walk

_TRAINER = ("self", "cls", "trainer")
_ONLY_LOGS = {"ProfilingContext": "_log_metrics"}  # it is handed a duration, and nothing else


@dataclass
class References:
    names: set[tuple[str, ...]] = field(default_factory=set)  # `a.b.c` as its parts
    imported: set[str] = field(default_factory=set)  # dotted names, imported on the spot
    on_self: set[str] = field(default_factory=set)
    on_super: set[str] = field(default_factory=set)
    called_on_self: set[str] = field(default_factory=set)
    set_on_self: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Statement:
    module: "Outline"
    node: ast.stmt
    conditions: tuple[ast.expr, ...]  # of the `if` statements around it

    @property
    def line(self) -> int:
        return first_line(self.node)

    @property
    def lines(self) -> list[str]:
        return self.module.lines[self.line - 1 : self.node.end_lineno]

    @cached_property
    def references(self) -> References:
        found = References()
        for node in walk(self.node):
            if isinstance(node, ast.Import | ast.ImportFrom):
                found.imported.update(target for _, target in self.module.imports_of(node))
            elif name := attribute_of_self(node):
                (found.on_super if _is_on_super(node) else found.on_self).add(name)
                if isinstance(getattr(node, "ctx", None), ast.Store):
                    found.set_on_self.add(name)
            elif isinstance(node, ast.Call) and (name := attribute_of_self(node.func)):
                found.called_on_self.add(name)
            elif parts := dotted(node):
                found.names.add(parts)
        return found

    @cached_property
    def members(self) -> dict[str, list["Statement"]]:
        """Of a class."""
        assert isinstance(self.node, ast.ClassDef)
        return _by_name(self.module.statements(self.node.body))

    @cached_property
    def steps(self) -> list["Statement"]:
        """Of a class: the simple statements in its methods."""
        methods = (s.node for found in self.members.values() for s in found if isinstance(s.node, Function))
        return [step for method in methods for step in self.module.statements(method.body)]


class Outline:
    def __init__(self, path: str, text: str) -> None:
        self.path, self.lines = path, split_lines(text)
        with warnings.catch_warnings(action="ignore"):
            statements = list(self.statements(ast.parse(text, path).body))
        for node in (statement.node for statement in statements):
            if isinstance(node, ast.ClassDef) and (method := _ONLY_LOGS.get(node.name)):
                node.body = [part for part in node.body if getattr(part, "name", None) != method]
        self.definitions = _by_name(statements)
        self.imports: dict[str, list[str]] = defaultdict(list)  # under "*", the modules that are starred
        for statement in statements:
            if isinstance(statement.node, ast.Import | ast.ImportFrom):
                for name, target in self.imports_of(statement.node):
                    self.imports[name].append(target)

    def statements(self, block: list[ast.stmt], conditions: tuple[ast.expr, ...] = ()) -> Iterator[Statement]:
        """Into the blocks of `if`, `try`, `with` and loops, but not into functions or classes."""
        for node in block:
            if isinstance(node, ast.If):
                yield from self.statements(node.body, (*conditions, node.test))
                yield from self.statements(node.orelse, (*conditions, ast.UnaryOp(ast.Not(), node.test)))
            elif isinstance(node, Function | ast.ClassDef) or not (blocks := _blocks(node)):
                yield Statement(self, node, conditions)
            else:
                yield from self.statements([step for inner in blocks for step in inner], conditions)

    def imports_of(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
        """Each name that it binds, with the absolute dotted name that it stands for."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                root = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (root, root)
            else:
                package = self.path.rpartition("/")[0].replace("/", ".")
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield alias.asname or alias.name, module if alias.name == "*" else f"{module}.{alias.name}"


outline = lru_cache(maxsize=24)(Outline)  # trainers and neighbouring releases have many files in common


def dotted(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def attribute_of_self(node: ast.AST) -> str | None:
    """`name` of `self.name`, `super().name`, `type(self).name` or `getattr(self, "name")`."""
    match node:
        case ast.Attribute(owner, name) if _is_self(owner):
            return name
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]):
            return name if _is_self(owner) else None
    return None


def targets(node: ast.stmt) -> Iterator[ast.expr]:
    """What a statement assigns to."""
    waiting = list(node.targets) if isinstance(node, ast.Assign) else []
    if isinstance(node, ast.AnnAssign | ast.AugAssign) and node.value:
        waiting.append(node.target)
    while waiting:
        if isinstance(target := waiting.pop(), ast.Tuple | ast.List):
            waiting += target.elts
        else:
            yield target


def _is_self(node: ast.expr) -> bool:
    match node:
        case ast.Name(name):
            return name in _TRAINER
        case ast.Call(ast.Name("super")):
            return True
        case ast.Call(ast.Name("type"), [owner]) | ast.Attribute(owner, "__class__"):
            return _is_self(owner)
    return False


def _is_on_super(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ast.Call(ast.Name("super"), [])):
            return True
    return False


def _blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    names = ("body", "orelse", "finalbody")
    return [block for clause in clauses for name in names if (block := getattr(clause, name, None))]


def _by_name(statements: Iterable[Statement]) -> dict[str, list[Statement]]:
    """A statement that fills or changes a value, such as `TABLE["a"] = 1`, is part of its definition."""
    found: dict[str, list[Statement]] = {}
    for statement in statements:
        node = statement.node
        if isinstance(node, Function | ast.ClassDef):
            found.setdefault(node.name, []).append(statement)
        is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        for target in [node.value.func] if is_call else targets(node):  # type: ignore[attr-defined]
            is_new = isinstance(target, ast.Name) and not is_call
            while isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name) and (is_new or target.id in found):
                found.setdefault(target.id, []).append(statement)
    return found
