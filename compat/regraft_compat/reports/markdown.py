"""A report as Markdown, for a pull request or a job summary. All upstream text goes inside code."""

import re
from itertools import groupby

from regraft_compat import versions
from regraft_compat.reports.document import Document, Grid, printable


def render(document: Document) -> str:
    blocks = [f"# {_inline(document.title)}", _inline(document.summary)]
    blocks += [_table(grid) for grid in document.grids]
    for item in document.items:
        blocks.append(f"**{item.label or item.state}** {_inline(item.title)}")
        blocks += [_fenced(body, "text")] if (body := item.body(document.is_full)) else []
    return "\n\n".join(blocks + [_fenced(diff, "diff") for diff in document.diffs * document.is_full])


def _inline(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~#!$@]", r"\\\g<0>", " ".join(printable(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def _table(grid: Grid) -> str:
    """Consecutive releases with the same results share a row."""
    groups = grid.by_group()
    rows = [[grid.package, *groups], ["---"] * (len(groups) + 1)]
    for states, run in groupby(
        grid.versions, lambda version: [each.get(version, "") for each in groups.values()]
    ):
        rows.append([versions.span(list(run)), *states])
    return "\n".join("| " + " | ".join(map(_inline, row)) + " |" for row in rows)
