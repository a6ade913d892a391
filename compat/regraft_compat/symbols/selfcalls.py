"""How each class of a module uses its own methods and attributes, which is what a subclass depends on."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator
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
    body = [*syntax.statements(syntax.parse(text).body)]
    members = (each for node in body if isinstance(node, ast.ClassDef) for each in node.body)
    functions = [each for each in (*body, *members) if isinstance(each, Function)]
    names = Counter(each.name for each in functions)
    takers = {each.name: each for each in functions if names[each.name] == 1}
    for node in body:
        if isinstance(node, ast.ClassDef):
            methods = [method for method in syntax.statements(node.body) if isinstance(method, Function)]
            found[str(node.lineno)] = [call for method in methods for call in _calls_in(method, takers)]
        elif isinstance(node, Function):
            found["0"] += _calls_in(node, takers)
    return found


def _shape(call: ast.Call) -> tuple[int, list[str], bool]:
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    keywords = [given.arg for given in call.keywords if given.arg]
    return len(plain), keywords, len(plain) + len(keywords) < len(call.args) + len(call.keywords)


def _callbacks(call: ast.Call, taker: Function) -> Iterator[tuple[str, ast.Call]]:
    """Each method of `self` that is handed to a function, with each call that the function makes of it."""
    slots = [
        each.arg for each in (*taker.args.posonlyargs, *taker.args.args) if each.arg not in ("self", "cls")
    ]
    for slot, given in (*zip(slots, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)):
        if isinstance(given, ast.Attribute) and syntax.dotted(given.value) == "self":
            calls = (node for node in ast.walk(taker) if isinstance(node, ast.Call))
            yield from ((given.attr, node) for node in calls if syntax.dotted(node.func) == slot)


def read_attribute_methods(text: str) -> dict[str, dict[str, list[str]]]:
    """By the line of each class: the methods that it calls on each attribute, whatever the type of that."""
    found = {}
    for cls in (
        node for node in syntax.statements(syntax.parse(text).body) if isinstance(node, ast.ClassDef)
    ):
        called, checked = defaultdict(set), set()
        for method in cls.body:
            nodes = [*ast.walk(method)]
            held = {syntax.dotted(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
            for call in (node for node in nodes if isinstance(node, ast.Call)):
                is_check = syntax.dotted(call.func) == "isinstance" and call.args
                subject = call.args[0] if is_check else getattr(call.func, "value", None)
                name = syntax.dotted(held.get(subject.id) if isinstance(subject, ast.Name) else subject)
                owner, _, attribute = name.rpartition(".")
                if owner in ("self", "cls"):
                    called[attribute].add(syntax.last_name(call))
                    checked.update([attribute] if is_check else [])  # it takes several types
            # It converts what it finds there, as in `self.names = set(self.names or [])`.
            converted = (name for name, value in held.items() if name in map(syntax.dotted, ast.walk(value)))
            checked.update(name.rpartition(".")[2] for name in converted)
        found[str(cls.lineno)] = {name: sorted(called[name]) for name in called.keys() - checked}
    return found


def _calls_in(method: Function, takers: dict[str, Function]) -> list[SelfCall]:
    calls, mentions = [], {}
    unpacked: dict[ast.AST, int | None] = {}
    called = set()
    for node in ast.walk(method):  # parents come before their children
        if isinstance(node, ast.Call) and (
            taker := takers.get(syntax.dotted(node.func).removeprefix("self."))
        ):
            for name, call in _callbacks(node, taker):
                calls.append(SelfCall(method.name, name, "self", *_shape(call), None, call.lineno))
        if isinstance(node, ast.Assign):
            unpacked[node.value] = syntax.tuple_length(node.targets[0])
        elif isinstance(node, ast.Call) and isinstance(callee := node.func, ast.Attribute):
            via = "super" if syntax.is_super(callee.value) else syntax.dotted(callee.value)
            if via in ("self", "cls", "super"):
                called.add(callee)
                shape = (*_shape(node), unpacked.get(node), node.lineno)
                calls.append(SelfCall(method.name, callee.attr, via.replace("cls", "self"), *shape))
        elif isinstance(node, ast.Attribute) and node not in called:
            mentions[node.attr] = node.lineno
        elif (word := syntax.string(node)) and word.isidentifier():  # as in getattr(self, "name")
            mentions[word] = getattr(node, "lineno", 0)
    return calls + [
        SelfCall(method.name, name, "other", 0, [], True, None, at) for name, at in mentions.items()
    ]
