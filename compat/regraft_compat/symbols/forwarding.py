"""What a function does with its **kwargs."""

import ast
from collections.abc import Callable

from regraft_compat.symbols import syntax
from regraft_compat.symbols.facts import Binding
from regraft_compat.symbols.syntax import Function, dotted

SUPER = "super"
_BY_KEY = ("pop", "get", "setdefault")


def read_forwarding(function: Function, kwargs: str, refer: Callable[[ast.AST], str]) -> Binding:
    receivers: list[ast.Call] = []
    consumed: list[str] = []  # one for each mention that names a single key
    words, mentions = set(), 0
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            mentions += node.id == kwargs
        elif (word := syntax.string(node)) and word.isidentifier():
            words.add(word)
        elif key := _key_in(node, kwargs):
            consumed.append(key)
        elif isinstance(node, ast.Call) and any(
            given.arg is None and dotted(given.value) == kwargs for given in node.keywords
        ):
            receivers.append(node)
    targets = [_target(call.func, function.name, refer) for call in receivers]
    facts: Binding = {"named_keywords": sorted(words), "spreads_to": sorted(set(targets))}
    if len(receivers) == 1 and mentions == 1 + len(consumed) and not targets[0].startswith(("?", "self.")):
        supplied = [given.arg for given in receivers[0].keywords if given.arg]
        facts["forwards"] = {"to": targets[0], "supplied": supplied, "consumed": sorted(set(consumed))}
    return facts


def _key_in(node: ast.AST, kwargs: str) -> str | None:
    if isinstance(node, ast.Subscript) and dotted(node.value) == kwargs:
        return syntax.string(node.slice)
    if isinstance(node, ast.Compare) and dotted(node.comparators[0]) == kwargs:
        return syntax.string(node.left)
    if isinstance(node, ast.Call) and node.args and isinstance(method := node.func, ast.Attribute):
        return (
            syntax.string(node.args[0]) if method.attr in _BY_KEY and dotted(method.value) == kwargs else None
        )
    return None


def _target(callee: ast.expr, caller: str, refer: Callable[[ast.AST], str]) -> str:
    if isinstance(callee, ast.Attribute) and syntax.is_super(callee.value):
        return SUPER if callee.attr == caller else "?"
    head, _, rest = dotted(callee).partition(".")
    return f"self.{rest}" if head in ("self", "cls") else refer(callee)
