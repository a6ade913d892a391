"""A digest of code that comments, docstrings, formatting, annotations and Python's version do not change.

Nor does the wording of an error or a warning.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby

_COSMETIC = frozenset({"ctx", "kind", "type_comment", "annotation", "returns", "type_params", "simple"})
_SPEAKERS = ("logger", "warnings")


def digest(nodes: Iterable[ast.AST]) -> str:
    return hashlib.sha256(_text(list(nodes)).encode()).hexdigest()[:12]


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into annotations."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        for _, value in _fields(node):
            children = value if isinstance(value, list) else [value]
            waiting += [child for child in children if isinstance(child, ast.AST)]


def _fields(node: ast.AST) -> list[tuple[str, object]]:
    return [(name, getattr(node, name, None)) for name in node._fields if name not in _COSMETIC]


def _text(node: object, in_class: bool = False) -> str:
    """Not `ast.dump` or `ast.unparse`, whose text changes with Python's version."""
    if isinstance(node, list):
        return ",".join(_text(item, in_class) for item in node if not _does_nothing(item, in_class))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return f"<{node!a}>"  # not a constant: `a=None` is not the absence of a default
    if isinstance(node, ast.JoinedStr):
        return _formatted(node)
    if isinstance(node, ast.AnnAssign) and node.value and not in_class:  # in a class it can make a field
        node = ast.Assign([node.target], node.value)
    node = _without_wording(node)
    is_class = isinstance(node, ast.ClassDef)
    parts = ((name, _text(value, is_class)) for name, value in _fields(node) if value is not None)
    return f"{type(node).__name__}({' '.join(f'{name}={text}' for name, text in parts if text)})"


def _without_wording(node: ast.AST) -> ast.AST:
    match node:
        case ast.Raise(ast.Call(error, [message, *rest], keywords), cause):
            return ast.Raise(ast.Call(error, [_wordless(message), *rest], keywords), cause)
        case ast.Call(ast.Attribute(ast.Name(speaker), how), [message, *rest]):
            if speaker in _SPEAKERS and how.startswith(("warn", "info", "debug", "error")):
                return ast.Call(node.func, [_wordless(message), *rest], node.keywords)
    return node


def _wordless(message: ast.expr) -> ast.expr:
    """What is put into a message still counts, for computing it can fail."""
    match message:
        case ast.Constant(str(text)) if text:
            return ast.Tuple([])
        case ast.JoinedStr(parts):
            return ast.Tuple([part for part in parts if not isinstance(part, ast.Constant)])
    return message


def _does_nothing(node: object, in_class: bool) -> bool:
    if isinstance(node, ast.AnnAssign):
        return node.value is None and not in_class
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _formatted(string: ast.JoinedStr) -> str:
    """Versions of Python cut the literal parts of an f-string at different places."""
    parts: list[str] = []
    for is_literal, run in groupby(string.values, lambda part: isinstance(part, ast.Constant)):
        if not is_literal:
            parts += map(_text, run)
        elif literal := "".join(ast.literal_eval(part) for part in run):
            parts.append(ascii(literal))
    return "+".join(parts) or "''"
