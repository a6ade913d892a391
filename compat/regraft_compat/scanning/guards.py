"""The conditions under which a line of a project runs, as far as they depend on an upstream release."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from regraft.core.caps import within
from regraft_compat.claims.evaluation import Claim, Verdict
from regraft_compat.kinds import Kind

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_RELATIONS |= {"==": operator.eq, "!=": operator.ne}


@dataclass(frozen=True)
class VersionTest:
    module: str
    relation: str  # an operator, "startswith", or empty if the bound is a whole specifier
    bound: str
    span: tuple[int, int] | None = None  # only these of the version's numbers are compared

    def holds(self, version: str) -> bool:
        if self.relation == "startswith":
            return version.startswith(self.bound)
        if self.span is None:
            return within(version, self.relation + self.bound)
        numbers = Version(version).release[slice(*self.span)]
        return _RELATIONS[self.relation](numbers, Version(self.bound).release)


@dataclass(frozen=True)
class Required:
    """The project itself restricts this code to some releases: by a check that raises, or by declaring it."""

    module: str
    test: "Guard"  # of VersionTests alone
    where: str = field(compare=False)
    is_declared: bool = False

    def holds(self, version: str) -> bool:
        return bool(substitute(self.test, lambda atom: isinstance(atom, VersionTest) and atom.holds(version)))


@dataclass(frozen=True)
class Unreadable:
    """A test of a package's version or features that could not be followed."""

    module: str


@dataclass(frozen=True)
class Named:
    """In a rewriter: it has been given the function of this name."""

    function: str
    module: str = ""


@dataclass(frozen=True)
class Not:
    inner: "Guard"


@dataclass(frozen=True)
class All:
    parts: tuple["Guard", ...]
    size: int = field(compare=False, repr=False)  # its atoms, at any depth


# None is a test that has nothing to do with upstream, and may go either way.
Atom = Claim | VersionTest | Required | Unreadable | Named
Guard = bool | None | Atom | Not | All
_MOST_PARTS, _LARGEST = 24, 96


def negate(guard: Guard) -> Guard:
    if guard is None or isinstance(guard, bool):
        return None if guard is None else not guard
    return guard.inner if isinstance(guard, Not) else Not(guard)


def conjuncts(guard: Guard) -> tuple[Guard, ...]:
    return guard.parts if isinstance(guard, All) else (guard,)


def both(*guards: Guard) -> Guard:
    flat = (part for guard in guards for part in conjuncts(guard))
    parts = tuple(dict.fromkeys(part for part in flat if part is not True))
    if False in parts:
        return False
    if len(parts) < 2:
        return parts[0] if parts else True
    size = sum(map(size_of, parts))
    if len(parts) > _MOST_PARTS or size > _LARGEST:  # keeps the cost of a long function linear
        modules = sorted({atom.module for part in parts for atom in atoms(part)})
        return both(*map(Unreadable, modules)) if modules else None
    return All(parts, size)


def size_of(guard: Guard) -> int:
    inner = guard.inner if isinstance(guard, Not) else guard
    return inner.size if isinstance(inner, All) else 1


def either(*guards: Guard) -> Guard:
    return negate(both(*map(negate, guards)))


def assuming(guard: Guard, test: Guard) -> Guard:
    """The guard of a branch that is taken if the test is true."""
    return guard if test is None or test is True else both(guard, test)


def atoms(guard: Guard) -> Iterator[Atom]:
    if isinstance(guard, All):
        for part in guard.parts:
            yield from atoms(part)
    elif isinstance(guard, Not):
        yield from atoms(guard.inner)
    elif guard is not None and not isinstance(guard, bool):
        yield guard


def substitute(guard: Guard, change: Callable[[Atom], Guard]) -> Guard:
    if isinstance(guard, All):
        return both(*(substitute(part, change) for part in guard.parts))
    if isinstance(guard, Not):
        return negate(substitute(guard.inner, change))
    return guard if guard is None or isinstance(guard, bool) else change(guard)


def is_open(guard: Guard) -> bool:
    """Whether it depends on something other than the releases."""
    if isinstance(guard, All):
        return any(map(is_open, guard.parts))
    return is_open(guard.inner) if isinstance(guard, Not) else guard is None


class Reachability:
    """In which releases of one package a guard can hold. None where that depends on an unknown outcome."""

    def __init__(self, module: str, releases: Sequence[tuple[str, Mapping[Claim, Verdict]]]) -> None:
        """Each release is its version, and its verdicts on the claims that guards test."""
        self._module, self._releases = module, releases
        self._by_atom: dict[Atom, list[bool | None]] = {}
        self._by_guard: dict[Guard, list[bool | None]] = {}

    def of(self, guard: Guard) -> list[bool | None]:
        if guard not in self._by_guard:
            own = substitute(guard, lambda atom: atom if atom.module == self._module else None)
            tests = [*dict.fromkeys(atoms(own))]
            rows = [*zip(*map(self._outcomes, tests), strict=True)] or [()] * len(self._releases)
            # Most releases agree on every test.
            answers = {row: _can_hold(own, dict(zip(tests, row, strict=True))) for row in set(rows)}
            self._by_guard[guard] = [answers[row] for row in rows]
        return self._by_guard[guard]

    def _outcomes(self, atom: Atom) -> list[bool | None]:
        if atom not in self._by_atom:
            self._by_atom[atom] = [_outcome(atom, *release) for release in self._releases]
        return self._by_atom[atom]


def _outcome(atom: Atom, version: str, verdicts: Mapping[Claim, Verdict]) -> bool | None:
    if isinstance(atom, VersionTest):
        return atom.holds(version)
    if not isinstance(atom, Claim):
        return None
    # After a fault the line stays in, so that its own verdict shows the cause.
    return verdicts[atom].kind == Kind.FAULT or verdicts[atom].holds


def _can_hold(guard: Guard, known: Mapping[Atom, bool | None]) -> bool | None:
    def outcomes(guard: Guard, in_doubt: bool) -> tuple[bool, bool]:
        """Whether it can be true, and whether it can be false."""
        if guard is None:
            return True, True
        if isinstance(guard, Not):
            true, false = outcomes(guard.inner, in_doubt)
            return false, true
        if isinstance(guard, All):
            parts = [outcomes(part, in_doubt) for part in guard.parts]
            return all(true for true, _ in parts), any(false for _, false in parts)
        holds = guard if isinstance(guard, bool) else known[guard]
        return (in_doubt, in_doubt) if holds is None else (holds, not holds)

    if outcomes(guard, False)[0]:
        return True
    return None if outcomes(guard, True)[0] else False
