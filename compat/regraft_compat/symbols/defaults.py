"""The value of a default, however it is spelled."""

import ast
import operator

from regraft_compat.symbols import syntax
from regraft_compat.symbols.answers import Found, Module
from regraft_compat.symbols.resolver import Resolver

_MOST_STEPS = 6
_EMPTY = {"list()": "[]", "dict()": "{}", "tuple()": "()", "str()": "''"}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ARITHMETIC |= {ast.Pow: operator.pow, ast.LShift: operator.lshift}
_LARGEST_EXPONENT = 64


def value_of(resolver: Resolver, text: str, module: Module | None, steps: int = 0) -> str:
    """As source text. A name is followed to what it stands for, as far as that is written out."""
    if text in ("None", "True", "False") or (node := _expression(text)) is None:
        return text
    if (number := _number(node)) is not None:
        return repr(number)
    name = syntax.dotted(node)
    if isinstance(node, ast.Call) and syntax.last_name(node) == "get_field" and len(node.args) == 2:
        name = f"{syntax.dotted(node.args[0])}.{syntax.string(node.args[1])}"  # vLLM's copy of a field
    found = resolver.follow(f":{name}", module) if name and module and steps < _MOST_STEPS else None
    if isinstance(found, Found) and "default" in found.facts and not found.others:
        return value_of(resolver, found.facts["default"], found.module, steps + 1)
    return _EMPTY.get(text, text)


def same_value(one: str, other: str) -> bool:
    if one == other:
        return True
    left, right = _expression(one), _expression(other)
    if left is None or right is None:
        return False
    if syntax.dotted(left) and syntax.dotted(right):  # as in `nn.SiLU` and `torch.nn.SiLU`
        return syntax.last_name(left) == syntax.last_name(right)
    try:
        return bool(ast.literal_eval(left) == ast.literal_eval(right))
    except (ValueError, TypeError):
        return False


def _expression(text: str) -> ast.expr | None:
    try:
        body = syntax.parse(text).body
    except syntax.UNPARSABLE:
        return None
    return body[0].value if body and isinstance(body[0], ast.Expr) else None


def _number(node: ast.expr) -> float | None:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int | float) else None
    if not isinstance(node, ast.BinOp) or type(node.op) not in _ARITHMETIC:
        return None
    left, right = _number(node.left), _number(node.right)
    if left is None or right is None:
        return None
    if isinstance(node.op, ast.Pow | ast.LShift) and not (
        isinstance(left, int)
        and isinstance(right, int)
        and 0 <= right <= _LARGEST_EXPONENT > left.bit_length()
    ):
        return None
    return _ARITHMETIC[type(node.op)](left, right)
