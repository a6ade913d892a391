"""Where the scanner is in a file, and how it records a use."""

import ast
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from regraft_compat.claims.evaluation import Claim
from regraft_compat.claims.names import Exists
from regraft_compat.scanning.guards import Guard, both
from regraft_compat.scanning.values import (
    Imported,
    LocalClass,
    Location,
    Role,
    Scope,
    Thing,
    Upstream,
    Use,
    Value,
    union,
)

# What an unguarded use raises when it breaks. The others break silently, so no handler excuses them.
_RAISES = {
    "import": {"ImportError", "ModuleNotFoundError"},
    "read": {"AttributeError"},
    "model": {"ImportError", "ModuleNotFoundError"},
    "member": {"AttributeError"},
    "setting": {"AttributeError"},
    "call": {"TypeError"},
}


@dataclass
class Attempt:
    """A `try` whose handlers carry on."""

    catches: set[str]
    needs: list[Guard] = field(default_factory=list)  # for its body to finish


@dataclass
class State:
    modules: Collection[str]  # those that are tracked
    lookup: Callable[[str], Value | None]  # a name in another of the project's files
    file: str
    scope: Scope
    uses: list[Use] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)  # that its classes declare
    stored: set[str] = field(default_factory=set)  # attributes that it sets on objects of unknown type
    cell: int = 0
    guard: Guard = True
    attempts: tuple[Attempt, ...] = ()
    cls: LocalClass | None = None
    in_function: bool = False
    inlining: int = 0

    @contextmanager
    def changed(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def locate(self, node: ast.AST) -> Location:
        return Location(self.file, self.cell, getattr(node, "lineno", 0))

    def record(
        self, claim: Claim, role: Role, at: ast.AST | Location, guard: Guard = True, raises: str = ""
    ) -> None:
        errors = {raises} if raises else _RAISES.get(role, set())
        for attempt in reversed(self.attempts):
            if errors and attempt.catches & {*errors, "Exception", "BaseException"}:
                attempt.needs.append(claim if guard is True else None)
                guard = both(guard, claim)  # it stays a use wherever it works
                break
        if (guard := both(self.guard, guard)) is not False and not self.inlining:
            self.uses.append(Use(claim, role, guard, at if isinstance(at, Location) else self.locate(at)))

    def resolved(self, value: Value) -> Value:
        """With the project's own imports replaced by what they stand for."""
        if not any(isinstance(thing, Imported) for _, thing in value):
            return value
        return union((guard, self._imported(thing)) for guard, thing in value)

    def _imported(self, thing: Thing) -> Value:
        found = self.lookup(thing.dotted) if isinstance(thing, Imported) else None
        return ((True, thing),) if found is None else found


def present(symbol: str) -> Guard:
    """What follows from a name matters only where the name exists, so that a loss is reported once."""
    return Exists(symbol) if "." in symbol else True


def upstream_bases(cls: LocalClass) -> tuple[list[LocalClass], list[tuple[Guard, Upstream]], bool]:
    """Its lineage within the project, its first upstream base, and whether it has no other base."""
    local: list[LocalClass] = []
    foreign: list[Value] = []

    def climb(current: LocalClass) -> None:
        if current not in local:
            local.append(current)
            for base in current.bases:
                if len(base) == 1 and isinstance(base[0][1], LocalClass):
                    climb(base[0][1])
                else:
                    foreign.append(base)

    climb(cls)
    foreign = list(dict.fromkeys(foreign))
    for base in foreign:
        if options := [(guard, thing) for guard, thing in base if isinstance(thing, Upstream)]:
            return local, options, len(foreign) == 1
    return local, [], False
