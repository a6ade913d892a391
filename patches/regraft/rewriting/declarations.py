"""Rules and patches: data that is applied at run time and checked against every release."""

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.version import Version

from regraft.core.caps import within

ENTRY = "$ENTRY"  # an anchor: the point before a function's first statement
HOOKS = "_regraft"  # the name by which a replacement reaches ordinary functions


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One edit of one function.

    The anchor is an expression or a run of statements. In it, `$name` stands for any expression,
    `$_` for one that is not kept, and `$*name` for a call's remaining arguments. The replacement
    may use the same names, those of the last match of `after`, and `$MATCH` for all that was matched.
    """

    name: str
    target: str  # dotted name of a function or method; base classes are searched
    version_range: str  # a version specifier for the target's package
    anchor: str
    replacement: str
    why: str
    hits: int | None = 1  # the number of matches; None for one or more
    after: str | None = None  # another anchor, all of whose matches must stand above this one's
    offers: tuple[str, ...] | None = None  # all that may be read from a replaced expression's value
    obsoletes: str | None = None  # an import of the target's module that may fail, and is now unused

    @property
    def package(self) -> str:
        return self.target.partition(".")[0]

    def covers(self, version: str | Version) -> bool:
        return within(str(version), self.version_range)


@dataclass(frozen=True, kw_only=True)
class Patch:
    """Rules that apply together or not at all, in order."""

    name: str
    why: str
    trainers: tuple[str, ...]  # importing one of these from regraft applies the patch
    rules: tuple[Rule, ...]
    needed_with: str | None = None  # a requirement on another package; without it, nothing is wrong

    def rules_for(self, versions: Mapping[str, str]) -> tuple[Rule, ...]:
        """The rules whose version range holds their package's version, among the packages given."""
        return tuple(r for r in self.rules if r.package in versions and r.covers(versions[r.package]))
