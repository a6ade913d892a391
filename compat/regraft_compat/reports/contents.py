"""The content of each command's report."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from regraft_compat import versions
from regraft_compat.checks.check import CheckReport, Result
from regraft_compat.checks.history import Era, HistoryReport
from regraft_compat.errors import Exit
from regraft_compat.project.requirements import find_root
from regraft_compat.reports.causes import by_cause
from regraft_compat.reports.document import Cell, Document, Grid, Item, Row, State, plural
from regraft_compat.scanning.values import Location


def of_check(report: CheckReport) -> Document:
    def state(result: Result) -> State:
        return "warning" if result.is_warning(report.strict) else result.status

    listed: dict[str, dict[str, None]] = defaultdict(dict)
    rows: dict[str, dict[str, Row]] = defaultdict(dict)
    for result in report.results:
        if result.version:
            listed[result.package][result.version] = None
            row = rows[result.package].setdefault(result.pin, Row(result.pin, result.group))
            row.cells[result.version] = Cell(state(result), result.message)
    root = find_root(Path.cwd()) or Path.cwd()
    failing = [_placed(result, root) for result in report.results if result.status in ("broken", "unknown")]
    ordered, items = {name: [*each] for name, each in listed.items()}, []
    for is_above in (False, True):
        chosen = [r for r in failing if is_above == (r.above_cap and state(r) == "warning")]
        items += by_cause(chosen, ordered, state, " (above the cap)" * is_above)
    counts = Counter(map(state, report.results))
    tally = ", ".join(
        f"{counts[s]:,} {s}" for s in ("ok", "expected", "warning", "unknown", "broken") if counts[s]
    )
    first = next(
        (result for result in failing if state(result) != "warning"), failing[0] if failing else None
    )
    verdict, step = report.exit.word, ""
    if first:
        release = f"{first.package} {first.version}".strip() or "the source"
        verdict += ", but with" if report.exit == Exit.HOLDS else ":"
        verdict += (
            f" {plural(len(items), 'problem')}, first in {release}" + ", above the cap" * first.above_cap
        )
        step = "regraft check" + f" --package {first.package}" * bool(first.package) + " --verbose"
    elif above := next((result.package for result in report.results if result.above_cap), None):
        step = f"regraft cap {above}"
    verdict += (
        f". {plural(sum(map(len, listed.values())), 'release')} of {plural(len(rows), 'package')}: {tally}"
    )
    grids = [Grid(package, ordered[package], list(by_pin.values())) for package, by_pin in rows.items()]
    files = (os.path.relpath(root / name) for name in ("regraft.toml", "pyproject.toml"))
    document = Document("regraft check", verdict, report.exit, grids, items, report.unchecked, step)
    home = next((Location(file, 0, 1) for file in files if os.path.isfile(file)), None)
    return replace(document, home=home, is_strict=report.strict)


def _placed(result: Result, root: Path) -> Result:
    """With paths from here, and for a pin that a scan wrote, the line that it was made from."""
    if result.fault or result.places:
        near = (replace(place, file=os.path.relpath(place.file)) for place in result.places)
        return replace(result, places=() if result.fault else tuple(near))
    if not (used := re.fullmatch(r"used at (.+?):(?:cell (\d+):)?(\d+)", result.why)):
        return result
    file = root / used[1]
    where = Location(os.path.relpath(file), int(used[2] or 0), int(used[3]))
    return replace(result, places=(where,)) if file.is_file() else result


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
    return Document(
        f"regraft history {report.symbol}",
        summary,
        report.exit,
        [Grid(report.package, listed, [row])],
        items,
        is_full=True,
    )


def _changes(era: Era, before: dict[str, str]) -> str:
    lines = [
        f"{key.replace('_', ' ')}: {value}" for key, value in era.details.items() if before.get(key) != value
    ]
    lines += [f"no longer: {key}" for key in before if era.details and key not in era.details]
    if era.moved_to:
        lines.append(f"now at: {' or '.join(era.moved_to)}")
    return "\n".join(lines + [era.message] * (era.present is None))
