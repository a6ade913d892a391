import gc
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import click

from regraft.trainers import TRAINERS
from regraft_compat.checks.check import check
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import Exit
from regraft_compat.project.config import for_checking
from regraft_compat.sources.catalog import Access, Catalog
from tools import ROOT

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")

from tools.mutation import training
from tools.mutation.mutants import Mutant, Mutator

_STATUS = {Exit.HOLDS: "green", Exit.BROKEN: "broken", Exit.UNDETERMINED: "unknown"}


def installed() -> Path:
    """The folder that holds TRL."""
    return Path(str(metadata.distribution("trl").locate_file("")))


def checker(root: Path) -> Callable[[], str]:
    """What `regraft check --against trl=ROOT` says, without a process for each answer."""
    config = for_checking(start=ROOT)
    evaluator = Evaluator(Catalog(config.packages, Access()))

    def status() -> str:
        report = check(config, evaluator, against=[("trl", str(root))])
        if faults := [result.message for result in report.results if result.fault]:
            raise click.ClickException(faults[0])  # or with no index, every mutant would count as caught
        return _STATUS[report.exit]

    return status


@contextmanager
def applied(mutant: Mutant, root: Path, original: Path) -> Iterator[None]:
    for path, text in mutant.texts.items():
        (root / path).write_bytes(text.encode())
    yield
    for path in mutant.texts:
        shutil.copy2(original / path, root / path)  # with its time, by which its bytecode is valid


def judge(mutant: Mutant, status: str, root: Path) -> tuple[str, str | None]:
    """What happened, and what is wrong with it."""
    if mutant.expected == "green":
        return status, None if status == "green" else "false alarm"
    if status != "green":
        return status, "not called broken" if mutant.expected == "broken" != status else None
    if mutant.expected != "green only if the run is the same":
        return status, "false green"
    outcome, why = training.outcome(root, mutant.trainers)
    if outcome == "differs":
        return status, f"false green: {why}"
    return "green, and " + ("the same run" if outcome == "same" else "stock fails too"), None


@click.command()
@click.option("--count", type=click.IntRange(1), default=200, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--only", multiple=True, type=int, help="Only the mutant of this number.")
@click.option(
    "--trainer", "trainers", multiple=True, type=click.Choice(list(TRAINERS)), default=list(TRAINERS)
)
def main(count: int, seed: int, only: tuple[int, ...], trainers: tuple[str, ...]) -> None:
    """Edit the installed TRL at random, and fail if `regraft check` misjudges an edit."""
    gc.set_threshold(200_000, 20, 100)  # as the commands do
    original = installed()
    training.preload()
    tally, wrong = Counter[str](), 0
    with tempfile.TemporaryDirectory(prefix="regraft-mutants-") as folder:
        root = Path(folder).resolve()
        shutil.copytree(original / "trl", root / "trl")
        (root / "VERSION").write_text(metadata.version("trl"))
        status = checker(root)
        if status() != "green":
            raise click.ClickException("the installed TRL is not green before any edit: run `nox -s compat`")
        mutator = Mutator(root, training.coverage(root, list(trainers)))
        for number in only or range(count):
            with applied(mutant := mutator.draw(seed, number), root, original):
                happened, fault = judge(mutant, status(), root)
            tally[f"{mutant.kind}: {happened}"] += 1
            wrong += fault is not None
            click.echo(
                f"{number} {f'WRONG, {fault}' if fault else happened}: {mutant.kind}: {mutant.what:.160}"
            )
    click.echo("\n".join(f"{found:4} {name}" for name, found in sorted(tally.items())))
    click.echo(f"seed {seed}: {wrong} of {tally.total()} misjudged")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(prog_name="nox -s mutants --")
