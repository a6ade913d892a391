"""A report as one HTML page that needs nothing else: a grid of pins by release, with filters."""

import html
from itertools import groupby
from pathlib import Path
from string import Template

from regraft_compat.reports.document import MARKS, Cell, Document, Grid, Row, printable


def render(document: Document) -> str:
    items = (
        f'<li class="{item.state}"><b>{item.label or item.state}</b> {_text(item.title)}'
        f"<pre>{_text(item.body(is_full=True))}</pre></li>"
        for item in document.items
    )
    return Template(Path(__file__).with_name("page.html").read_text("utf-8")).substitute(
        title=_text(document.title),
        summary=_text(document.summary),
        packages="".join(f"<option>{_text(grid.package)}</option>" for grid in document.grids),
        grids="\n".join(map(_table, document.grids)),
        items="\n".join([*items, *(f"<li><pre>{_text(diff)}</pre></li>" for diff in document.diffs)]),
    )


def _text(text: str) -> str:
    return html.escape(printable(text))


def _table(grid: Grid) -> str:
    header = "".join(f'<th scope="col"><span>{_text(version)}</span></th>' for version in grid.versions)
    rows = "\n".join(_row(row, grid.versions) for row in grid.rows)
    name = _text(grid.package)
    table = f"<table><thead><tr><th>{name}</th>{header}</tr></thead><tbody>\n{rows}</tbody></table>"
    return f'<section data-package="{name}">{table}</section>'


def _row(row: Row, listed: list[str]) -> str:
    cells = "".join(_cell(cell) * len(list(run)) for cell, run in groupby(map(row.cells.get, listed)))
    states = " ".join(sorted({cell.state for cell in row.cells.values()}))
    name = _text(row.name)
    return f'<tr data-states="{states}"><th scope="row" title="{name}">{name}</th>{cells}</tr>'


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    if cell.state == "ok":
        return '<td class="ok"></td>'
    return f'<td class="{cell.state}" tabindex="0" title="{_text(cell.message)}">{MARKS[cell.state]}</td>'
