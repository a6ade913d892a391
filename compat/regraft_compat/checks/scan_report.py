"""A scan's report, and how verdicts become its findings."""

from collections import defaultdict
from dataclasses import dataclass, field

from regraft_compat.checks import usage
from regraft_compat.checks.findings import Finding, Judged
from regraft_compat.checks.suppressions.baseline import Entry
from regraft_compat.checks.suppressions.known import pin_namer
from regraft_compat.claims import moves
from regraft_compat.claims.dependencies import DependencyImports
from regraft_compat.claims.evaluation import Claim, Evaluator, Verdict
from regraft_compat.claims.names import Call, NotDeprecated
from regraft_compat.errors import Exit
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.scanning.values import Location
from regraft_compat.sources.files import Release


@dataclass
class ScanReport:
    strict: bool
    against: bool = False
    paths: str = ""  # as a shell would take them
    files: int = 0  # that were checked whole
    releases: dict[str, list[Release]] = field(default_factory=dict)
    judged: list[Judged] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    undecided: list[Finding] = field(default_factory=list)
    suppressed: list[Finding] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    opaque: int = 0  # uses that no reading of source can judge
    newer: dict[str, list[str]] = field(default_factory=dict)  # releases above the cap, not checked
    left_out: list[str] = field(default_factory=list)  # releases in the range, and settings
    other_packages: list[str] = field(default_factory=list)  # used, but left out by --against
    baseline: list[Entry] = field(default_factory=list)  # one that would accept all that is left
    warnings: list[str] = field(default_factory=list)

    @property
    def exit(self) -> Exit:
        if any(self.strict or finding.severity == "error" for finding in self.findings):
            return Exit.BROKEN
        return Exit.UNDETERMINED if self.faults or (self.strict and self.undecided) else Exit.HOLDS

    def versions(self, package: str) -> list[str]:
        return [release.version for release in self.releases[package]]

    def add(self, part: "ScanReport") -> None:
        for name, releases in part.releases.items():
            both = {release.id: release for release in [*self.releases.get(name, ()), *releases]}
            self.releases[name] = sorted(both.values(), key=lambda release: release.order)
        self.judged += part.judged
        self.findings += part.findings
        self.undecided += part.undecided
        self.faults += part.faults
        self.left_out += part.left_out
        self.opaque += part.opaque
        self.newer = part.newer | self.newer
        self.other_packages += part.other_packages
        self.warnings = list(dict.fromkeys([*self.warnings, *part.warnings]))


def collect_findings(report: ScanReport, config: Config, evaluator: Evaluator) -> None:
    claims: dict[tuple[Location, str, Kind], Claim] = {}
    opaque: set[Location] = set()
    drifts: dict[tuple[Location, str, Kind], dict[Release, str]] = defaultdict(dict)
    for each in report.judged:
        for release, verdict in each.verdicts.items():
            if verdict.kind == Kind.FAULT:
                report.faults.append(verdict.message)
            elif kind := _kind_of_finding(each, verdict):
                for place in each.places:
                    drifts[place, verdict.subject or each.claim.symbol, kind][release] = verdict.message
                    claims.setdefault((place, verdict.subject or each.claim.symbol, kind), each.claim)
            elif verdict.holds is None and not isinstance(each.claim, NotDeprecated | DependencyImports):
                opaque.update(each.places)
    report.opaque = len(opaque)
    order = {
        release: place for releases in report.releases.values() for place, release in enumerate(releases)
    }
    lost = {
        (max(broken, key=order.__getitem__), symbol)
        for (_, symbol, kind), broken in drifts.items()
        if kind == Kind.REMOVED
    }
    homes, pin_names = moves.locate(evaluator, lost), pin_namer(config)
    for (place, symbol, kind), broken in sorted(drifts.items()):
        releases = sorted(broken, key=order.__getitem__)
        pins = tuple(pin_names(claims[place, symbol, kind]))
        message, last = broken[releases[0]], releases[-1]
        if kind == Kind.REMOVED and homes[last, symbol]:
            kind, message = Kind.MOVED, message + moves.moved_to(homes[last, symbol], last)
        elif kind == Kind.MONKEYPATCH:
            message = f"setting it has no effect, because {message}"
        finding = Finding(
            place, symbol, kind, last.package, [release.version for release in releases], message, pins
        )
        (report.undecided if kind == Kind.UNKNOWN else report.findings).append(finding)


def _kind_of_finding(each: Judged, verdict: Verdict) -> Kind | None:
    if verdict.kind == Kind.GUARDED and isinstance(each.claim, NotDeprecated | DependencyImports):
        return None
    if verdict.holds is None:
        return None if usage.is_undecidable_by_nature(each.claim, verdict) else Kind.UNKNOWN
    # A lost name and a lost keyword each have a use of their own, which reports them.
    if verdict.kind == Kind.REMOVED and isinstance(each.claim, NotDeprecated | DependencyImports):
        return None
    if verdict.kind == Kind.KEYWORD and isinstance(each.claim, Call):
        return None
    return Kind.MONKEYPATCH if each.role == "monkeypatch" and not verdict.holds else verdict.kind or None
