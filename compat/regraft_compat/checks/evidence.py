"""What pins and source say about the releases that a range might take in."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from regraft_compat.checks.check import Result, judge_releases
from regraft_compat.checks.findings import Finding
from regraft_compat.checks.scan import ScanReport, scan
from regraft_compat.checks.suppressions.baseline import BASELINE_FILE, read_baseline
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.claims.pins import Status
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.scanning.inventory import Usage
from regraft_compat.scanning.values import Location
from regraft_compat.sources.files import Release

Key = tuple[str, tuple[Location, ...]]  # a pin, and the place of its use


@dataclass
class Evidence:
    scanned: ScanReport
    is_empty: bool  # nothing of the package is pinned or used
    # By version, and under "" for all.
    problems: dict[str, dict[Key, Result]] = field(default_factory=lambda: defaultdict(dict))
    old: set[Key] = field(default_factory=set)  # errors that the project has anyway, which block nothing
    changes: list[Finding] = field(default_factory=list)  # the code still runs, but perhaps to another end
    undecided: int = 0  # uses that could not be decided before, either

    def add(self, result: Result) -> None:
        """One fault leaves many pins open, and is told once."""
        key = (result.message if result.fault else result.pin, result.places)
        self.problems[result.version].setdefault(key, result)

    def errors(self, release: Release) -> dict[Key, Result]:
        return {key: each for key, each in self.problems[release.version].items() if each.status == "broken"}

    def against(self, release: Release) -> list[Result]:
        found = self.problems[release.version] | self.problems[""]
        return [result for key, result in found.items() if key not in self.old]


def gather(config: Config, evaluator: Evaluator, before: Release, releases: Sequence[Release]) -> Evidence:
    """Defaults and deprecations are compared with those of `before`."""
    name, releases = before.package, sorted({before, *releases}, key=lambda release: release.order)
    accepted = read_baseline(file) if (file := config.root / BASELINE_FILE).exists() else None
    with evaluator.catalog.supposing(name, f"=={before.version}"):
        against = [(name, release.version) for release in releases]
        scanned = scan(
            config,
            evaluator,
            [Path(os.path.relpath(path)) for path in config.scan],
            against,
            baseline=accepted,
        )
    pinned = any(pin.forms[0].module == config.packages[name].module for pin in config.pins)
    evidence = Evidence(scanned, not (pinned or scanned.judged or scanned.faults))
    for result in judge_releases(config, evaluator, releases, Usage(), strict=False)[0]:
        if result.status in ("broken", "unknown") and not result.kind.is_guess:
            evidence.add(result)
    for fault in scanned.faults:
        evidence.add(Result(name, "", "source", "unknown", fault, "source", kind=Kind.FAULT))
    written = {pin.name for pin in config.pins if not pin.only}
    for finding in [*scanned.findings, *scanned.undecided]:
        is_old = before.version in finding.versions
        if finding.severity == "warning":
            evidence.changes += [finding] if finding.versions and not is_old else []
        elif finding.severity == "unknown" and is_old:
            evidence.undecided += 1
        elif written.isdisjoint(finding.pins):  # a pin speaks for its use
            status: Status = "unknown" if finding.severity == "unknown" else "broken"
            pin = finding.pins[0] if finding.pins else f"uses:{finding.symbol}"
            details = ("source", "", False, finding.kind, finding.symbol, (finding.where,))
            for version in finding.versions:
                evidence.add(Result(name, version, pin, status, finding.message, *details))
    return evidence
