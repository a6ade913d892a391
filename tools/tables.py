"""Write what follows from the recorded training results: the tables in docs/ and the package's digests."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from packaging.version import Version

from regraft.trainers import TRAINERS
from regraft.upstream.sources import validated
from regraft_compat.errors import Unavailable
from tools import ROOT, results
from tools.backtest import table as backtest_table
from tools.sources import validated_digests

Case = dict[str, Any]

_OUTCOMES = ("packed", "packed but for attention", "rows", "stock", "failed", "rejected", "absent")
_GENERATED = re.compile(r"(<!-- written by `nox -s tables` -->\n).*(<!-- end -->\n)", re.DOTALL)


def releases() -> str:
    locked, others = [], []
    for name, result in results.read(results.RESULTS).items():
        versions = [_release(result), *(result["versions"][package] for package in results.STACK[1:])]
        cells = [_release_cell(result, trainer) for trainer in TRAINERS]
        error = max((case.get("error", 0) for case in result["cases"]), default=0)
        row = [*versions, *cells, f"{error:.0e}" if result["passed"] else "**failed**", _commit(result)]
        (others if "+" in name else locked).append(row)
    titles = (spec.title for spec in TRAINERS.values())
    header = ["TRL", *results.STACK[1:], *titles, "Update error", "Commit"]
    tables = _sections(
        {"With the dependencies of its day": locked, "With other dependencies": others}, header
    )
    return "\n".join([tables, *_random_combinations()])


def _random_combinations() -> list[str]:
    rows = []
    for result in results.read(results.RESULTS / "random").values():
        cases = result["cases"]
        packed = sum(case.get("tier") == "packed" for case in cases)
        failed, error = (
            sum(not case["passed"] for case in cases),
            max(c.get("error", 0) for c in [*cases, {}]),
        )
        rows.append(
            [_release(result), str(len(cases)), str(packed), str(failed), f"{error:.0e}", _commit(result)]
        )
    header = ["TRL", "Combinations", "Packed throughout", "Failed", "Update error", "Commit"]
    return [_sections({"Random combinations": rows}, header)] if rows else []


def _release(result: results.Result) -> str:
    return str(result["versions"]["trl"])


def _commit(result: results.Result) -> str:
    return str(result.get("commit", "not recorded"))


def _release_cell(result: results.Result, trainer: str) -> str:
    cases = [case for case in result["cases"] if case["trainer"] == trainer]
    ratios = [f", {case['tokens'][0] / case['tokens'][1]:.1f}x" for case in cases if "tokens" in case]
    return _cell(cases) + "".join(ratios)


def families() -> str:
    """Each sweep's totals, and then the names in the one with the newest releases."""
    totals, details = [], []
    for suite, title, package in (
        ("families", "Families", "transformers"),
        ("adapters", "PEFT methods", "peft"),
    ):
        recorded = results.read(results.RESULTS / suite).values()
        recorded = sorted(recorded, key=lambda result: Version(result["versions"][package]))
        for result in recorded:
            for trainer in dict.fromkeys(case["trainer"] for case in result["cases"]):
                counts = Counter(_outcome(case) for case in result["cases"] if case["trainer"] == trainer)
                versions = f"TRL {_release(result)}, {package} {result['versions'][package]}"
                totals.append([title, versions, trainer.upper(), *(str(counts[each]) for each in _OUTCOMES)])
        details += [_by_outcome(title, result["cases"]) for result in recorded[-1:]]
    return "\n".join([_sections({"Totals": totals}, ["Sweep", "Releases", "Trainer", *_OUTCOMES]), *details])


def _outcome(case: Case) -> str:
    """Of several tiers, the slowest counts."""
    if not case["passed"]:
        return "failed"
    if case["tier"] == "packed" and any(note.startswith("attention runs on") for note in case["notes"]):
        return "packed but for attention"
    return str(case["tier"]).rpartition("+")[2].replace("refused", "rejected")


def _by_outcome(title: str, cases: list[Case]) -> str:
    """A row for each outcome and reason. A name is followed by its trainers, unless it has them all."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        said = (
            [note for note in case.get("notes", ()) if note != "tier: packed"]
            if case["passed"]
            else [case["fault"]]
        )
        reason = "; ".join(dict.fromkeys(note.partition(", because ")[2] or note for note in said))
        groups[_outcome(case), _escaped(reason)][case["name"]].append(case["trainer"].upper())
    everyone, rows = len({case["trainer"] for case in cases}), []
    for (outcome, reason), names in sorted(groups.items(), key=lambda item: _OUTCOMES.index(item[0][0])):
        listed = (f"`{name}`" + f" ({', '.join(its)})" * (len(its) < everyone) for name, its in names.items())
        rows.append([outcome, ", ".join(listed), reason])
    return _sections({title: rows}, ["Outcome", title, "Why"])


def options() -> str:
    recorded = results.read(results.RESULTS / "options").values()
    cases = _by_row(recorded, lambda case: (case["trainer"], case["name"]) if "name" in case else None)
    tiers: dict[str, list[list[str]]] = {trainer.upper(): [] for trainer in TRAINERS}
    reasons = []
    for (trainer, name), columns in sorted(cases.items()):
        values = dict.fromkeys(f"`{case['value']}`" for column in columns for case in column)
        cells = [_cell(column, label="value") for column in columns]
        tiers[trainer.upper()].append([f"`{name}`", ", ".join(values), *cells])
        reasons += [[f"{trainer.upper()} `{name}`", reason] for reason in _reasons(columns)]
    left: dict[str, set[str]] = defaultdict(set)
    for case in (case for result in recorded for case in result["cases"]):
        for name, reason in case.get("not_tried", {}).items():
            left[reason or "**overlooked**"].add(f"`{name}`")
    untried = [[", ".join(sorted(names)), reason] for reason, names in sorted(left.items())]
    return "\n".join(
        [
            _sections(
                {title: rows for title, rows in tiers.items() if rows},
                ["Option", "Values tried", *(f"TRL {_release(r)}" for r in recorded)],
            ),
            _sections({"Why not packed": reasons}, ["Option", "What was said"]),
            _sections({"Not in this table": untried}, ["Options", "Why"]),
        ]
    )


def backtest() -> str:
    return backtest_table.markdown(backtest_table.read())


def _by_row(recorded: Iterable[results.Result], key: Callable[[Case], Any]) -> dict[Any, list[list[Case]]]:
    """For each row of a table, the cases of each result."""
    columns = [result["cases"] for result in recorded]
    keys = dict.fromkeys(filter(None, (key(case) for column in columns for case in column)))
    return {row: [[case for case in column if key(case) == row] for column in columns] for row in keys}


def _cell(cases: list[Case], label: str = "trainer") -> str:
    """The commonest outcome, then the exceptions by name."""
    by_outcome = defaultdict(list)
    for case in cases:
        outcome = case.get("tier", "unknown") if case["passed"] else "**failed**"
        outcome = outcome.replace("refused", "rejected")  # in the docs, only a patch is refused
        by_outcome[outcome].append(case[label].upper() if label == "trainer" else f"`{case[label]}`")
    usual, *rare = sorted(by_outcome, key=lambda outcome: -len(by_outcome[outcome])) or ["absent"]
    return "; ".join([usual, *(f"{', '.join(by_outcome[outcome])}: {outcome}" for outcome in rare)])


def _reasons(columns: list[list[Case]]) -> list[str]:
    cases = [case for column in columns for case in column if case.get("tier") != "packed"]
    said = (
        f"rejected by stock TRL: {note}" if case["tier"] == "refused" else note.removeprefix("tier: ")
        for case in cases
        for note in case.get("notes", ())
        if note != "tier: packed"
    )
    return list(map(_escaped, dict.fromkeys(said)))


def _escaped(text: str) -> str:
    return re.sub(r"([\\*_<\[`])", r"\\\1", text)


def _sections(tables: dict[str, list[list[str]]], header: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"

    top = line(header) + "|---" * len(header) + "|\n"
    return "\n".join(f"## {title}\n\n{top}{''.join(map(line, rows))}" for title, rows in tables.items())


def _page(table: Callable[[], str]) -> tuple[Path, str]:
    page = ROOT / "docs" / "results" / f"{table.__name__}.md"
    before = page.read_text("utf-8")
    if not (marks := _GENERATED.search(before)):
        raise click.ClickException(f"{page} has lost the two comments that enclose its table")
    return page, f"{before[: marks.end(1)]}\n{table()}\n{before[marks.start(2) :]}"


def update(check: bool = False) -> bool:
    """Whether anything was out of date."""
    try:
        texts = dict(map(_page, (releases, families, options, backtest))) | {
            validated.FILE: validated_digests()
        }
    except Unavailable as error:
        raise click.ClickException(str(error)) from error
    outdated = [path for path, text in texts.items() if path.read_text("utf-8") != text]
    for path in outdated:
        if not check:
            path.write_text(texts[path], "utf-8")
        click.echo(f"{path.name} " + ("is out of date: run `nox -s tables`" if check else "written"))
    return bool(outdated)


@click.command()
@click.option("--check", is_flag=True, help="Write nothing; fail if a file is out of date.")
def main(check: bool) -> None:
    """Write the tables of releases, families and options, and the digests of the validated releases."""
    sys.exit(update(check) and check)


if __name__ == "__main__":
    main()
