"""A use of upstream with its verdicts."""

from dataclasses import dataclass, field

from regraft_compat.claims.evaluation import Claim, Verdict
from regraft_compat.scanning.values import Location, Role
from regraft_compat.sources.files import Release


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
