"""The conditions at the top level of a module: which are known, and how branches combine."""

import ast
import operator
import sys

from regraft_compat.symbols.facts import OPTIONAL, Binding
from regraft_compat.symbols.syntax import dotted, last_name, string

Scope = dict[str, Binding]

# Everything on this stack runs with torch, built with its distributed package.
_ASSUMED = ("is_torch_available", "is_available", "torch.distributed.is_available", "dist.is_available")
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}


def decide(test: ast.expr) -> bool | None:
    if isinstance(test, ast.Constant):
        return bool(test.value)
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return None if (inner := decide(test.operand)) is None else not inner
    if isinstance(test, ast.BoolOp):
        decisive, parts = isinstance(test.op, ast.Or), [decide(part) for part in test.values]
        return decisive if decisive in parts else None if None in parts else not decisive
    if isinstance(test, ast.Call):
        return True if dotted(test.func) in _ASSUMED and not test.args else None
    if isinstance(test, ast.Compare) and len(test.ops) == 1:
        left, compare, right = dotted(test.left), type(test.ops[0]), test.comparators[0]
        if left == "__name__" and string(right) == "__main__":
            return compare is not ast.Eq
        if left == "sys.version_info" and compare in _ORDERINGS and isinstance(right, ast.Tuple):
            wanted = tuple(getattr(part, "value", None) for part in right.elts)
            if all(isinstance(part, int) for part in wanted):
                return _ORDERINGS[compare](sys.version_info[:3], wanted)
    return False if last_name(test).lstrip("_") == "TYPE_CHECKING" else None


def describe(test: ast.expr) -> str:
    text = ast.unparse(test)[:120]
    return f"{OPTIONAL}{text}" if "available" in text.lower() else text


def merge(branches: list[Scope], condition: str, fallback: bool = False) -> Scope:
    """The names after a conditional, given the names at the end of each branch that gets there."""
    merged: Scope = {}
    for name in dict.fromkeys(name for branch in branches for name in branch):
        bound = [branch[name] for branch in branches if name in branch]
        options = list({id(binding): binding for binding in bound}.values())
        binding = options[0]
        if len(options) > 1:
            binding = {"kind": "either", "options": options, "fallback": fallback}
        if len(bound) < len(branches):
            binding = binding | {"condition": binding.get("condition", condition)}
        merged[name] = binding
    return merged
