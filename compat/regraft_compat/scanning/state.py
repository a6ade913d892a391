"""Where the scanner is in a file, and how it records a use."""

import ast
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from regraft_compat.claims.evaluation import Claim
from regraft_compat.claims.instances import Attribute
from regraft_compat.claims.names import Exists
from regraft_compat.scanning.guards import (
    Guard,
    Required,
    Unreadable,
    both,
    conjuncts,
    either,
    negate,
    size_of,
    substitute,
)
from regraft_compat.scanning.program import Program
from regraft_compat.scanning.reach import ANY_ERROR, IMPORT_ERRORS, Mention, module_unit
from regraft_compat.scanning.values import (
    Imported,
    LocalClass,
    Location,
    Restriction,
    Returned,
    Role,
    Scope,
    Thing,
    Unit,
    Upstream,
    Use,
    Value,
    union,
)
from regraft_compat.symbols.loaders import takes_attributes_from_files

_ANYWHERE = Unit("")
_MOST_NEEDS, _SIMPLE = 6, 3
# What an unguarded use raises when it breaks. The others break silently, so no handler excuses them.
_NO_ATTRIBUTE = frozenset({"AttributeError"})
_RAISES = {
    "import": IMPORT_ERRORS,
    "read": _NO_ATTRIBUTE,
    "model": IMPORT_ERRORS,
    "member": _NO_ATTRIBUTE,
    "setting": _NO_ATTRIBUTE,
    "monkeypatch": _NO_ATTRIBUTE,  # it need not raise, but a handler shows that the author allows for a miss
    "result": _NO_ATTRIBUTE,
    "call": frozenset({"TypeError"}),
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
    program: Program = field(default_factory=Program)
    uses: list[Use] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)  # that its classes declare
    stored: set[str] = field(default_factory=set)  # attributes that it sets on objects of unknown type
    loads: list[str] = field(default_factory=list)  # modules that loading this one is sure to load
    restricted: list[Restriction] = field(default_factory=list)
    for_types: dict[str, Value] = field(default_factory=dict)  # names that only type checkers import
    cell: int = 0
    guard: Guard = True
    attempts: tuple[Attempt, ...] = ()
    cls: LocalClass | None = None
    function: str = ""  # the name of the one that it is in
    inside: Unit = _ANYWHERE
    optional: bool = False
    probed: set[str] = field(default_factory=set)  # names that this function has tested for
    has_source: bool = False  # this function holds upstream's source text
    has_unsloth: bool = False  # this file imports it
    returned: list[Returned] = field(default_factory=list)  # by the call that is being followed
    written: dict[Claim, Location] = field(default_factory=dict)  # where the text of each anchor is
    depth: int = 0  # of the calls that are being followed
    unrolling: bool = False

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

    @property
    def reached(self) -> Guard:
        """The guard, and that nothing earlier in a `try` has failed."""
        needs = [need for attempt in self.attempts for need in attempt.needs[:_MOST_NEEDS]]
        return both(self.guard, *needs) if needs else self.guard

    @property
    def is_indirect(self) -> bool:
        """This pass is for one call of a function, or one turn of a loop."""
        return bool(self.depth or self.unrolling)

    def record(
        self,
        claim: Claim,
        role: Role,
        at: ast.AST | Location,
        guard: Guard = True,
        raises: Collection[str] = (),
        optional: bool = False,
    ) -> None:
        errors = frozenset(raises or _RAISES.get(role, ()))
        catching = (a for a in reversed(self.attempts) if errors and a.catches & (errors | ANY_ERROR))
        if attempt := next(catching, None):
            if role != "monkeypatch":
                # If its owner is missing, the attempt has failed as well.
                owners = (Exists(claim.symbol), Exists(claim.symbol.rpartition(".")[0]))
                when = both(*(part for part in conjuncts(guard) if part not in owners))
                is_skipped = negate(when) if size_of(when) <= _SIMPLE else Unreadable(claim.module)
                attempt.needs.append(either(is_skipped, claim))
            guard = both(self.guard, guard, claim)  # it stays a use wherever it works
        else:
            guard = both(self.reached, guard)
        if guard is not False:
            where = at if isinstance(at, Location) else self.locate(at)
            self.uses.append(Use(claim, role, guard, where, optional or self.optional, errors, self.inside))

    def require(self, guard: Guard) -> None:
        """A check has passed that raises for any other release."""
        if guard is not True and self.attempts and self.attempts[-1].catches:
            self.attempts[-1].needs.append(substitute(guard, lambda atom: getattr(atom, "test", atom)))
        else:
            self.guard = both(self.guard, guard)

    def load(self, module: str) -> None:
        self.has_unsloth |= module.partition(".")[0] == "unsloth"
        self.mention(module_unit(module).name, runs=True)
        is_sure = all(part is True or isinstance(part, Required) for part in conjuncts(self.guard))
        if is_sure and not (self.function or self.attempts or self.optional):
            self.loads.append(module)

    def mention(self, name: str, runs: bool = False) -> None:
        """`runs` is for a call or an import, whose errors the handlers here would catch."""
        # What only type checkers import is loaded in some other way.
        if not self.is_indirect and self.guard is not False:
            catches = frozenset(name for attempt in self.attempts if runs for name in attempt.catches)
            self.program.mentions.add(name, Mention(self.inside, self.reached, self.optional, catches))

    @contextmanager
    def silently(self) -> Iterator[None]:
        with self.changed(uses=[], attempts=(), depth=self.depth + 1):
            yield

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


def has_attribute(attribute: Upstream) -> Exists:
    owner = attribute.symbol.rpartition(".")[0]
    is_open = attribute.via_instance and takes_attributes_from_files(owner)
    return Attribute(attribute.symbol) if is_open else Exists(attribute.symbol)


def _unless_decided(guard: Guard, base: Upstream) -> Guard:
    return both(guard, Unreadable(base.symbol.partition(".")[0])) if None in conjuncts(guard) else guard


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
            if any(isinstance(thing, Imported) for _, thing in base):
                # Whether it stands in for another package's class depends on what is installed.
                options = [(_unless_decided(guard, thing), thing) for guard, thing in options]
            return local, options, len(foreign) == 1
    return local, [], False
