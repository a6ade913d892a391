"""Take a new release of TRL in: lock it, show what changed, train it, record it and raise the cap."""

import subprocess
import sys

import click

from regraft.core import caps
from regraft_compat.checks.check import check
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import BadUsage
from regraft_compat.project.config import for_checking
from regraft_compat.reports import contents, terminal
from regraft_compat.sources.catalog import Access, Catalog
from tools import ROOT, locks, results, smoke, tables

SUITES = ("release", "options", "random")


def show_changes(version: str) -> None:
    """Stops unless all that stands in the way is that its code has not been trained."""
    config = for_checking(start=ROOT)
    try:
        report = check(config, Evaluator(Catalog(config.packages, Access())), against=[("trl", version)])
    except BadUsage as error:
        raise click.ClickException(str(error)) from error
    click.echo(terminal.render(contents.of_check(report)))
    failing = [result for result in report.results if result.status in ("broken", "unknown")]
    obstacles = [r.pin for r in failing if r.status == "broken" or r.fault or r.group != "savings"]
    if obstacles:
        raise click.ClickException(f"nothing was trained. Mend {', '.join(obstacles)}, and run this again")
    if not failing:
        click.echo("All code that the savings rely on is that of a trained release.")


@click.command()
@click.argument("version")
@click.option("--cases", type=click.IntRange(1), default=smoke.CASES, help="How many random combinations.")
@click.pass_context
def main(context: click.Context, version: str, cases: int) -> None:
    """Lock, check and train VERSION of TRL. If the run is stock's, trust its code and raise the cap to it."""
    if version not in locks.locked_releases():
        context.invoke(locks.main, releases=(version,))
    show_changes(version)
    click.echo(f"Training trl {version}: {', '.join(SUITES)}")
    passed = smoke.run_release(version, smoke.Plan(SUITES, results.RESULTS, cases=cases))
    tables.update()
    if not passed:
        raise click.ClickException(
            f"trl {version} did not pass, so its code is not trusted and the cap stays"
        )
    if caps.above_cap("trl", version):  # in a process that reads the new digests
        command = [sys.executable, "-m", "regraft_compat", "cap", "trl", "--to", version, "--write"]
        sys.exit(subprocess.call(command, cwd=ROOT))


if __name__ == "__main__":
    main(prog_name="nox -s release --")
