"""The content of a scan's report."""

from collections import Counter
from itertools import groupby

from regraft_compat import versions
from regraft_compat.checks.findings import Finding
from regraft_compat.checks.scan_report import ScanReport
from regraft_compat.reports.document import Annotation, Cell, Document, Grid, Item, Row, State, plural

_STATES: dict[str, State] = {"error": "broken", "warning": "warning", "unknown": "unknown"}
_MOST_SKIPPED = 10


def of_scan(report: ScanReport) -> Document:
    document = Document("regraft scan", _summary(report))
    rows: dict[str, dict[str, Row]] = {package: {} for package in report.releases}
    shown = report.findings + report.undecided * (report.strict or report.against)
    # The same drift in many places is told once.
    shown.sort(key=lambda finding: (finding.severity, finding.symbol, finding.message, finding.versions))
    for _, same in groupby(shown, lambda finding: (finding.message, finding.versions)):
        places = list(same)
        finding, state = places[0], _STATES[places[0].severity]
        releases = _releases(report, finding)
        text = "\n".join([finding.message, *(f"also at {other.where}" for other in places[1:])])
        document.items.append(Item(state, _joined(str(finding.where), releases), text, finding.kind))
        message = _joined(releases, finding.message)
        document.annotations += (Annotation(state, finding.kind, message, each.where) for each in places)
        if finding.package:
            name, listed = f"{finding.kind}: {finding.symbol}", report.versions(finding.package)
            row = rows[finding.package].setdefault(
                name, Row(name, finding.kind, dict.fromkeys(listed, Cell("ok")))
            )
            row.cells |= dict.fromkeys(finding.versions, Cell(state, f"{finding.where}: {finding.message}"))
    document.items += [Item("unknown", "not checked", fault) for fault in report.faults]
    document.annotations += [Annotation("unknown", "not checked", fault) for fault in report.faults]
    if report.skipped:
        more = len(report.skipped) - _MOST_SKIPPED
        lines = report.skipped[:_MOST_SKIPPED] + [f"and {more} more, which the JSON lists"] * (more > 0)
        document.items.append(Item("expected", "not checked", "\n".join(lines), "note"))
    document.grids = [
        Grid(name, report.versions(name), list(by_name.values())) for name, by_name in rows.items() if by_name
    ]
    return document


def _joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def _releases(report: ScanReport, finding: Finding) -> str:
    if not finding.package:
        return ""
    return f"{finding.package} {versions.describe(finding.versions, report.versions(finding.package))}"


def _summary(report: ScanReport) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    used = plural(len({each.claim.symbol for each in report.judged}), "upstream name")
    ranges = "; ".join(f"{name} {versions.span(report.versions(name))}" for name in report.releases)
    tally = f"{plural(counts['error'], 'error')}, {plural(counts['warning'], 'warning')}"
    if report.suppressed:
        tally += f", {len(report.suppressed):,} suppressed"
    read = f"{plural(report.files, 'file')} read, {used}{f' ({ranges})' if ranges else ''}"
    return f"{read}: {tally}. Not checked: {'; '.join(not_checked(report))}."


def not_checked(report: ScanReport) -> list[str]:
    listing = " (--strict lists them)" * (not (report.strict or report.against))
    counted = [
        (len(report.faults), "file or release", "files or releases", "that could not be read"),
        (len(report.skipped), "file or command", "files or commands", "skipped"),
        (len(report.undecided), "use", "uses", f"that source alone cannot decide{listing}"),
        (report.opaque, "line", "lines", "using what is built at run time"),
    ]
    parts = [f"{plural(count, one, several)} {rest}" for count, one, several, rest in counted if count]
    parts += [f"{name} {versions.span(newer)}, above the cap" for name, newer in report.newer.items()]
    parts += [f"uses of {', '.join(report.other_packages)}"] * bool(report.other_packages)
    return [*parts, "behaviour at run time"]
