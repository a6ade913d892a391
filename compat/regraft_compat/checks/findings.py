"""One thing that a scan reports."""

from dataclasses import dataclass

from regraft_compat.kinds import Kind, Severity
from regraft_compat.scanning.values import Location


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
