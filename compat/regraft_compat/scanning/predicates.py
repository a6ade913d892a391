"""A project's short functions that test a release, such as `def has_new_trl(): ...`."""

import ast
from collections.abc import Collection

from regraft_compat.scanning import conditions
from regraft_compat.scanning.guards import Guard, Unreadable, atoms, both, either
from regraft_compat.scanning.values import Constant, Flag, Returned, Value, VersionOf, just, only
from regraft_compat.symbols import syntax
from regraft_compat.symbols.syntax import Function

_MOST_STATEMENTS = 12
_TESTS = ("is_", "has_", "support", "available")


def is_worth_following(node: Function, modules: Collection[str]) -> bool:
    body = [*syntax.statements(node.body[ast.get_docstring(node, clean=False) is not None :])]
    if len(body) > _MOST_STATEMENTS or any(isinstance(each, Function | ast.ClassDef) for each in body):
        return False
    if not any(isinstance(each, ast.Return) and each.value for each in body):
        return False
    words = " ".join(conditions.words_in(node) | {node.name}).lower()
    return len(body) == 1 or any(
        word in words for word in ("version", "hasattr", "signature", *_TESTS, *modules)
    )


def outcome(node: Function, returned: list[Returned], modules: Collection[str]) -> Value:
    things = [only(value) for _, value in returned]
    if version := next((thing for thing in things if isinstance(thing, VersionOf)), None):
        return just(version)
    truths = [_truth(thing) for thing in things]
    if any(truth is not None for truth in truths):
        guard = either(*(both(when, truth) for (when, _), truth in zip(returned, truths, strict=True)))
        if any(atoms(guard)):
            return just(Flag(guard))
        if tested := {atom.module for part in (*truths, *dict(returned)) for atom in atoms(part)}:
            return just(Flag(both(*map(Unreadable, sorted(tested)))))
    if not any(word in node.name for word in _TESTS):
        return ()
    guard = conditions.unreadable(conditions.words_in(node) | {node.name}, modules)
    return () if guard is None else just(Flag(guard))


def _truth(thing: object) -> Guard:
    if isinstance(thing, Constant) and isinstance(thing.value, bool):
        return thing.value
    return thing.guard if isinstance(thing, Flag) else None
