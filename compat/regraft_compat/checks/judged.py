"""A use of upstream with its verdicts, and the kinds of verdict that only a use can have."""

from dataclasses import dataclass, field

from regraft_compat.claims.evaluation import Claim, Verdict
from regraft_compat.scanning.values import Location, Role
from regraft_compat.sources.files import Release

# Kinds of verdict on a use that would fail, but may never run.
GUARDED, NEWER_MODEL, NEWER = "guarded", "model", "newer"
SKIPPED = "skipped"  # an edit no longer finds its anchor, and the code carries on without it
IGNORED = "ignored"  # a method no longer reads a keyword, and its **kwargs swallow it
WARNINGS = (NEWER_MODEL, NEWER, SKIPPED, IGNORED)


@dataclass
class Judged:
    """Uses that differ only in where they are."""

    claim: Claim
    role: Role
    places: list[Location]
    verdicts: dict[Release, Verdict]
    unsure: set[Release] = field(default_factory=set)  # in which it may not be reached
    optional: bool = False  # it runs only under a condition that is not about the release
    is_tested: bool = False  # the code asks first whether the name is there
