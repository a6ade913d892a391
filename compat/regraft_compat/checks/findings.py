"""A use of upstream with its verdicts, and the findings that a scan makes of them."""

from dataclasses import dataclass, field

from regraft_compat.claims.evaluation import Claim, Verdict
from regraft_compat.kinds import Kind, Severity
from regraft_compat.scanning.values import Location, Role
from regraft_compat.sources.files import Release


@dataclass(frozen=True)
class Finding:
    where: Location
    symbol: str
    kind: Kind
    package: str
    versions: list[str]
    message: str
    pins: tuple[str, ...] = ()  # its names in `regraft check`, and so in [[known]]
    reason: str = ""  # for which it is suppressed

    @property
    def severity(self) -> Severity:
        return self.kind.severity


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
