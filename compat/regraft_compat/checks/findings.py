"""One thing that a scan reports."""

from dataclasses import dataclass

from regraft_compat.checks import usage
from regraft_compat.scanning.values import Location

# The kinds of finding on a suppression that is faulty or suppresses nothing.
IDLE_IGNORE, IDLE_BASELINE, IDLE_KNOWN = "ignore", "baseline", "known"
_WARNINGS = ("deprecated", "default", *usage.WARNINGS, IDLE_IGNORE, IDLE_BASELINE)  # the code still runs


@dataclass(frozen=True)
class Finding:
    where: Location
    symbol: str
    kind: str
    package: str
    versions: list[str]
    message: str
    pins: tuple[str, ...] = ()  # its names in `regraft check`, and so in [[known]]
    reason: str = ""  # for which it is suppressed

    @property
    def severity(self) -> str:
        return "warning" if self.kind in _WARNINGS else "unknown" if self.kind == "unknown" else "error"
