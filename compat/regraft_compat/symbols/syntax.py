"""Small helpers over `ast`, shared by the readers of upstream's code and of a project's."""

import ast
import importlib.util
import threading
import warnings
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef

# CPython 3.11 keeps the parser's recursion depth in state that threads share.
PARSER = threading.RLock()
_CONTAINERS = ("list", "tuple", "set", "dict")
_WRAPPERS = ("Optional", "Union", "Annotated", "ClassVar", "Final")
UNPARSABLE = (SyntaxError, ValueError, LookupError, RecursionError, MemoryError)


def decode(content: bytes) -> str:
    """As Python does: by the BOM or the declared encoding, with any kind of line ending."""
    return importlib.util.decode_source(content)


def parse(text: str, flags: int = 0) -> ast.Module:
    with PARSER, warnings.catch_warnings(action="ignore"):
        return compile(text, "<source>", "exec", ast.PyCF_ONLY_AST | flags, dont_inherit=True)


def why_unparsable(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return error.msg + (f" at line {error.lineno}" if error.lineno else "")
    return str(error) or type(error).__name__


def dotted(node: ast.AST | None) -> str:
    """`a.b.c` as text, or empty for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST | None) -> str:
    """`c` of `a.b.c` or of `a.b.c(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def string(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def strings_in(node: ast.AST) -> list[str]:
    if (text := string(node)) is not None:
        return [text]
    return [text for child in ast.iter_child_nodes(node) for text in strings_in(child)]


def keyword(call: ast.AST | None, name: str) -> ast.expr | None:
    return next((given.value for given in getattr(call, "keywords", ()) if given.arg == name), None)


def is_constant(node: ast.AST | None, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func) == "super"


def statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Every statement of one scope, in any branch. Far cheaper than `ast.walk`."""
    for node in body:
        yield node
        if not isinstance(
            node, ast.Expr | ast.Assign | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        ):
            for part in ("body", "orelse", "finalbody"):
                yield from statements(getattr(node, part, ()))
            for branch in getattr(node, "handlers", None) or getattr(node, "cases", ()):
                yield from statements(branch.body)


def targets(node: ast.stmt) -> list[ast.expr]:
    """What an assignment binds, with tuples flattened."""
    if isinstance(node, ast.Assign):
        return flatten(node.targets)
    return [node.target] if isinstance(node, ast.AnnAssign) and node.value else []


def flatten(nodes: Iterable[ast.expr]) -> list[ast.expr]:
    flat = []
    for node in nodes:
        node = node.value if isinstance(node, ast.Starred) else node
        flat += flatten(node.elts) if isinstance(node, ast.Tuple | ast.List) else [node]
    return flat


def tuple_length(node: ast.AST | None) -> int | None:
    if isinstance(node, ast.Tuple | ast.List) and not any(isinstance(e, ast.Starred) for e in node.elts):
        return len(node.elts)
    return None


def containers(value: ast.AST | None, annotation: ast.AST | None = None) -> list[str]:
    """Which of list, tuple, set and dict a value is written as, or else annotated as."""
    name = dotted(value.func) if isinstance(value, ast.Call) else type(value).__name__.removesuffix("Comp")
    if name.lower() in _CONTAINERS:
        return [name.lower()]
    names = [last_name(getattr(each, "value", each)).lower() for each in alternatives(annotation)]
    return names if set(names) <= set(_CONTAINERS) else []


def alternatives(annotation: ast.AST | None) -> list[ast.AST]:
    """The types that an annotation allows, apart from None."""
    if (text := string(annotation)) is not None:
        try:
            return alternatives(getattr(parse(text.strip() or "None").body[0], "value", None))
        except (*UNPARSABLE, IndexError):
            return []
    if isinstance(annotation, ast.BinOp):
        return alternatives(annotation.left) + alternatives(annotation.right)
    if isinstance(annotation, ast.Subscript) and last_name(annotation.value) in _WRAPPERS:
        parts = flatten([annotation.slice])[: 1 if last_name(annotation.value) == "Annotated" else None]
        return [each for part in parts for each in alternatives(part)]
    return [] if annotation is None or is_constant(annotation, None) else [annotation]


def caught(handler: ast.ExceptHandler) -> set[str]:
    return {last_name(kind) for kind in flatten([handler.type])} if handler.type else {"Exception"}
