"""Take the accepted findings out of a scan, and report the suppressions that accept none."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft.core.caps import within
from regraft_compat import versions
from regraft_compat.checks.findings import Finding, Judged
from regraft_compat.checks.suppressions.baseline import Baseline, Entry
from regraft_compat.checks.suppressions.inline import Ignore, ignores_in
from regraft_compat.checks.suppressions.known import pin_namer, reason_for
from regraft_compat.errors import nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.project.config import MATRIX_FILE, Config
from regraft_compat.project.files import read_bytes
from regraft_compat.scanning.inventory import Usage
from regraft_compat.scanning.values import Location


@dataclass(frozen=True)
class Coverage:
    """What a scan looked at. Only there can it tell that a suppression is idle."""

    paths: Sequence[Path]
    source: Usage
    versions: Mapping[str, list[str]]
    whole_range: bool  # every release that the project allows was read

    def has(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(given.resolve()) for given in self.paths)

    def reaches(self, package: str, specifier: str) -> bool:
        """A suppression may be for releases above the cap, which only some scans check."""
        checked = self.versions.get(package)
        return self.whole_range and (not checked or within(checked[-1], versions.floor(specifier)))

    def judges(self, baseline: Baseline, entry: Entry) -> bool:
        path = baseline.path.parent / entry.file
        return self.has(path) and not self.source.unread and self.reaches(entry.package, entry.versions)


@dataclass
class Suppressor:
    coverage: Coverage
    suppressed: list[Finding] = field(default_factory=list)
    idle: list[Finding] = field(default_factory=list)

    def by_comments(self, findings: Sequence[Finding]) -> list[Finding]:
        ignores, used = ignores_in(self.coverage.source.found), set[Ignore]()

        def reason(f: Finding, version: str) -> str | None:
            near = ignores.get((f.where.file, f.where.cell), ())
            covering = [
                each for each in near if each.covers(f.where.line, f.kind, f.symbol, f.package, version)
            ]
            used.update(covering)
            return covering[0].reason if covering else None

        left = self._without(findings, reason)
        for ignore in (each for listed in ignores.values() for each in listed if each not in used):
            is_read = ignore.where.file in self.coverage.source.read
            if ignore.fault:
                self._report(
                    ignore.where, "", Kind.IDLE_IGNORE, f"this comment has no effect: {ignore.fault}"
                )
            elif is_read and self.coverage.reaches(ignore.package, ignore.specifier):
                self._report(ignore.where, "", Kind.IDLE_IGNORE, "this comment suppresses nothing; remove it")
        return left

    def by_known(
        self, findings: Sequence[Finding], config: Config, judged: Sequence[Judged]
    ) -> list[Finding]:
        for pin, problem in self._idle_known(config, judged) if config.known else ():
            self._report(_line_with(pin, config), pin, Kind.IDLE_KNOWN, f"the known break of {pin} {problem}")
        return self._without(
            findings, lambda f, v: reason_for(config.known, f.pins, v) if f.severity == "error" else None
        )

    def _idle_known(self, config: Config, judged: Sequence[Judged]) -> Iterator[tuple[str, str]]:
        holds: dict[str, dict[str, bool]] = {}
        pin_names = pin_namer(config)
        for each in judged:
            for pin in pin_names(each.claim):
                by_version = holds.setdefault(pin, {})
                for release, verdict in each.verdicts.items():
                    by_version[release.version] = by_version.get(release.version, True) and bool(
                        verdict.holds
                    )
        coverage = self.coverage
        saw_all = coverage.whole_range and not coverage.source.unread and coverage.has(config.root)
        for entry in config.known:
            by_version = holds.get(entry.pin, {})
            if mended := [v for v, held in by_version.items() if held and within(v, entry.versions)]:
                where = versions.describe(mended, list(by_version))
                yield entry.pin, f"does not happen in {where}; narrow its versions, or remove it"
            elif saw_all and not by_version and all(entry.pin != pin.name for pin in config.pins):
                yield entry.pin, f"is about nothing that the code uses{nearest_hint(entry.pin, holds)}"

    def by_baseline(self, findings: Sequence[Finding], baseline: Baseline) -> list[Finding]:
        groups, left = baseline.group(findings), list[Finding]()
        for entry in baseline.entries:
            same = groups.pop(entry.key, [])
            count = sum(any(within(version, entry.versions) for version in f.versions) for f in same)
            if count > entry.count:  # which of them is new cannot be told
                hint = f" (the baseline has {entry.count} in this file, and there are now {count})"
                left += (replace(finding, message=finding.message + hint) for finding in same)
                continue
            left += self._without(same, _within(entry.versions, f"it is in {baseline.path.name}"))
            if count < entry.count and self.coverage.judges(baseline, entry):
                message = (
                    f"{entry.file} has {count} of the {entry.count} `{entry.kind}` listed for {entry.symbol}"
                )
                where = Location(os.path.relpath(baseline.path), 0, 1)
                self._report(where, entry.symbol, Kind.IDLE_BASELINE, f"{message}; run with --write-baseline")
        return [*left, *(finding for same in groups.values() for finding in same)]

    def _without(
        self, findings: Sequence[Finding], reason: Callable[[Finding, str], str | None]
    ) -> list[Finding]:
        left = []
        for finding in findings:
            by_reason: dict[str | None, list[str]] = {}
            for version in finding.versions:
                by_reason.setdefault(reason(finding, version), []).append(version)
            if remaining := by_reason.pop(None, None):
                left.append(replace(finding, versions=remaining))
            self.suppressed += (
                replace(finding, versions=v, reason=why or "") for why, v in by_reason.items()
            )
        return left

    def _report(self, where: Location, symbol: str, kind: Kind, message: str) -> None:
        self.idle.append(Finding(where, symbol, kind, "", [], message))


def _within(specifier: str, reason: str) -> Callable[[Finding, str], str | None]:
    return lambda finding, version: reason if within(version, specifier) else None


def _line_with(pin: str, config: Config) -> Location:
    files = [path for name in (MATRIX_FILE, "pyproject.toml") if (path := config.root / name).is_file()]
    for path in files:
        lines = enumerate(read_bytes(path).splitlines(), 1)
        if found := [n for n, line in lines if line.lstrip().startswith(b"pin") and pin.encode() in line]:
            return Location(os.path.relpath(path), 0, found[0])
    return Location(os.path.relpath(files[0] if files else config.root), 0, 1)
