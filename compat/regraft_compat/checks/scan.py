"""What does a project use from upstream, and which releases break it?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from regraft_compat.checks import across, own_ranges, usage
from regraft_compat.checks.allowed import supported
from regraft_compat.checks.defaults import changed_defaults
from regraft_compat.checks.recipes import with_recipes
from regraft_compat.checks.scan_report import ScanReport, collect_findings
from regraft_compat.checks.suppressions.applying import Coverage, Suppressor
from regraft_compat.checks.suppressions.baseline import Baseline
from regraft_compat.claims.companions import Companion
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.claims.names import Exists, NotDeprecated
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.scanning.project import scan_source
from regraft_compat.scanning.values import Use
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release


def scan(
    config: Config,
    evaluator: Evaluator,
    paths: Sequence[Path],
    against: Sequence[tuple[str, str]] = (),
    strict: bool = False,
    newer: bool = False,
    baseline: Baseline | None = None,
) -> ScanReport:
    """`against` replaces the project's ranges, and `newer` adds the releases above them."""
    catalog = evaluator.catalog
    source = scan_source(paths, catalog.by_module, config.root, config.exclude, obey_installs=False)
    source = with_recipes(evaluator, source)
    if against:
        own_ranges.keep_to_installs(source, against, paths)
    groups = {(): source.uses} if against else own_ranges.by_ranges(source, config)
    report = ScanReport(strict, bool(against), len(source.read), skipped=source.skipped)
    for own, uses in groups.items():
        if own:
            packages = {name: replace(catalog.packages[name], supported=window) for name, window in own}
            installed = Evaluator(Catalog(catalog.packages | packages, catalog.access))
            declared = replace(config, declared=config.declared | dict(own))
            moves = any(use.where.file not in source.installs for use in uses)  # with the project's caps
            report.add(_judge(declared, installed, uses, newer=newer and moves))
        else:
            report.add(_judge(config, evaluator, uses, against, newer))
    checked = {name: report.versions(name) for name in report.releases}
    _suppress(report, config, Coverage(paths, source, checked, not (against or report.faults)), baseline)
    report.faults = list(dict.fromkeys([*source.unread, *report.faults]))
    return report


def _suppress(report: ScanReport, config: Config, coverage: Coverage, baseline: Baseline | None) -> None:
    suppressor = Suppressor(coverage)
    left = suppressor.by_comments(report.findings + report.undecided)
    report.undecided = [finding for finding in left if finding.kind == Kind.UNKNOWN]
    left = suppressor.by_known([f for f in left if f.kind != Kind.UNKNOWN], config, report.judged)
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
    report.judged += changed_defaults(evaluator, report.judged, bool(against))
    collect_findings(report, config, evaluator)
    report.warnings = list(catalog.warnings)
    return report


def _in_range(report: ScanReport, evaluator: Evaluator, name: str, newer: bool) -> list[Release]:
    catalog, releases = evaluator.catalog, supported(evaluator, name)
    above = [release for release in catalog.stable(name) if release.order > releases[-1].order]
    if newer and name in catalog.index.stale:
        report.faults.append(f"new releases cannot be looked for: {catalog.index.stale[name]}")
    if above and not newer:
        report.newer[name] = [release.version for release in above]
    return releases + above * newer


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
