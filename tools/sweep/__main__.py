"""Run a sweep: torch is imported once, and each family or method gets a fork of that process."""

import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click
import datasets.fingerprint

from regraft.trainers import TRAINERS
from regraft.trials import gpu
from tools import results
from tools.sweep import outcomes
from tools.sweep.outcomes import Outcome

_TIME_LIMIT = 900  # seconds for one family or method; a deadlock must end
_CHOICES = [name for name, spec in TRAINERS.items() if not spec.classifies]


def read_log(log: Path) -> dict[tuple[str, str], Outcome]:
    found = results.logged_cases(log) if log.is_file() else []
    return {(outcome["name"], outcome["trainer"]): outcome for outcome in found}


def _append(log: Path, outcome: Outcome) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(f"\n{json.dumps(outcome)}")


def run_apart(suite: str, name: str, trainers: Sequence[str], seed: int, log: Path, verbose: bool) -> None:
    """In a fork, so that a fatal error or a hang costs one name, and nothing is left for the next."""

    def run() -> None:
        gc.disable()
        with nullcontext() if verbose else _quiet():
            for outcome in outcomes.of(suite, name, trainers, seed):
                _append(log, outcome)

    for trainer in trainers:  # these stand unless the fork lives to replace them
        _append(
            log, {"name": name, "trainer": trainer} | outcomes.failure("its process died, or did not end")
        )
    fork = multiprocessing.get_context("fork").Process(target=run)
    fork.start()
    fork.join(_TIME_LIMIT)
    fork.kill()
    fork.join()


def _warm_up(trainers: Sequence[str], seed: int) -> None:
    """Import, and read TRL's source, once. But a GPU's autograd threads would not survive a fork."""
    datasets.fingerprint.Hasher.hash = staticmethod(lambda _: uuid.uuid4().hex)  # slow, and nothing is cached
    if not gpu.is_present():
        with _quiet():
            list(outcomes.of("families", "llama", trainers, seed))
    gc.freeze()


@contextmanager
def _quiet() -> Iterator[None]:
    """At the level of the process, since loggers keep the stream that they were made with."""
    before = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for number in before:
            os.dup2(nowhere.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, saved in before.items():
            os.dup2(saved, number)
            os.close(saved)


def _word(outcome: Outcome) -> str:
    if not outcome["passed"]:
        return "FAILED"
    return str(outcome["tier"]) + (f" ({outcome['decoding']} decoding)" if "decoding" in outcome else "")


@click.command()
@click.argument("suite", type=click.Choice(list(outcomes.SUITES)))
@click.argument("names", nargs=-1)
@click.option("--trainer", "trainers", multiple=True, type=click.Choice(_CHOICES))
@click.option("--sample", type=click.IntRange(1), help="Draw so many of the names.")
@click.option("--seed", type=int, default=0, help="Of the data and of --sample.")
@click.option("--log", type=Path, help="Keep the outcomes in this file, and skip what has passed in it.")
@click.option("--verbose", is_flag=True, help="Show what the trainers print, and each traceback.")
def main(
    suite: str,
    names: Sequence[str],
    trainers: Sequence[str],
    sample: int | None,
    seed: int,
    log: Path | None,
    verbose: bool,
) -> None:
    """Train NAMES, or all, stock and patched. A crash, a silent difference or mostly slow tiers fail."""
    known, trainers = outcomes.SUITES[suite].names(), trainers or outcomes.TRAINERS
    if unknown := sorted(set(names) - set(known)):
        raise click.UsageError(f"the installed {suite} do not include {', '.join(unknown)}")
    names = names or known
    names = sorted(random.Random(seed).sample(names, min(sample or len(names), len(names))))
    _warm_up(trainers, seed)
    with tempfile.TemporaryDirectory() as scratch:
        log = log or Path(scratch, "log")
        passed = {key for key, outcome in read_log(log).items() if outcome["passed"]}
        for name in names:
            if left := [trainer for trainer in trainers if (name, trainer) not in passed]:
                run_apart(suite, name, left, seed, log, verbose)
                logged = read_log(log)
                _show(name, [logged[name, trainer] for trainer in trainers])
        logged = read_log(log)
    totals = Counter(_word(logged[name, trainer]) for name in names for trainer in trainers)
    click.echo(", ".join(f"{count} {word}" for word, count in totals.most_common()))
    if outcomes.are_mostly_slow([logged[name, trainer] for name in names for trainer in trainers]):
        raise click.ClickException("fewer than half of the cases were packed")
    sys.exit("FAILED" in totals or totals.keys() <= {outcomes.NOT_BUILT, outcomes.REFUSED})


def _show(name: str, found: list[Outcome]) -> None:
    click.echo(f"{name}: " + ", ".join(f"{each['trainer']} {_word(each)}" for each in found))
    said = [text for each in found for key in ("notes", "decoding_notes") for text in each.get(key, ())]
    said += [each.get("fault") for each in found]
    for text in dict.fromkeys(text for text in said if text not in (None, "tier: packed")):
        click.echo(f"    {text}")


if __name__ == "__main__":
    main(prog_name="nox -s sweep --")
