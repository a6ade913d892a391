"""A report for a terminal."""

import textwrap
from itertools import groupby

from click import style

from regraft_compat import versions
from regraft_compat.reports.document import MARKS, Document, Grid, State, printable

_COLORS = {
    "ok": "green",
    "expected": "bright_black",
    "unknown": "magenta",
    "warning": "yellow",
    "broken": "red",
}
_LEGEND = ". holds   - known break or outside its window   ! warning   X broken   ? unknown"


def render(document: Document) -> str:
    blocks = [diff_block(diff) for diff in document.diffs] + [_grid(grid) for grid in document.grids]
    if document.grids and document.title in ("regraft check", "regraft scan"):
        blocks.append(style(_LEGEND, dim=True))
    for item in document.items:
        heading = (
            f"{style(item.label or item.state, fg=_COLORS[item.state], bold=True)} {printable(item.title)}"
        )
        blocks.append(f"{heading}\n{textwrap.indent(printable(item.text), '    ')}".rstrip())
    return "\n\n".join([*blocks, style(printable(document.summary), bold=True)])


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
