"""What does a project use from upstream, and which releases break it?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from regraft.core.caps import within
from regraft_compat.checks import across, usage
from regraft_compat.checks.check import supported_and_newer
from regraft_compat.checks.findings import Finding
from regraft_compat.checks.recipes import with_recipes
from regraft_compat.checks.suppressions.applying import Coverage, Suppressor
from regraft_compat.checks.suppressions.baseline import Baseline, Entry
from regraft_compat.checks.suppressions.known import pin_namer
from regraft_compat.checks.usage import Judged
from regraft_compat.claims import moves
from regraft_compat.claims.companions import Companion
from regraft_compat.claims.evaluation import FAULT, HOLDS, Claim, Evaluator, Verdict
from regraft_compat.claims.names import Call, Default, Defaults, Exists, NotDeprecated, same_value
from regraft_compat.errors import Exit, Unavailable
from regraft_compat.project.config import Config
from regraft_compat.scanning.inventory import Usage
from regraft_compat.scanning.project import scan_source
from regraft_compat.scanning.values import Location, Use
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release

_Ranges = tuple[tuple[str, str], ...]  # each package with its window


@dataclass
class ScanReport:
    strict: bool
    against: bool = False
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


def scan(
    config: Config,
    evaluator: Evaluator,
    paths: Sequence[Path],
    against: Sequence[tuple[str, str]] = (),
    strict: bool = False,
    newer: bool = False,
    baseline: Baseline | None = None,
) -> ScanReport:
    """`against` replaces every range, a notebook's too. `newer` adds the releases above the project's cap."""
    catalog = evaluator.catalog
    source = scan_source(paths, catalog.by_module, config.root, config.exclude, obey_installs=False)
    source = with_recipes(evaluator, source)
    report = ScanReport(strict, bool(against), len(source.read), skipped=source.skipped)
    for own, uses in _by_environment(source, catalog, bool(against)).items():
        if own:
            packages = {name: replace(catalog.packages[name], supported=window) for name, window in own}
            installed = Evaluator(Catalog(catalog.packages | packages, catalog.access))
            _add(report, _judge(replace(config, declared=config.declared | dict(own)), installed, uses))
        else:
            _add(report, _judge(config, evaluator, uses, against, newer))
    checked = {name: report.versions(name) for name in report.releases}
    _suppress(report, config, Coverage(paths, source, checked, not (against or report.faults)), baseline)
    report.faults = list(dict.fromkeys([*source.unread, *report.faults]))
    return report


def _by_environment(source: Usage, catalog: Catalog, against: bool) -> dict[_Ranges, list[Use]]:
    """A notebook that installs its own releases is judged with those."""
    ranges = {
        file: tuple(sorted(item for item in windows.items() if item[0] in catalog.packages))
        for file, windows in source.installs.items()
    }
    groups: dict[_Ranges, list[Use]] = {(): []}
    for use in source.uses:
        groups.setdefault(() if against else ranges.get(use.where.file, ()), []).append(use)
    return groups


def _add(report: ScanReport, part: ScanReport) -> None:
    for name, releases in part.releases.items():
        both = {release.id: release for release in [*report.releases.get(name, ()), *releases]}
        report.releases[name] = sorted(both.values(), key=lambda release: release.order)
    report.judged += part.judged
    report.findings += part.findings
    report.undecided += part.undecided
    report.faults += part.faults
    report.opaque += part.opaque
    report.newer = part.newer | report.newer
    report.other_packages += part.other_packages
    report.warnings = list(dict.fromkeys([*report.warnings, *part.warnings]))


def _suppress(report: ScanReport, config: Config, coverage: Coverage, baseline: Baseline | None) -> None:
    suppressor = Suppressor(coverage)
    left = suppressor.by_comments(report.findings + report.undecided)
    report.undecided = [finding for finding in left if finding.kind == "unknown"]
    left = suppressor.by_known([f for f in left if f.kind != "unknown"], config, report.judged)
    if baseline:
        unjudged = [entry for entry in baseline.entries if not coverage.judges(baseline, entry)]
        entries = [*unjudged, *baseline.entries_for(left, report.versions)]
        report.baseline = list({entry.key: entry for entry in entries}.values())
        left = suppressor.by_baseline(left, baseline)
    report.findings = sorted([*left, *suppressor.idle], key=lambda f: (f.where, f.symbol, f.kind))
    report.suppressed = suppressor.suppressed


def _judge(
    config: Config,
    evaluator: Evaluator,
    found_uses: list[Use],
    against: Sequence[tuple[str, str]] = (),
    newer: bool = False,
) -> ScanReport:
    catalog, report = evaluator.catalog, ScanReport(strict=False)
    found_uses = across.with_companions(evaluator, found_uses, config.declared, dict(against))
    used = {evaluator.package_of(use.claim) for use in found_uses}
    targets = [*against] or [(name, "") for name in catalog.packages if name in used]
    report.other_packages = sorted(used - {name for name, _ in targets})
    catalog.prefetch(name for name, _ in targets)
    for name, place in targets:
        try:
            found = [catalog.find(name, place)] if place else _in_range(report, evaluator, name, newer)
            report.releases[name] = sorted({*report.releases.get(name, ()), *found}, key=lambda r: r.order)
        except Unavailable as error:
            report.faults.append(str(error))
    uses = usage.without_own_methods(evaluator, found_uses, chain(*report.releases.values()))
    uses += [*_implied(found_uses, evaluator, used | config.declared.keys())]
    claims = {name: usage.claims_of(uses, catalog.packages[name].module) for name in report.releases}
    answers = evaluator.ask_all(
        {r: claims[name] for name, releases in report.releases.items() for r in releases}
    )
    report.judged = usage.judge(evaluator, uses, answers)
    report.judged += _changed_defaults(evaluator, report.judged, bool(against))
    _collect(report, config, evaluator)
    report.warnings = list(catalog.warnings)
    return report


def _in_range(report: ScanReport, evaluator: Evaluator, name: str, newer: bool) -> list[Release]:
    catalog, releases = evaluator.catalog, _supported(evaluator, name)
    above = [release for release in catalog.stable(name) if release.order > releases[-1].order]
    if newer and name in catalog.index.stale:
        report.faults.append(f"new releases cannot be looked for: {catalog.index.stale[name]}")
    if above and not newer:
        report.newer[name] = [release.version for release in above]
    return releases + above * newer


def _supported(evaluator: Evaluator, name: str) -> list[Release]:
    window = evaluator.catalog.packages[name].supported
    releases = [
        release for release in supported_and_newer(evaluator.catalog, name) if within(release.version, window)
    ]
    releases = releases or [
        release for release in evaluator.catalog.stable(name) if within(release.version, window)
    ]
    if not releases:
        raise Unavailable(f"the index has no release of {name}{window}, which the project requires")
    return releases


def _implied(uses: Sequence[Use], evaluator: Evaluator, involved: set[str]) -> Iterator[Use]:
    first_imports: dict[str, Use] = {}
    for use in uses:
        named = use.role in ("import", "read", "member") and isinstance(use.claim, Exists)
        if named and not use.claim.symbol.endswith("__"):  # a constructor's warning is its class's
            yield replace(use, claim=NotDeprecated(use.claim.symbol))
        if use.role == "import" and use.guard is True:
            # All of peft loads with any of it; TRL loads only what a name needs.
            first_imports.setdefault("peft" if use.claim.module == "peft" else use.claim.symbol, use)
    for symbol, use in first_imports.items():
        for companion in involved.intersection(across.COMPANIONS.get(evaluator.package_of(use.claim), ())):
            yield replace(use, claim=Companion(symbol, companion=companion))


def _changed_defaults(evaluator: Evaluator, judged: list[Judged], against: bool) -> list[Judged]:
    """Defaults that a call leaves in force, compared with those of the oldest supported release."""
    calls = [(each, each.claim) for each in judged if isinstance(each.claim, Call) and not each.claim.spread]
    questions: dict[Release, set] = defaultdict(set)
    compared = []
    for each, call in calls:
        releases = list(each.verdicts)
        if against:
            try:
                releases.insert(0, _supported(evaluator, releases[0].package)[0])
            except Unavailable as error:
                evaluator.catalog.warn(f"{error}; defaults are not compared with the supported releases")
        question = Defaults(call.symbol, on_instance=call.on_instance)
        compared.append((each, call, question, releases))
        for release in releases:
            questions[release].add(question)
    answers, changed = evaluator.ask_all(questions), []
    for each, call, question, releases in compared:
        first: dict[str, tuple[Release, str]] = {}
        verdicts: dict[str, dict[Release, Verdict]] = defaultdict(dict)
        for release in releases:
            for name, (position, default) in (answers[release][question].value or {}).items():
                if name not in call.keywords and (position is None or position >= call.positional):
                    baseline, was = first.setdefault(name, (release, default))
                    subject = f"{call.symbol}.{name}"
                    message = f"{subject} is left at its default, {default}; in {baseline} it was {was}"
                    if release in each.verdicts and release not in each.unsure:
                        verdicts[name][release] = (
                            HOLDS if same_value(default, was) else Verdict(False, message, "default", subject)
                        )
        for name, by_release in verdicts.items():
            if not all(verdict.holds for verdict in by_release.values()):
                claim = Default(call.symbol, on_instance=call.on_instance, keyword=name, value=first[name][1])
                changed.append(Judged(claim, "call", each.places, by_release))
    return changed


def _collect(report: ScanReport, config: Config, evaluator: Evaluator) -> None:
    claims: dict[tuple[Location, str, str], Claim] = {}
    opaque: set[Location] = set()
    drifts: dict[tuple[Location, str, str], dict[Release, str]] = defaultdict(dict)
    for each in report.judged:
        for release, verdict in each.verdicts.items():
            if verdict.kind == FAULT:
                report.faults.append(verdict.message)
            elif kind := _kind_of_finding(each, verdict):
                for place in each.places:
                    drifts[place, verdict.subject or each.claim.symbol, kind][release] = verdict.message
                    claims.setdefault((place, verdict.subject or each.claim.symbol, kind), each.claim)
            elif verdict.holds is None and not isinstance(each.claim, NotDeprecated | Companion):
                opaque.update(each.places)
    report.opaque = len(opaque)
    order = {
        release: place for releases in report.releases.values() for place, release in enumerate(releases)
    }
    lost = {
        (max(broken, key=order.__getitem__), symbol)
        for (_, symbol, kind), broken in drifts.items()
        if kind == "removed"
    }
    homes, pin_names = moves.locate(evaluator, lost), pin_namer(config)
    for (place, symbol, kind), broken in sorted(drifts.items()):
        releases = sorted(broken, key=order.__getitem__)
        pins = tuple(pin_names(claims[place, symbol, kind]))
        message, last = broken[releases[0]], releases[-1]
        if kind == "removed" and homes[last, symbol]:
            kind, message = "moved", message + moves.moved_to(homes[last, symbol], last)
        elif kind == "monkeypatch":
            message = f"setting it has no effect, because {message}"
        finding = Finding(
            place, symbol, kind, last.package, [release.version for release in releases], message, pins
        )
        (report.undecided if kind == "unknown" else report.findings).append(finding)
    report.faults = list(dict.fromkeys(report.faults))


def _kind_of_finding(each: Judged, verdict: Verdict) -> str | None:
    if verdict.kind == usage.GUARDED and isinstance(each.claim, NotDeprecated | Companion):
        return None
    if verdict.holds is None:
        return None if usage.is_undecidable_by_nature(each.claim, verdict) else "unknown"
    # A lost name and a lost keyword each have a use of their own, which reports them.
    if verdict.kind == "removed" and isinstance(each.claim, NotDeprecated | Companion):
        return None
    if verdict.kind == "keyword" and isinstance(each.claim, Call):
        return None
    return "monkeypatch" if each.role == "monkeypatch" and not verdict.holds else verdict.kind or None
