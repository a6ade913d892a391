"""How each class of a module calls its own methods, which is what an override depends on."""

import ast
from typing import NamedTuple

from regraft_compat.symbols import syntax
from regraft_compat.symbols.syntax import Function


class SelfCall(NamedTuple):
    caller: str
    callee: str
    via: str  # "self", "super", or "other" for any other mention of the name
    positional: int
    keywords: list[str]
    spread: bool  # it passes * or **, so there may be more
    unpacked: int | None  # how many values are taken from the result
    line: int


def read_self_calls(text: str) -> dict[str, list[SelfCall]]:
    """By the line of each class. Functions outside classes are under "0"."""
    found: dict[str, list[SelfCall]] = {"0": []}
    for node in syntax.statements(syntax.parse(text).body):
        if isinstance(node, ast.ClassDef):
            methods = (method for method in syntax.statements(node.body) if isinstance(method, Function))
            found[str(node.lineno)] = [call for method in methods for call in _calls_in(method)]
        elif isinstance(node, Function):
            found["0"] += _calls_in(node)
    return found


def _calls_in(method: Function) -> list[SelfCall]:
    calls, mentions = [], {}
    unpacked: dict[ast.AST, int | None] = {}
    called = set()
    for node in ast.walk(method):  # parents come before their children
        if isinstance(node, ast.Assign):
            unpacked[node.value] = syntax.tuple_length(node.targets[0])
        elif isinstance(node, ast.Call) and isinstance(callee := node.func, ast.Attribute):
            via = "super" if syntax.is_super(callee.value) else syntax.dotted(callee.value)
            if via in ("self", "cls", "super"):
                called.add(callee)
                plain = [argument for argument in node.args if not isinstance(argument, ast.Starred)]
                keywords = [given.arg for given in node.keywords if given.arg]
                spread = len(plain) + len(keywords) < len(node.args) + len(node.keywords)
                shape = (len(plain), keywords, spread, unpacked.get(node), node.lineno)
                calls.append(SelfCall(method.name, callee.attr, via.replace("cls", "self"), *shape))
        elif isinstance(node, ast.Attribute) and node not in called:
            mentions[node.attr] = node.lineno
        elif (word := syntax.string(node)) and word.isidentifier():  # as in getattr(self, "name")
            mentions[word] = getattr(node, "lineno", 0)
    return calls + [
        SelfCall(method.name, name, "other", 0, [], True, None, at) for name, at in mentions.items()
    ]
