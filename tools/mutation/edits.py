"""Small edits of one statement's syntax tree. Each changes what it does."""

import ast
import copy
import random

_OPPOSITE: dict[type, type] = {ast.Add: ast.Sub, ast.Mult: ast.Div, ast.And: ast.Or, ast.Eq: ast.NotEq}
_OPPOSITE |= {ast.Lt: ast.GtE, ast.Gt: ast.LtE, ast.Is: ast.IsNot, ast.In: ast.NotIn}
_OPPOSITE |= {one: other for other, one in _OPPOSITE.items()}

# Each makes a value depend on the other rows of its micro-batch, on their order or on the padding, which
# are what the optimizations change.
_COUPLINGS = (
    "{0} - {0}.mean(0, keepdim=True)",
    "{0} / ({0}.detach().std() + 1)",
    "{0} + 0.1 * {0}.mean()",
    "{0} + 0.1 * {0}.roll(1, 0)",
    "{0} + 0.1 * {0}.roll(1, -1)",
    "{0} + 0.1 * {0}.cumsum(-1)",
    "{0} * 8 / {0}.shape[-1]",
    "{0}.clamp(max={0}.detach().median())",
    "{0} + 0.1 * {0}.detach().abs().max()",
)


def coupled(statement: ast.stmt, variable: str, draw: random.Random) -> str:
    """The statement, and then on the same line an edit of the tensor that it has assigned."""
    return f"{ast.unparse(statement)}; {variable} = {draw.choice(_COUPLINGS).format(variable)}"


def edited(statement: ast.stmt, draw: random.Random) -> tuple[ast.AST, str]:
    """The node to replace, and its new text. Of an `if`, only the test is edited."""
    if isinstance(statement, ast.If):
        return statement.test, f"not ({ast.unparse(statement.test)})"
    choices = ["pass"] if isinstance(statement, ast.Expr | ast.AugAssign) else []
    for place in range(len(list(ast.walk(statement)))):
        other = copy.deepcopy(statement)
        if _change(list(ast.walk(other))[place], draw):
            choices.append(ast.unparse(other))
    return statement, draw.choice(choices or ["pass"])


def _change(node: ast.AST, draw: random.Random) -> bool:
    match node:
        case ast.Constant(bool(value)):
            node.value = not value
        case ast.Constant(int(value) | float(value)):
            node.value = value + 1
        case ast.BinOp() | ast.BoolOp() | ast.AugAssign() if type(node.op) in _OPPOSITE:
            node.op = _OPPOSITE[type(node.op)]()
        case ast.Compare(ops=[operator]) if type(operator) in _OPPOSITE:
            node.ops = [_OPPOSITE[type(operator)]()]
        case ast.Call(keywords=[_, *_]):
            node.keywords.pop(draw.randrange(len(node.keywords)))
        case ast.Assign(value=ast.expr() as value) | ast.Return(value=ast.expr() as value):
            node.value = ast.BinOp(value, ast.Mult(), ast.Constant(2))
        case _:
            return False
    return True
