"""Does every pin hold on every tracked release?"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from regraft.core.caps import within
from regraft_compat.checks import across, installable, own_usage, upcoming, usage
from regraft_compat.checks.recipes import with_recipes
from regraft_compat.checks.suppressions.known import implied_known
from regraft_compat.claims import moves
from regraft_compat.claims.evaluation import Evaluator, Verdict, Verdicts
from regraft_compat.claims.logic import any_of
from regraft_compat.claims.pins import KnownBreak, Pin, Status, label
from regraft_compat.errors import BadUsage, Exit, Unavailable, nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.scanning.inventory import Usage
from regraft_compat.scanning.project import scan_source
from regraft_compat.scanning.values import Location
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release
from regraft_compat.versions import ceiling


@dataclass(frozen=True, slots=True)
class Result:
    package: str
    version: str
    pin: str
    status: Status
    message: str
    group: str = "pins"
    why: str = ""
    above_cap: bool = False
    kind: Kind = Kind.NONE
    subject: str = ""  # the name that it is about
    places: tuple[Location, ...] = ()  # of the uses that fail

    @property
    def fault(self) -> bool:
        """It is unknown because something could not be fetched or read."""
        return self.kind == Kind.FAULT

    def is_warning(self, strict: bool) -> bool:
        is_soft = (self.above_cap and not self.fault) or self.kind.is_guess
        return self.status in ("broken", "unknown") and is_soft and not strict


@dataclass
class CheckReport:
    results: list[Result]
    strict: bool = False
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what the results say nothing of

    @property
    def exit(self) -> Exit:
        counted = {result.status for result in self.results if not result.is_warning(self.strict)}
        return (
            Exit.BROKEN if "broken" in counted else Exit.UNDETERMINED if "unknown" in counted else Exit.HOLDS
        )


def check(
    config: Config,
    evaluator: Evaluator,
    packages: Sequence[str] = (),
    against: Sequence[tuple[str, str]] = (),
    strict: bool = False,
    branches: bool = False,
) -> CheckReport:
    """`against` pairs a package with a version, path or git ref, where a break counts whatever the cap.

    `branches` adds those that the project lists as upcoming.
    """
    catalog = evaluator.catalog
    source = own_usage.kept_if_own(config, catalog.cache, scan_project)
    modules = {pin.forms[0].module for pin in config.pins} | {use.claim.module for use in source.uses}
    pinned = [name for name, package in config.packages.items() if package.module in modules]
    named = [*packages, *(name for name, _ in against)]
    if unpinned := [name for name in named if name not in pinned]:
        raise BadUsage(f"nothing of {unpinned[0]} is pinned, so there is nothing to check")
    if not pinned and not source.unread:
        raise BadUsage(f"the project at {config.root} has no pins, and its source uses no tracked package")
    catalog.prefetch(named or pinned)
    whole = packages or (() if against else pinned)
    installable.narrow(config, catalog, whole)
    lookups = [(name, _every_release(catalog, name, strict)) for name in whole]
    lookups += [(name, _one_release(catalog, name, place)) for name, place in against]
    listed = upcoming.listed(config, named or pinned, required=branches)
    if branches:
        lookups += [(name, upcoming.branch(config, catalog, name, place)) for name, place in listed]
    releases, failures = _look_up(config, lookups)
    report = CheckReport(failures, strict or bool(against))
    source = with_recipes(evaluator, source)
    results, undecided = judge_releases(config, evaluator, releases, source, report.strict)
    if not named and not failures:
        _refuse_idle_known_breaks(config, results)
    report.results += results
    report.warnings = [*config.warnings, *catalog.warnings]
    others = [name for name in pinned if name not in (named or pinned)]
    narrowed = [name for name in dict(against) if name not in packages]
    unchecked = {
        ", ".join(others): others,
        f"other releases of {', '.join(narrowed)}": narrowed,
        "upcoming branches": listed and not branches,
        "the project's source": not config.scan,
        f"{undecided} use{'s' * (undecided != 1)} that source alone cannot decide": undecided,
        f"files or commands that a scan skips ({len(source.skipped)})": source.skipped,
        "what the code does when it runs": True,
    }
    report.unchecked = catalog.left_out + [what for what, applies in unchecked.items() if applies]
    return report


def _every_release(catalog: Catalog, name: str, strict: bool) -> Iterator[Release]:
    yield from catalog.from_floor(name)
    if strict and name in catalog.index.stale:
        raise Unavailable(f"new releases cannot be looked for: {catalog.index.stale[name]}")


def _one_release(catalog: Catalog, name: str, place: str) -> Iterator[Release]:
    yield catalog.find(name, place)


def _look_up(
    config: Config, lookups: Iterable[tuple[str, Iterator[Release]]]
) -> tuple[list[Release], list[Result]]:
    """The releases in order, and a result for each lookup that failed. A lookup runs only as it is read."""
    releases, failures = [], []
    for name, found in lookups:
        try:
            for release in found:
                releases.append(release)
        except Unavailable as error:
            failures.append(Result(name, "", "releases", "unknown", str(error), "releases", kind=Kind.FAULT))
    order = list(config.packages)
    return sorted(dict.fromkeys(releases), key=lambda r: (order.index(r.package), r.order)), failures


def scan_project(config: Config) -> Usage:
    modules = [package.module for package in config.packages.values()]
    return scan_source(config.scan, modules, config.root, config.exclude, config.requires)


def judge_releases(
    config: Config, evaluator: Evaluator, releases: Sequence[Release], source: Usage, strict: bool
) -> tuple[list[Result], int]:
    """The results, and how many uses have none in some release because they cannot be decided."""
    pins: dict[str, list[Pin]] = defaultdict(list)
    for pin in config.pins:
        pins[evaluator.package_of(pin.forms[0])].append(pin)
    uses = across.with_dependencies(evaluator, source.uses, config.declared, {r.package for r in releases})
    uses = usage.without_own_methods(evaluator, uses, releases)
    claims = {
        name: [
            *(form for pin in pins[name] for form in pin.forms),
            *sorted(usage.claims_of(uses, package.module), key=repr),
        ]
        for name, package in config.packages.items()
    }
    answers = evaluator.ask_all({release: claims[release.package] for release in releases})
    judged = usage.judge(evaluator, uses, answers)
    derived, places, undecided = _derived(config, evaluator.catalog, judged, strict)
    rows = _with_new_homes(evaluator, [*_pinned(pins, answers), *derived])
    order, known = {release: place for place, release in enumerate(releases)}, defaultdict(list)
    for entry in [*config.known, *implied_known(config, judged)]:
        known[entry.pin].append(entry)
    results = [
        _result(release, pin, verdict, known[pin.name], config, places.get((pin.name, release), []))
        for release, pin, verdict in sorted(rows, key=lambda row: order[row[0]])
    ]
    unread = [
        Result("", "", "source", "unknown", problem, "source", kind=Kind.FAULT) for problem in source.unread
    ]
    return results + unread, undecided


Row = tuple[Release, Pin, Verdict]
Places = Mapping[tuple[str, Release], list[Location]]  # by pin


def _pinned(pins: Mapping[str, list[Pin]], answers: Mapping[Release, Verdicts]) -> Iterator[Row]:
    for release, verdicts in answers.items():
        for pin in pins[release.package]:
            verdict = any_of([verdicts[form] for form in pin.forms])
            if within(release.version, pin.only) and verdict.kind != Kind.NOT_NEEDED:
                yield release, pin, verdict


def _derived(
    config: Config, catalog: Catalog, judged: Iterable[usage.Judged], strict: bool
) -> tuple[list[Row], Places, int]:
    """One pin for each thing that the project's source uses. Of its uses, the worst verdict counts.

    A use that fails where it may never run is a warning, or if `strict` unknown.
    """
    undecided: set[str] = set()
    pins: dict[str, Pin] = {}
    worst: dict[tuple[str, Release], Verdict] = {}
    places: Places = defaultdict(list)
    pinned = {
        pin.forms[0] for pin in config.pins if pin.group == "pins" and len(pin.forms) == 1 and not pin.only
    }
    for each in (each for each in judged if config.chooses_scan or each.claim not in pinned):
        name, first = f"uses:{label(each.claim)}", min(each.places)
        where = replace(first, file=os.path.relpath(first.file, config.root))
        pins.setdefault(name, Pin(name, (each.claim,), "source", f"used at {where}"))
        for release, verdict in each.verdicts.items():
            earlier = worst.get((name, release))
            if verdict.kind == Kind.GUARDED and not strict:
                undecided.add(name)
                catalog.warn(f"{where}: {name} fails in some releases, under a test that cannot be followed")
            elif usage.is_undecidable_by_nature(each.claim, verdict):
                undecided.add(name)
            elif earlier is None or earlier.holds or verdict.holds is False:
                worst[name, release] = verdict
                if not verdict.holds:
                    places[name, release].extend(each.places)
    return (
        [(release, pins[name], verdict) for (name, release), verdict in worst.items()],
        places,
        len(undecided),
    )


def _with_new_homes(evaluator: Evaluator, rows: list[Row]) -> list[Row]:
    """Where a lost name went is looked up once, in the last release that lacks it."""

    def is_loss(release: Release, pin: Pin, verdict: Verdict) -> bool:
        return verdict.kind == Kind.REMOVED and within(release.version, pin.version_range)

    last = {verdict.subject: release for release, pin, verdict in rows if is_loss(release, pin, verdict)}
    homes = moves.locate(evaluator, ((release, symbol) for symbol, release in last.items()))
    hints = {symbol: moves.moved_to(found, release) for (release, symbol), found in homes.items()}
    return [
        (release, pin, verdict._replace(message=verdict.message + hints[verdict.subject]))
        if is_loss(release, pin, verdict)
        else (release, pin, verdict)
        for release, pin, verdict in rows
    ]


def _result(
    release: Release,
    pin: Pin,
    verdict: Verdict,
    known: list[KnownBreak],
    config: Config,
    places: list[Location],
) -> Result:
    excuses = [f"known break: {entry.reason}" for entry in known if within(release.version, entry.versions)]
    if not within(release.version, pin.version_range):
        excuses.append(f"outside the pin's version range {pin.version_range}")
    status: Status = "unknown" if verdict.holds is None else "ok" if verdict.holds else "broken"
    message = verdict.message
    if excuses and (status == "broken" or verdict.kind == Kind.GUARDED):
        status, message = "expected", f"{excuses[0]} ({message})"
    elif excuses and status == "ok":
        status, message = "broken", f"it holds here, so this no longer applies and must go: {excuses[0]}"
    above = not within(release.version, ceiling(config.packages[release.package].supported))
    status = "unknown" if status == "broken" and verdict.kind.is_guess else status
    details = (pin.group, pin.why, above, verdict.kind, verdict.subject, tuple(places))
    return Result(release.package, release.version, pin.name, status, message, *details)


def _refuse_idle_known_breaks(config: Config, results: list[Result]) -> None:
    names = {result.pin for result in results} | {pin.name for pin in config.pins}
    for entry in config.known:
        if entry.pin not in names and not any(result.fault for result in results):
            raise BadUsage(
                f"a known break is listed for {entry.pin!r}, which is no pin{nearest_hint(entry.pin, names)}"
            )
