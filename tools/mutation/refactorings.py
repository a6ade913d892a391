"""Edits of one function that change its syntax tree, and so its digest, but not what training does."""

import ast
import copy
import random
from collections.abc import Callable

Refactoring = Callable[[ast.FunctionDef, ast.stmt, random.Random], list[ast.stmt] | None]


def refactored(function: ast.FunctionDef, statement: ast.stmt, draw: random.Random) -> tuple[str, str]:
    """The name of a refactoring at this statement of the function, and the function's new text."""
    function, statement = copy.deepcopy((function, statement))
    name, new = next(
        (name, new)
        for name in draw.sample(sorted(REFACTORINGS), len(REFACTORINGS))
        if (new := REFACTORINGS[name](function, statement, draw))
    )
    for node in list(ast.walk(function)):
        for _, block in ast.iter_fields(node):
            if isinstance(block, list) and statement in block:
                at = block.index(statement)
                block[at : at + 1] = new
    return name, ast.unparse(ast.fix_missing_locations(function))


def _parsed(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def _rename(function: ast.FunctionDef, statement: ast.stmt, draw: random.Random) -> list[ast.stmt] | None:
    nodes = list(ast.walk(function))
    variables = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    # A name that is also bound or declared in another way would keep its old spelling there.
    variables -= {getattr(node, field, None) for node in nodes for field in ("arg", "name", "asname")}
    variables -= {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    if not (here := variables & {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}):
        return None
    old = draw.choice(sorted(here))
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == old:
            node.id = f"{old}_v2"
    return [statement]


def _extract(_: ast.FunctionDef, statement: ast.stmt, __: random.Random) -> list[ast.stmt] | None:
    if not isinstance(statement, ast.Assign | ast.Return) or statement.value is None:
        return None
    value, statement.value = statement.value, ast.Name("extracted")
    return [ast.Assign([ast.Name("extracted")], value), statement]


def _swap(_: ast.FunctionDef, statement: ast.stmt, __: random.Random) -> list[ast.stmt] | None:
    if not (isinstance(statement, ast.If) and statement.orelse):
        return None
    return [ast.If(ast.UnaryOp(ast.Not(), statement.test), statement.orelse, statement.body)]


def _branch(_: ast.FunctionDef, statement: ast.stmt, __: random.Random) -> list[ast.stmt]:
    """As for a new option that is off by default."""
    test = ast.parse("globals().get('NEW_OPTION')", mode="eval").body
    return [ast.If(test, [copy.deepcopy(statement)], [statement])]


def _validate(_: ast.FunctionDef, statement: ast.stmt, __: random.Random) -> list[ast.stmt]:
    return [*_parsed("if globals().get('NEW_OPTION'):\n    raise ValueError('Not supported.')"), statement]


def _log(function: ast.FunctionDef, statement: ast.stmt, _: random.Random) -> list[ast.stmt] | None:
    if "self._metrics[" not in ast.unparse(function):
        return None
    return [*_parsed("self._metrics['train']['calls'].append(1.0)"), statement]


def _parameter(function: ast.FunctionDef, statement: ast.stmt, _: random.Random) -> list[ast.stmt]:
    function.args.kwonlyargs.append(ast.arg("new_option"))
    function.args.kw_defaults.append(ast.Constant(None))
    return [statement]


REFACTORINGS: dict[str, Refactoring] = {
    "renamed variable": _rename,
    "extracted variable": _extract,
    "swapped branches": _swap,
    "new branch": _branch,
    "new check": _validate,
    "new metric": _log,
    "new parameter": _parameter,
}
