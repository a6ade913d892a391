"""The back-test's results, as they are stored and as they are shown."""

import json
from collections import Counter
from typing import Any

from packaging.version import Version

from regraft.trainers import TRAINERS
from tools import ROOT

FILE = ROOT / "matrix" / "backtest.json"
SCHEMA = 1
_FIRST_MINOR = Version("1.1.0")  # the first release before which every trainer was patched

Rows = dict[str, dict[str, Any]]  # by release


def read() -> Rows:
    stored = json.loads(FILE.read_text("utf-8"))
    if stored["schema"] != SCHEMA:
        raise ValueError(f"{FILE} has schema {stored['schema']}, not {SCHEMA}")
    return stored["releases"]


def record(rows: Rows) -> None:
    """Beside those of the other releases. One release a line, so that a change reads well in a diff."""
    rows = (read() if FILE.is_file() else {}) | rows
    lines = ",\n".join(f'  "{release}": {json.dumps(rows[release])}' for release in sorted(rows, key=Version))
    FILE.write_text(f'{{"schema": {SCHEMA}, "releases": {{\n{lines}\n}}}}\n', "utf-8")


def losses(rows: Rows, recorded: Rows) -> list[str]:
    """The runs that differ from stock's, or that were recorded as packed and no longer are."""
    return [
        f"{trainer} on {release}"
        for release, row in rows.items()
        for trainer, outcome in row["trained"].items()
        for before in [recorded.get(release, {}).get("trained", {}).get(trainer, {})]
        if outcome["run"] == "differs" or before.get("tier") == "packed" != outcome["tier"]
    ]


def markdown(rows: Rows) -> str:
    tried = [name for name in TRAINERS if any(name in row["trainers"] for row in rows.values())]
    titles = [TRAINERS[name].title for name in tried]
    minors = [row for name, row in rows.items() if Version(name) >= _FIRST_MINOR and not Version(name).micro]
    totals = [Counter(mark for row in minors for mark in _marks(row, trainer)) for trainer in tried]
    questions = ("The rules fit", "The source was known", "Trained", "Stayed packed", "Gave another run")
    summary = [[question, *(str(total[question]) for total in totals)] for question in questions]
    releases = [
        [release, *(_cell(row, trainer) for trainer in tried), _other_patches(row)]
        for release, row in rows.items()
    ]
    turned_off = [
        [release, TRAINERS[trainer].title, reason]
        for release, row in rows.items()
        for trainer, outcome in row["trained"].items()
        for reason in filter(None, [*outcome["off"], outcome["why"]])
    ]
    tables = {
        f"The {len(minors)} minor releases since {_FIRST_MINOR}": [["", *titles], *summary],
        "Each release": [["TRL", *titles, "Other patches that were refused"], *releases],
        "What training found": [["TRL", "Trainer", "What was off or wrong"], *turned_off],
    }
    return "\n".join(f"## {title}\n\n{_table(lines)}" for title, lines in tables.items() if lines[1:])


def _marks(row: dict[str, Any], trainer: str) -> list[str]:
    standing, outcome = row["trainers"].get(trainer), row["trained"].get(trainer, {})
    marks = {
        "The rules fit": standing not in (None, "refused"),  # None before regraft has the trainer
        "The source was known": standing == "known source",
        "Trained": outcome.get("run") in ("same", "differs"),
        "Stayed packed": outcome.get("run") == "same" and outcome["tier"] == "packed",
        "Gave another run": outcome.get("run") == "differs",
    }
    return [mark for mark, holds in marks.items() if holds]


def _cell(row: dict[str, Any], trainer: str) -> str:
    standing = row["trainers"].get(trainer, "").removesuffix(" source")
    if (outcome := row["trained"].get(trainer)) is None:
        return standing
    result = {"same": outcome["tier"], "differs": "**another run**", "void": "stock fails"}[outcome["run"]]
    return f"{standing}: {result}"


def _other_patches(row: dict[str, Any]) -> str:
    return ", ".join(f"`{patch}`" for patch in row["refused"] if patch not in TRAINERS)


def _table(lines: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)
    return "".join([header, "|---" * len(lines[0]) + "|\n", *body])
