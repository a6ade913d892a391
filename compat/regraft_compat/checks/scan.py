"""What does a project use from upstream, and which releases break it?"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from regraft.core.caps import within
from regraft_compat.checks import across, installable, own_ranges, usage
from regraft_compat.checks.defaults import changed_defaults
from regraft_compat.checks.recipes import with_recipes
from regraft_compat.checks.scan_report import ScanReport, collect_findings
from regraft_compat.checks.suppressions.applying import Coverage, Suppressor
from regraft_compat.checks.suppressions.baseline import Baseline
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.claims.names import Exists, NotDeprecated
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.project.declarations import Declarations
from regraft_compat.scanning.guards import Required, atoms
from regraft_compat.scanning.project import scan_source
from regraft_compat.scanning.values import Use
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release
from regraft_compat.versions import ceiling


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
    source = scan_source(
        paths, catalog.by_module, config.root, config.exclude, config.requires, obey_installs=False
    )
    source = with_recipes(evaluator, source)
    if against:
        own_ranges.keep_to_installs(source, against, paths)
    groups = {(): source.uses} if against else own_ranges.by_ranges(source, config)
    report = ScanReport(
        strict, bool(against), shlex.join(map(str, paths)), len(source.read), skipped=source.skipped
    )
    for own, uses in groups.items():
        if own:
            packages = {name: replace(catalog.packages[name], supported=specifier) for name, specifier in own}
            installed = Evaluator(Catalog(catalog.packages | packages, catalog.access))
            declared = replace(config, declared=config.declared | dict(own), declarations=Declarations())
            moves = any(use.where.file not in source.installs for use in uses)  # with the project's caps
            report.add(_judge(declared, installed, uses, newer=newer and moves))
        else:
            report.add(_judge(config, evaluator, uses, against, newer))
    checked = {name: report.versions(name) for name in report.releases}
    _suppress(report, config, Coverage(paths, source, checked, not (against or report.faults)), baseline)
    report.left_out += catalog.left_out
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
    checks = {atom for use in found_uses for atom in atoms(use.guard) if isinstance(atom, Required)}
    direct = {evaluator.package_of(use.claim) for use in found_uses}
    beneath = {name for each in direct for name in across.DEPENDENCIES.get(each, ())} & {
        *direct,
        *config.declared,
    }
    catalog.prefetch(names := beneath - {*dict(against)} if against else beneath | direct)
    installable.narrow(config, catalog, names)
    found_uses = across.with_dependencies(evaluator, found_uses, config.declared, dict(against))
    used = {evaluator.package_of(use.claim) for use in found_uses}
    targets = [*against] or [(name, "") for name in catalog.packages if name in used]
    report.other_packages = sorted(used - {name for name, _ in targets})
    catalog.prefetch(name for name, _ in targets)
    for name, place in targets:
        try:
            found = [catalog.find(name, place)] if place else _in_range(report, catalog, name, newer)
            report.releases[name] = sorted({*report.releases.get(name, ()), *found}, key=lambda r: r.order)
        except Unavailable as error:
            report.faults.append(str(error))
    uses = usage.without_own_methods(evaluator, found_uses, chain(*report.releases.values()))
    uses += [*_deprecations(found_uses), *across.imports_of(found_uses, used | config.declared.keys())]
    claims = {name: usage.claims_of(uses, catalog.packages[name].module) for name in report.releases}
    answers = evaluator.ask_all(
        {r: claims[name] for name, releases in report.releases.items() for r in releases}
    )
    report.judged = usage.judge(evaluator, uses, answers)
    report.judged += changed_defaults(evaluator, report.judged, bool(against))
    report.left_out += own_ranges.refused(checks, report.releases, catalog)
    collect_findings(report, config, evaluator)
    report.warnings = list(catalog.warnings)
    return report


def _in_range(report: ScanReport, catalog: Catalog, name: str, newer: bool) -> list[Release]:
    releases, cap = catalog.supported(name), ceiling(catalog.packages[name].supported)
    above = [release for release in catalog.stable(name) if release.order > releases[-1].order]
    if newer and name in catalog.index.stale:
        report.faults.append(f"new releases cannot be looked for: {catalog.index.stale[name]}")
    above = above if newer else [r for r in above if not within(r.version, cap)]
    if above and not newer:
        report.newer[name] = [release.version for release in above]
    return releases + above * newer


def _deprecations(uses: Sequence[Use]) -> Iterator[Use]:
    for use in uses:
        named = use.role in ("import", "read", "member") and isinstance(use.claim, Exists)
        if named and not use.claim.symbol.endswith("__"):  # a constructor's warning is its class's
            yield replace(use, claim=NotDeprecated(use.claim.symbol))
