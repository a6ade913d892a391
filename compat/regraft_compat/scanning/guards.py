"""The conditions under which a line of a project runs, as far as they depend on an upstream release."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from regraft_compat.claims.evaluation import FAULT, Claim, Verdict
from regraft_compat.versions import within


@dataclass(frozen=True)
class InWindow:
    module: str
    window: str


@dataclass(frozen=True)
class Unreadable:
    """A test of a package's version or features that could not be followed. Neither branch is blamed."""

    module: str


@dataclass(frozen=True)
class Not:
    inner: "Guard"


@dataclass(frozen=True)
class All:
    parts: tuple["Guard", ...]


# None is a test that has nothing to do with upstream, and may go either way.
Guard = bool | None | Claim | InWindow | Unreadable | Not | All
_MOST_PARTS = 24


def negate(guard: Guard) -> Guard:
    if guard is None or isinstance(guard, bool):
        return None if guard is None else not guard
    return guard.inner if isinstance(guard, Not) else Not(guard)


def both(*guards: Guard) -> Guard:
    flat = (part for guard in guards for part in (guard.parts if isinstance(guard, All) else [guard]))
    parts = tuple(dict.fromkeys(part for part in flat if part is not True))
    if False in parts:
        return False
    if len(parts) > _MOST_PARTS:  # keeps the cost of a long function linear
        modules = sorted({atom.module for part in parts for atom in atoms(part)})
        parts = tuple(map(Unreadable, modules))
    return All(parts) if len(parts) > 1 else parts[0] if parts else True


def either(*guards: Guard) -> Guard:
    return negate(both(*map(negate, guards)))


def assuming(guard: Guard, test: Guard) -> Guard:
    """The guard of a branch that is taken if the test is true."""
    return guard if test is None or test is True else both(guard, test)


def atoms(guard: Guard) -> Iterator[Claim | InWindow | Unreadable]:
    if isinstance(guard, All):
        for part in guard.parts:
            yield from atoms(part)
    elif isinstance(guard, Not):
        yield from atoms(guard.inner)
    elif guard is not None and not isinstance(guard, bool):
        yield guard


def reachable(guard: Guard, module: str, version: str, verdicts: Mapping[Claim, Verdict]) -> bool:
    def outcomes(guard: Guard) -> tuple[bool, bool]:
        """Whether it can be true, and whether it can be false."""
        if isinstance(guard, bool):
            return guard, not guard
        if isinstance(guard, Not):
            true, false = outcomes(guard.inner)
            return false, true
        if isinstance(guard, All):
            parts = [outcomes(part) for part in guard.parts]
            return all(true for true, _ in parts), any(false for _, false in parts)
        if guard is None or guard.module != module:
            return True, True
        if isinstance(guard, InWindow):
            return outcomes(within(version, guard.window))
        if isinstance(guard, Unreadable):
            return False, False
        verdict = verdicts[guard]
        # After a fault the line stays in, so that its own verdict shows the cause.
        return (verdict.kind == FAULT, False) if verdict.holds is None else outcomes(verdict.holds)

    return outcomes(guard)[0]
