"""When a function, a class or a module of the project can run at all, judging by where it is mentioned.

Mentions are matched by name alone. That merges namesakes, and so errs towards "it can run".
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from regraft_compat.scanning.guards import Guard, Unreadable, both, either, size_of
from regraft_compat.scanning.values import Unit, Use

ANY_ERROR = frozenset({"Exception", "BaseException"})
IMPORT_ERRORS = frozenset({"ImportError", "ModuleNotFoundError"})
_MOST_ATOMS = 24
_LONGEST_CHAIN = 40


def module_unit(dotted: str) -> Unit:
    return Unit(f"import {dotted}")


class Mention(NamedTuple):
    inside: Unit
    guard: Guard
    optional: bool
    catches: frozenset[str]  # around a call or an import


class _Entry(NamedTuple):
    guard: Guard = True
    optional: bool = False


class Mentions:
    def __init__(self) -> None:
        self.public: set[str] = set()  # names that the project exports, which anyone may call
        self.listed: set[str] = set()  # in an `__all__`, so no caller's guard is sure to hold
        self._by_name: dict[str, list[Mention]] = defaultdict(list)
        self._entries: dict[tuple[Unit, bool], _Entry] = {}
        self._distinct: dict[Unit, list[Mention]] = {}

    def add(self, name: str, mention: Mention) -> None:
        self._by_name[name].append(mention)

    def narrowed(self, use: Use) -> Use:
        """With what must hold for the code around it to be entered."""
        if use.inside is None:
            return use
        entry = self._entry(use.inside, False, 0)
        guard = entry.guard
        if use.raises & IMPORT_ERRORS:
            unexcused = self._entry(use.inside, True, 0).guard
            guard = guard if unexcused == guard else either(unexcused, both(guard, use.claim))
        callers = self._mentions_of(use.inside)
        if callers and use.raises and use.inside.name not in self.listed:
            if all(caller.catches & use.raises for caller in callers):
                guard = both(guard, use.claim)
            elif all(caller.catches & (use.raises | ANY_ERROR) for caller in callers):
                # Such a handler may be a fallback, or may only hide that the whole call has failed.
                guard = both(guard, either(use.claim, Unreadable(use.claim.module)))
        return replace(
            use, guard=both(use.guard, guard), optional=use.optional or entry.optional, inside=None
        )

    def _mentions_of(self, unit: Unit) -> list[Mention]:
        if unit not in self._distinct:
            found = () if unit.name in self.public else self._by_name.get(unit.name, ())
            self._distinct[unit] = [each for each in dict.fromkeys(found) if not _lies_in(each.inside, unit)]
        return self._distinct[unit]

    def _entry(self, unit: Unit, import_fails: bool, depth: int) -> _Entry:
        """With `import_fails`, a way in that catches a failed import does not count."""
        key = (unit, import_fails)
        if key not in self._entries and depth < _LONGEST_CHAIN:
            # A function runs long after the import of its module has succeeded.
            around = self._entry(unit.parent, False, depth + 1) if unit.parent else _Entry()
            self._entries[key] = around  # for a cycle
            ways = []
            for mention in self._mentions_of(unit):
                caller = self._entry(mention.inside, import_fails, depth + 1)
                is_caught = import_fails and mention.catches & IMPORT_ERRORS
                guard = False if is_caught else both(mention.guard, caller.guard)
                ways.append(_Entry(guard, mention.optional or caller.optional or bool(mention.catches)))
            if ways:
                guard = both(around.guard, either(*(way.guard for way in ways)))
                guard = (
                    guard if size_of(guard) < _MOST_ATOMS and unit.name not in self.listed else around.guard
                )
                self._entries[key] = _Entry(guard, around.optional or all(way.optional for way in ways))
        return self._entries.get(key, _Entry())


def _lies_in(inner: Unit | None, outer: Unit) -> bool:
    return inner is not None and (inner == outer or _lies_in(inner.parent, outer))
