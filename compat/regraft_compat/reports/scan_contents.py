"""The content of a scan's report."""

from regraft_compat import versions
from regraft_compat.checks.check import Result
from regraft_compat.checks.scan_report import ScanReport
from regraft_compat.errors import Exit
from regraft_compat.kinds import Kind
from regraft_compat.reports.causes import STATES, as_results, by_cause
from regraft_compat.reports.document import Cell, Document, Grid, Item, Row, State, plural


def of_scan(report: ScanReport) -> Document:
    def state(result: Result) -> State:
        return "unknown" if result.fault else STATES[result.kind.severity]

    listed = {name: report.versions(name) for name in report.releases}
    results = as_results(report.findings + report.undecided * (report.strict or report.against))
    rows: dict[str, dict[str, Row]] = {name: {} for name in listed}
    for result in (result for result in results if result.package):
        if (name := f"{result.kind}: {result.subject}") not in rows[result.package]:
            rows[result.package][name] = Row(
                name, result.kind, dict.fromkeys(listed[result.package], Cell("ok"))
            )
        rows[result.package][name].cells[result.version] = Cell(
            state(result), f"{result.places[0]}: {result.message}"
        )
    results += (
        Result("", "", "not checked", "unknown", fault, "not checked", kind=Kind.FAULT)
        for fault in report.faults
    )
    items = by_cause(results, listed, state)
    if skipped := report.skipped:
        title = f"{plural(len(skipped), 'file or command', 'files or commands')} skipped, such as"
        items.append(Item("expected", title, skipped[0], "note", detail="\n".join(skipped)))
    grids = [Grid(name, listed[name], [*by_name.values()]) for name, by_name in rows.items() if by_name]
    errors, warnings = (sum(item.state == wanted for item in items) for wanted in ("broken", "warning"))
    tally = f"{plural(errors, 'error')}, {plural(warnings, 'warning')}"
    tally += f", {len(report.suppressed):,} suppressed" * bool(report.suppressed)
    used = plural(len({each.claim.symbol for each in report.judged}), "upstream name")
    ranges = "; ".join(f"{name} {versions.span(each)}" for name, each in listed.items())
    verdict = (
        f"{report.exit.word}: {tally}. {plural(report.files, 'file')} read, {used}"
        + f" ({ranges})" * bool(ranges)
    )
    step = f"regraft scan {report.paths} --newer" * bool(report.newer and report.exit == Exit.HOLDS)
    if report.exit != Exit.HOLDS or (items and not step):
        step = f"regraft scan {report.paths} --verbose"
        step += ", or --write-baseline to accept these" * (report.exit == Exit.BROKEN and not report.against)
    return Document(
        "regraft scan", verdict, report.exit, grids, items, not_checked(report), step, is_strict=report.strict
    )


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
    return [*parts, *report.left_out, "behaviour at run time"]
