"""The content of each command's report."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from regraft_compat import versions
from regraft_compat.checks.check import CheckReport, Result
from regraft_compat.checks.history import Era, HistoryReport
from regraft_compat.project.requirements import find_root
from regraft_compat.reports.cap import of_cap as of_cap
from regraft_compat.reports.document import Annotation, Cell, Document, Grid, Item, Row, State, plural
from regraft_compat.reports.scan_contents import of_scan as of_scan
from regraft_compat.scanning.values import Location


def of_check(report: CheckReport) -> Document:
    def state(result: Result) -> State:
        return "warning" if result.is_warning(report.strict) else result.status

    listed: dict[str, dict[str, None]] = defaultdict(dict)
    rows: dict[str, dict[str, Row]] = defaultdict(dict)
    problems: dict[tuple[str, str, State], list[Result]] = defaultdict(list)
    for result in report.results:
        if result.version:
            listed[result.package][result.version] = None
            row = rows[result.package].setdefault(result.pin, Row(result.pin, result.group))
            row.cells[result.version] = Cell(state(result), result.message)
        if result.status in ("broken", "unknown"):
            # One failed download leaves every pin open, and is told once.
            problems[result.package, result.message if result.fault else result.pin, state(result)].append(
                result
            )
    items, annotations = [], []
    for (package, _, outcome), results in problems.items():
        first, pins = results[0], {result.pin for result in results}
        where = versions.describe({result.version for result in results}, list(listed[package]))
        title = f"{first.pin if len(pins) == 1 else plural(len(pins), 'pin')}: {package} {where}".strip(": ")
        causes: dict[str, str] = {}
        for result in results:  # releases that break in the same way are told once
            causes.setdefault(
                result.message.replace(f"{package} {result.version}", "").partition("\n")[0], result.message
            )
        text = "\n".join(causes.values())
        why = f"\nneeded because: {first.why}" if first.why and not first.fault else ""
        items.append(Item(outcome, title + " (above the cap)" * (outcome == "warning"), text + why))
        place = None if first.fault else _place_of(first)
        annotations.append(Annotation(outcome, first.group, f"{items[-1].title}\n{items[-1].text}", place))
    counts = Counter(map(state, report.results))
    tally = ", ".join(
        f"{counts[s]:,} {s}" for s in ("ok", "expected", "warning", "unknown", "broken") if counts[s]
    )
    summary = (
        f"{plural(sum(map(len, listed.values())), 'release')} of {plural(len(rows), 'package')}: {tally}"
    )
    summary += f". Not checked: {'; '.join(report.unchecked)}" * bool(report.unchecked)
    grids = [Grid(package, list(listed[package]), list(by_pin.values())) for package, by_pin in rows.items()]
    return Document("regraft check", summary, grids, items, annotations=annotations)


def _place_of(result: Result) -> Location | None:
    """The line that a pin was made from, or else the file that configures the project."""
    root = find_root(Path.cwd()) or Path.cwd()
    used = re.fullmatch(r"used at (.+?):(?:cell (\d+):)?(\d+)", result.why)
    places = [(used[1], int(used[2] or 0), int(used[3]))] if used else []
    for file, cell, line in [*places, ("regraft.toml", 0, 1), ("pyproject.toml", 0, 1)]:
        if (root / file).is_file():
            return Location(os.path.relpath(root / file), cell, line)
    return None


def of_history(report: HistoryReport) -> Document:
    items = []
    before: dict[str, str] = {}
    row = Row(report.symbol, report.symbol)
    for era in report.eras:
        state: State = "unknown" if era.present is None else "broken"
        if era.present:
            state = "warning" if "deprecated" in era.details else "ok"
        label = {"ok": "present", "warning": "deprecated", "broken": "absent"}.get(state, state)
        text = _changes(era, before)
        items.append(Item(state, versions.span(era.versions), text, label))
        row.cells |= dict.fromkeys(era.versions, Cell(state, text))
        before = era.details
    listed = list(row.cells)
    present = versions.describe([v for era in report.eras if era.present for v in era.versions], listed)
    summary = f"{report.symbol} is in {report.package} {present}"
    absent, unknown = (
        versions.describe([v for era in report.eras if era.present is wanted for v in era.versions], listed)
        for wanted in (False, None)
    )
    if not present:
        summary = f"{report.symbol} was not found in {report.package} {absent}" if absent else ""
    if unknown:
        summary += "; " * bool(summary)
        summary += f"whether {report.symbol} is in {report.package} {unknown} could not be determined"
    return Document(f"regraft history {report.symbol}", summary, [Grid(report.package, listed, [row])], items)


def _changes(era: Era, before: dict[str, str]) -> str:
    lines = [
        f"{key.replace('_', ' ')}: {value}" for key, value in era.details.items() if before.get(key) != value
    ]
    lines += [f"no longer: {key}" for key in before if era.details and key not in era.details]
    if era.moved_to:
        lines.append(f"now at: {' or '.join(era.moved_to)}")
    return "\n".join(lines + [era.message] * (era.present is None))
