"""A report for a terminal."""

import textwrap
from collections import Counter
from itertools import groupby

from click import style

from regraft_compat import versions
from regraft_compat.reports.document import MARKS, Document, Grid, State, plural, printable

_COLORS = dict(zip(MARKS, ("bright_black", "green", "magenta", "yellow", "red"), strict=True))
_LEGEND = ". holds   - known break or outside its version range   ! warning   X broken   ? unknown"
_NOUNS = ("error", "warning", "note")
_MOST_LINES = 46  # of entries, so that a brief report fits a screen


def render(document: Document) -> str:
    is_full, blocks = document.is_full, [style(f"{printable(document.verdict)}.", bold=True)]
    if document.grids and (is_full or document.title != "regraft scan"):
        legend = [style(_LEGEND, dim=True)] * (document.title in ("regraft check", "regraft scan"))
        blocks += [*map(_grid, document.grids), *legend]
    lines: list[str] = []
    for place, item in enumerate(document.items):
        label = style(item.label or item.state, fg=_COLORS[item.state], bold=True)
        body = textwrap.indent(printable(item.body(is_full)), "    ")
        entry = [f"{label} {printable(item.title)}", *body.splitlines()]
        if not is_full and lines and len(lines) + len(entry) > _MOST_LINES:
            left = Counter(each.label.partition(" ")[0] or each.state for each in document.items[place:])
            counts = (plural(n, k) if k in _NOUNS else f"{n} {k}" for k, n in left.items())
            lines.append(f"Not shown: {', '.join(counts)}.")
            break
        lines += entry + [""] * is_full
    blocks += ["\n".join(lines).rstrip(), *map(diff_block, document.diffs * is_full)]
    ending = [f"Not checked: {'; '.join(document.unchecked)}."] * bool(document.unchecked)
    ending += [f"Next: {document.next_step}"] * bool(
        document.next_step and not (is_full and "--verbose" in document.next_step)
    )
    return "\n\n".join(filter(None, [*blocks, printable("\n".join(ending))]))


def diff_block(diff: str) -> str:
    colors = {"+": "green", "-": "red", "@": "cyan"}
    return "\n".join(style(line, fg=colors.get(line[:1])) for line in printable(diff).splitlines())


def _grid(grid: Grid) -> str:
    groups = grid.by_group()
    width = max(map(len, [grid.package, *groups])) + 4
    lines = [style(f"{grid.package} {versions.span(grid.versions)}", bold=True)]
    if len(grid.versions) > 1:
        lines.append(" " * width + style(_axis(grid.versions), dim=True))
    for name, states in groups.items():
        marks = (
            style(MARKS[states[v]], fg=_COLORS[states[v]]) if v in states else " " for v in grid.versions
        )
        lines.append(f"  {printable(name)}".ljust(width) + "".join(marks).rstrip())
        lines += [" " * width + style(line, dim=True) for line in _labels(grid.versions, states)]
    return "\n".join(lines)


def _labels(listed: list[str], states: dict[str, State]) -> list[str]:
    """The releases of each run that needs attention, under its first mark."""
    lines: list[str] = []
    for state, run in groupby(enumerate(listed), lambda each: states.get(each[1])):
        if state in ("broken", "warning", "unknown") and len(listed) > 1:
            columns, releases = zip(*run, strict=True)
            free = next((n for n, line in enumerate(lines) if len(line) < columns[0]), len(lines))
            lines += [""] * (free == len(lines))
            lines[free] = lines[free].ljust(columns[0]) + f"^ {versions.span(releases)}"
    return lines


def _axis(listed: list[str]) -> str:
    """Each label starts above its own release."""
    axis = ""
    for column, version in enumerate(listed):
        if column >= len(axis):
            axis += f"|{version} "
    return axis.rstrip()
