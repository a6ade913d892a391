"""How far can a cap rise, and what blocks it?"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby, takewhile

from regraft.core.caps import within
from regraft_compat import versions
from regraft_compat.checks import diffs, installable, runs, training
from regraft_compat.checks.check import Result
from regraft_compat.checks.evidence import Evidence, Key, gather
from regraft_compat.checks.findings import Finding
from regraft_compat.checks.runs import Attempt, Runner, Tests
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.claims.pins import label
from regraft_compat.errors import BadUsage, Exit, Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.project import bounds
from regraft_compat.project.config import Config, with_regrafts_pins
from regraft_compat.project.editing import CannotEdit
from regraft_compat.sources.files import Release


@dataclass
class CapReport:
    package: str
    cap: str  # the upper bound as the project declares it; empty if it has none
    current: str  # the newest release that it admits
    highest_safe: str | None  # up to this one, no release breaks what works at the cap
    highest_trained: str  # ... and has a passing training result, and can be installed
    asked: str | None = None
    blocked_at: str | None = None
    blockers: list[Result] = field(default_factory=list)  # there, or in any release up to the one asked about
    later: list[Result] = field(default_factory=list)  # in the releases after that
    broken_now: list[Result] = field(default_factory=list)  # old errors, which block nothing
    changes: list[Finding] = field(default_factory=list)
    untrained: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    conflict: str | None = None  # why the highest safe release cannot be installed with the other caps
    highest_installable: str | None = None  # the highest safe release that can
    floor: str | None = None
    floor_blockers: list[Result] = field(default_factory=list)
    runs: list[Attempt] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    diffs: dict[str, str] = field(default_factory=dict)
    written: str | None = None
    written_floor: str | None = None
    edited: list[str] = field(default_factory=list)
    refusal: str | None = None  # why --write left the cap alone
    listed: list[str] = field(default_factory=list)  # every release that was looked at
    exit: Exit = Exit.HOLDS
    warnings: list[str] = field(default_factory=list)


def cap(
    config: Config,
    evaluator: Evaluator,
    name: str,
    to: str | None = None,
    write: bool = False,
    floor: bool = False,
    tests: Tests | None = None,
) -> CapReport:
    search = _Search(config, evaluator, name, to)
    search.read_source(floor, tested=bool(tests))
    with ExitStack() as stack:
        if tests:
            search.runner = stack.enter_context(runs.runner(config, evaluator.catalog, tests, search.current))
        search.find_cap()
        if floor:
            search.find_floor()
    search.assess()
    if write:
        search.write()
    search.report.warnings = [*config.warnings, *evaluator.catalog.warnings]
    return search.report


class _Search:
    """`path` holds the releases in question, oldest first, and `before` is what they are compared with."""

    def __init__(self, config: Config, evaluator: Evaluator, name: str, to: str | None) -> None:
        self.config, self.evaluator, self.catalog, self.name = config, evaluator, evaluator.catalog, name
        self.specifier = config.packages[name].supported
        bound, stable = versions.ceiling(self.specifier), self.catalog.stable(name)
        if not (admitted := [release for release in stable if within(release.version, bound)]):
            raise BadUsage(f"the index has no release of {name}{self.specifier}")
        self.current = self.before = admitted[-1]
        self.target = self.catalog.find(name, to) if to else None
        if self.target and self.target not in self.catalog.listed(name):
            raise BadUsage("--to takes a release on the index; `check --against` takes a folder or a git ref")
        if not self.target and name in self.catalog.index.stale:
            raise Unavailable(f"new releases cannot be looked for: {self.catalog.index.stale[name]}")
        self.path = [r for r in self.catalog.from_floor(name) if not bound or r.order > self.current.order]
        if target := self.target:
            earlier = [release for release in self.path if bound and release.order < target.order]
            self.path = [*earlier, target]
            if target.order <= self.current.order:
                self.before = next((r for r in reversed(stable) if r.order < target.order), target)
        elif not bound:
            self.before = self.path[0]
        self.rises = bool(bound) and not (target and target.order <= self.current.order)
        self.runner: Runner | None = None
        self.safe: list[Release] = []
        self.older: list[Release] = []
        self.lower: list[Release] = []  # those that a floor may take in, newest first
        version = self.current.version
        self.report = CapReport(name, bound, version, None, version, target.version if target else None)

    def read_source(self, floor: bool, tested: bool) -> None:
        if floor:
            since = min(
                training.public(self.config.packages[self.name].since),
                versions.bottom(self.specifier) or self.current.order,
            )
            self.older = self.catalog.tracked(self.name, str(since))
            self.older = [release for release in self.older if release.order <= self.current.order]
        is_allowed = self.target and not self.rises
        self.oldest = self.catalog.supported(self.name)[0] if is_allowed else self.before
        releases = sorted({*self.path, *self.older, self.oldest, self.before}, key=lambda each: each.order)
        self.report.listed = [release.version for release in releases]
        self.evidence: Evidence = gather(self.config, self.evaluator, self.before, releases)
        if self.evidence.is_empty and tested:
            self.report.unchecked.append(f"the source: it uses nothing of {self.name} that can be followed")
        elif self.evidence.is_empty and not self.config.configured:
            self.catalog.warn(
                f"this project's source uses nothing of {self.name}, so regraft's own pins are checked"
            )
            self.report.unchecked.append("this project's own code: regraft's pins stand in for it")
            self.config = with_regrafts_pins(self.config)
            self.evidence = gather(self.config, self.evaluator, self.before, releases)
        if self.evidence.is_empty and not tested:
            raise BadUsage(f"nothing of {self.name} is pinned, so no release can be called safe; try --run")

    def find_cap(self) -> None:
        report, path = self.report, self.path
        start = self.current if self.rises else None
        old = self._old_errors()
        self.evidence.old, report.broken_now = {*old}, [*old.values()]
        if not report.cap and not self.target:
            path, start = self._for_first_cap()
        ran = self.runner.passing(path[1:] if start in path else path, start) if self.runner else path
        self.safe = list(takewhile(lambda r: (r in ran or r == start) and not self._problems(r), path))
        if blocked := path[len(self.safe) :]:
            report.blocked_at, report.blockers = blocked[0].version, self._problems(blocked[0])
            further = [result for release in blocked[1:] for result in self._problems(release)]
            seen = {(result.pin, result.places) for result in report.blockers}
            for result in further:
                is_now = self.target or (result.pin, result.places) in seen
                (report.blockers if is_now else report.later).append(result)
        if self.rises and not path:  # there is nothing newer to try
            passes = not self.runner or self.runner.passes(self.current)
            report.broken_now += self.evidence.against(self.current) + self._failed_run(self.current)
            if not passes:
                return
        if self.safe or self.rises:
            report.highest_safe = (self.safe or [self.current])[-1].version
        elif report.cap:
            report.highest_safe = self._newest_below()

    def _old_errors(self) -> dict[Key, Result]:
        """Those that the project has however the question is answered."""
        errors = self.evidence.errors
        if self.rises:
            return errors(self.current)
        if self.target:  # it is allowed already, so only what the whole range has is not its own fault
            shared = errors(self.oldest) if self.oldest.order < self.target.order else {}
            return {key: each for key, each in errors(self.before).items() if key in shared}
        # Without a cap: what works in no release, and what the best release has beyond that.
        judged = self.evidence.scanned.judged
        works = {
            f"uses:{label(each.claim)}" for each in judged if any(v.holds for v in each.verdicts.values())
        }
        found = [*map(errors, self.path if versions.bottom(self.specifier) else self.path[::-1])]
        never = {key: r for each in found for key, r in each.items() if r.places and r.pin not in works}
        return never | min(found, key=lambda each: len(each.keys() - never.keys()))

    def _newest_below(self) -> str | None:
        """The release to go back to, when the one asked about does not pass."""
        lower = [r for r in self.catalog.from_floor(self.name) if r.order < self.path[-1].order]
        if self.runner or not lower:  # source alone cannot speak for a command
            return None
        evidence = gather(self.config, self.evaluator, self.before, lower)
        evidence.old = self.evidence.old
        return next((release.version for release in reversed(lower) if not evidence.against(release)), None)

    def _for_first_cap(self) -> tuple[list[Release], Release | None]:
        """From the start of a run of good releases: the first above a declared floor, or else the newest."""
        good = [list(run) for bad, run in groupby(self.path, lambda r: bool(self._problems(r))) if not bad]
        if not good:
            return self.path[-1:], None
        run = good[0] if versions.bottom(self.specifier) else good[-1]
        if first := self.path.index(run[0]):
            self.catalog.warn(f"the range allows {self.path[first - 1]}, which does not pass; try --floor")
        place = self.runner.newest_that_passes(run) if self.runner else 0
        if place is None:
            return run[-1:], None
        return self.path[self.path.index(run[place]) :], run[place]

    def find_floor(self) -> None:
        report = self.report
        start = self.current if self.rises else (self.safe or [self.path[-1]])[-1]
        path = [start, *(release for release in reversed(self.older) if release.order < start.order)]
        self.lower = list(takewhile(lambda r: not (self.evidence.against(r) or self._failed_run(r)), path))
        if self.runner and self.lower:
            self.lower = (
                [start, *self.runner.passing(self.lower[1:], start)] if self.runner.passes(start) else []
            )
        report.floor = self.lower[-1].version if self.lower else None
        if blocked := path[len(self.lower) :]:
            report.floor_blockers = self.evidence.against(blocked[0]) + self._failed_run(blocked[0])
        else:
            report.unchecked.append(f"releases before {report.floor}, which are not tracked")

    def _problems(self, release: Release) -> list[Result]:
        found = self.evidence.against(release) + self._failed_run(release)
        if self.runner:  # the command decides what the source cannot
            found = [result for result in found if result.kind != Kind.UNKNOWN]
        if not any(result.fault for result in found):
            version = min(self.current, release, key=lambda each: each.order).version
            if lost := installable.lost_pythons(self.config, release, self.before, version):
                found.append(Result(self.name, release.version, "requires-python", "broken", lost))
        return found

    def _failed_run(self, release: Release) -> list[Result]:
        attempt = self.runner and self.runner.attempts.get(release)
        if not attempt or attempt.outcome == "passed":
            return []
        message = f"{attempt.outcome}\n{attempt.output}".strip()
        return [Result(self.name, release.version, "run", "broken", message)]

    def assess(self) -> None:
        report, safe = self.report, self.safe
        self.trained = trained = training.read(self.config, self.name, self.catalog.warn)
        if self.runner:
            report.runs = list(self.runner.attempts.values())
            trained.passed |= {training.public(release.version) for release in [*safe, *self.lower]}
        report.untrained = [release.version for release in safe if not trained.proves(release)]
        report.stale = [version for version in report.untrained if training.public(version) in trained.stale]
        report.conflict = self._conflict(safe[-1]) if safe else None
        report.highest_installable = self._installable(safe)
        report.highest_trained = self._installable(list(takewhile(trained.proves, safe))) or report.current
        if self.path:
            shown = self.target or (safe or self.path)[-1]
            report.changes = [
                f
                for f in self.evidence.changes
                if any(self.before.order < training.public(v) <= shown.order for v in f.versions)
            ]
            since = self.before if self.rises or self.target else (safe or [shown])[0]
            report.diffs = diffs.between(
                self.config, self.evaluator, self.evidence.scanned.judged, since, shown
            )
        report.unchecked += self._unchecked() + self.evidence.scanned.left_out
        doubts = report.blockers or [result for result in report.broken_now if result.status == "unknown"]
        if doubts and all(result.status == "unknown" for result in doubts):
            report.exit = Exit.UNDETERMINED
        elif self.target and (report.blockers or report.conflict):
            report.exit = Exit.BROKEN

    def _conflict(self, release: Release) -> str | None:
        version = min(self.current, release, key=lambda each: each.order).version
        return installable.conflict(self.config, self.catalog, release, version)

    def _installable(self, releases: Sequence[Release]) -> str | None:
        return next((release.version for release in reversed(releases) if not self._conflict(release)), None)

    def _unchecked(self) -> list[str]:
        report, evidence, notes = self.report, self.evidence, []
        listed = [release.version for release in self.catalog.listed(self.name)]
        if self.runner and self.runner.skipped:
            skipped = versions.describe([release.version for release in self.runner.skipped], listed)
            notes.append(f"the command with {skipped}: bisection takes it to pass (--every runs it)")
        if not self.runner and (report.untrained or not self.safe):
            where = f" with {versions.describe(report.untrained, listed)}" if report.untrained else ""
            notes.append(f"whether the project runs or trains{where} (--run tries it)")
        notes.append("what the command does not exercise" if self.runner else "indirect requirements")
        others = {r for r in self.catalog.stable(self.name) if within(r.version, self.specifier)} - {
            *self.path
        }
        if others - {*self.older, *[self.current] * self.rises} and (report.cap or self.target):
            notes.append(f"other releases of {self.name} in the range (`regraft scan` checks them)")
        counts = {
            "uses that source alone cannot decide": evidence.undecided + evidence.scanned.opaque,
            "files or commands that a scan skips": len(evidence.scanned.skipped),
            "suppressed findings": len(evidence.scanned.suppressed),
        }
        notes += [f"{what} ({count})" for what, count in counts.items() if count]
        if not self.config.scan:
            notes.append("the source, since `scan` is empty")
        needed = installable.needed_python(self.safe[-1]) if self.safe else ""
        if (
            needed
            and not self.config.declarations.python
            and needed != installable.needed_python(self.before)
        ):
            notes.append(f"Python: {self.safe[-1]} requires {needed}, and the project states no range")
        return notes

    def write(self) -> None:
        """A project that keeps training results gets no release without one."""
        report, demanded = self.report, self.config.demands_training or bool(self.trained)

        def proven(releases: Sequence[Release]) -> list[Release]:
            return list(takewhile(self.trained.proves, releases) if demanded else releases)

        version = None
        if self.path and (self.rises or not report.cap):
            version = self._installable(proven(self.safe))
            if version is None or report.asked not in (None, version):
                version, report.refusal = None, self._why_not(demanded)
        floor, lowest = report.floor, versions.bottom(self.specifier)
        if floor and demanded and lowest:  # it sinks only over releases that were trained
            below = [release for release in self.lower if release.order < lowest]
            floor = floor if not below else next((r.version for r in reversed(proven(below))), None)
        if floor and training.public(floor) == lowest:
            floor = None
        try:
            if version or floor:
                report.edited = bounds.move(
                    self.config, self.name, report.current, version, floor, self.catalog.warn
                )
                report.written, report.written_floor = version, floor
        except CannotEdit as error:
            raise BadUsage(f"nothing is written: {error}") from None
        if report.refusal:
            report.exit = report.exit or Exit.BROKEN

    def _why_not(self, demanded: bool) -> str:
        report = self.report
        if demanded and report.untrained:
            first, folder = report.untrained[0], self.config.training
            if first in report.stale:
                return f"{self.name} {first} has only a stale training result in {folder}: other code made it"
            if training.public(first) in self.trained.passed and (suites := self.trained.lacks(first)):
                folder /= suites[0]
            return f"{self.name} {first} has no passing training result in {folder}"
        return report.conflict or f"{self.name} {report.blocked_at} does not pass the check"
