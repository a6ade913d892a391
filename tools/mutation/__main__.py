import gc
import itertools
import multiprocessing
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
from tools import ROOT, forks
from tools.mutation import training
from tools.mutation.mutants import Mutant, Mutator

_STATUS = {Exit.HOLDS: "green", Exit.BROKEN: "broken", Exit.UNDETERMINED: "unknown"}
_ENOUGH = 30  # harmless mutants, for their share to mean something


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


def trained(mutant: Mutant, root: Path, number: int) -> forks.Outcome:
    try:
        return forks.forked(root, forks.compare, forks.users_case(mutant.trainer, number))
    except multiprocessing.TimeoutError:
        return forks.Outcome("differs", f"no end after {forks.TIME_LIMIT} s, so nothing is known")


def fault(mutant: Mutant, status: str, outcome: forks.Outcome) -> str | None:
    """What `check` or the patched run got wrong. No warning excuses another run."""
    if outcome.run == "differs":
        return f"another run: {outcome.why}"
    if mutant.expected == "green" != status:
        return "false alarm"
    if mutant.expected in ("not green", "broken") and status == "green":
        return "false green"
    return "not called broken" if mutant.expected == "broken" != status else None


def _described(outcome: forks.Outcome) -> str:
    if outcome.run == "void":
        return "stock fails too"
    return f"{outcome.tier or 'an error'}{' after a trial' * outcome.had_trial}"


@click.command()
@click.option(
    "--count", type=click.IntRange(1), default=200, show_default=True, help="Of those that stock can train."
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--only", multiple=True, type=int, help="Only the mutant of this number.")
@click.option(
    "--trainer", "trainers", multiple=True, type=click.Choice(list(TRAINERS)), default=list(TRAINERS)
)
def main(count: int, seed: int, only: tuple[int, ...], trainers: tuple[str, ...]) -> None:
    """Edit the installed TRL at random, ask `regraft check`, and train stock against patched.

    Fails if an edit is misjudged, or if under nine in ten of the harmless ones stay packed.
    """
    gc.set_threshold(200_000, 20, 100)  # as the commands do
    original = installed()
    tally, wrong, trainable, packed = Counter[str](), 0, 0, list[bool]()
    with tempfile.TemporaryDirectory(prefix="regraft-mutants-") as folder:
        root = Path(folder).resolve()
        shutil.copytree(original / "trl", root / "trl")
        (root / "VERSION").write_text(metadata.version("trl"))
        check_says = checker(root)
        if check_says() != "green":
            raise click.ClickException("the installed TRL is not green before any edit: run `nox -s compat`")
        mutator = Mutator(root, training.coverage(root, list(trainers)))
        for number in only or itertools.count():
            with applied(mutant := mutator.draw(seed, number), root, original):
                status, outcome = check_says(), trained(mutant, root, number)
            happened, problem = f"{status}, {_described(outcome)}", fault(mutant, status, outcome)
            tally[f"{mutant.kind}: {happened}"] += 1
            wrong += problem is not None
            trainable += outcome.run != "void"
            packed += [outcome.tier == "packed"] * mutant.is_harmless
            click.echo(f"{number} {mutant.trainer}, {happened}: {mutant.kind}: {mutant.what:.240}")
            for remark in [f"off: {each}" for each in outcome.off] + [f"WRONG: {problem}"] * bool(problem):
                click.echo(f"    {remark}")
            if trainable == count:
                break
    click.echo("\n".join(f"{found:4} {name}" for name, found in sorted(tally.items())))
    click.echo(f"stock trained {trainable}; {sum(packed)} of {len(packed)} harmless ones stayed packed")
    click.echo(f"seed {seed}: {wrong} of {tally.total()} misjudged")
    sys.exit(bool(wrong) or (len(packed) >= _ENOUGH and sum(packed) < 0.9 * len(packed)))


if __name__ == "__main__":
    main(prog_name="nox -s mutants --")
