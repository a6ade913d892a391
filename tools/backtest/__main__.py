import gc
import os
from dataclasses import asdict
from importlib import metadata
from itertools import pairwise

import click

from regraft.core.caps import above_cap
from regraft.trainers import TRAINERS
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import Unavailable
from regraft_compat.project.config import for_checking
from regraft_compat.sources.catalog import Access, Catalog
from regraft_compat.sources.files import Release
from tools import ROOT, results
from tools.uv import UvFailed

os.environ["TRITON_INTERPRET"] = "1"  # for the head of TRL 1.15.0. Triton reads it as torch imports it

from tools.backtest import fitting, table, training


def _row(
    evaluator: Evaluator, release: Release, previous: str, trainers: tuple[str, ...], explain: bool
) -> dict[str, object]:
    fit = fitting.fit(evaluator, release, previous)
    for patch, why in fit.refused.items() if explain else ():
        click.echo(f"{patch} is refused on {release}, read as {previous}: {why}", err=True)
    chosen = [trainer for trainer in trainers if trainer in fit.trainers]
    outcomes = training.outcomes(release.version, previous, chosen) if chosen else {}
    row = {"previous": previous, "trainers": fit.trainers, "refused": list(fit.refused)}
    return row | {"trained": {trainer: asdict(outcome) for trainer, outcome in outcomes.items()}}


@click.command()
@click.argument("versions", nargs=-1)
@click.option(
    "--trainer",
    "trainers",
    multiple=True,
    type=click.Choice(list(TRAINERS)),
    default=list(TRAINERS),
    help="Train only this one.",
)
@click.option("--source-only", is_flag=True, help="Try the rules and the digests, and train nothing.")
@click.option("--explain", is_flag=True, help="Say why each patch was refused.")
@click.option("--record", is_flag=True, help="Store the rows, for `nox -s tables`.")
def main(
    versions: tuple[str, ...], trainers: tuple[str, ...], source_only: bool, explain: bool, record: bool
) -> None:
    """Try each of VERSIONS, or every release, with what regraft knows of the releases before it.

    Fails if a patched run is not stock's, or if one that was recorded as packed no longer is.
    """
    gc.set_threshold(200_000, 20, 100)  # as the commands do
    evaluator, rows = Evaluator(Catalog(for_checking(start=ROOT).packages, Access())), table.Rows()
    recorded = table.read()
    made_by = results.maker() | {package: metadata.version(package) for package in results.STACK[1:]}
    try:
        supported = [
            each for each in evaluator.catalog.from_floor("trl") if not above_cap("trl", each.version)
        ]
        pairs = {release.version: (release, previous.version) for previous, release in pairwise(supported)}
        if unknown := [version for version in versions if version not in pairs]:
            raise click.UsageError(f"trl {unknown[0]} is not a supported release with one before it")
        for version in versions or pairs:
            click.echo(f"trl {version}", err=True)
            rows[version] = _row(evaluator, *pairs[version], () if source_only else trainers, explain)
            if record:
                table.record({version: rows[version] | {"made_by": made_by}})
    except (Unavailable, UvFailed) as error:
        raise click.ClickException(str(error)) from error
    evaluator.fact_store.save()
    click.echo(table.markdown(rows))
    if lost := table.losses(rows, recorded):
        raise click.ClickException(f"another run than stock's, or no longer packed: {', '.join(lost)}")


if __name__ == "__main__":
    main(prog_name="nox -s backtest --")
