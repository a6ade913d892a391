"""Take a new release of TRL in: lock it, show what changed, train it, record it and raise the caps."""

import dataclasses
import subprocess
import sys

import click

from regraft.core import caps
from regraft_compat.checks.cap import cap
from regraft_compat.checks.check import check
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import BadUsage
from regraft_compat.kinds import Kind
from regraft_compat.project import bounds
from regraft_compat.project.config import for_checking, for_project
from regraft_compat.reports import contents, terminal
from regraft_compat.sources.catalog import Access, Catalog
from tools import ROOT, locks, results, smoke, tables
from tools.environments import Environment
from tools.uv import UvFailed

SUITES = ("release", "options", "random")


def show_changes(version: str, renames_checked: bool) -> None:
    """Stops unless all that stands in the way is that its code has not been validated."""
    config = for_checking(start=ROOT)
    try:
        report = check(config, Evaluator(Catalog(config.packages, Access())), against=[("trl", version)])
    except BadUsage as error:
        raise click.ClickException(str(error)) from error
    click.echo(terminal.render(dataclasses.replace(contents.of_check(report), is_full=True)))
    failing = [result for result in report.results if result.status in ("broken", "unknown")]
    obstacles = [r for r in failing if r.status == "broken" or r.fault or r.group != "savings"]
    # Training would not show a rename: regraft would go on reading a value that TRL no longer heeds.
    renames = [] if renames_checked else [r for r in failing if r.kind is Kind.RENAMED]
    if obstacles := obstacles + renames:
        # Again, since the diffs above can run to thousands of lines.
        lines = [f"  {r.pin}: {r.message.partition(chr(10))[0]}" for r in obstacles]
        if renames:
            lines.append("If those lines only look like renames, pass --renames-checked.")
        raise click.ClickException(
            "\n".join(["nothing was trained. Mend these, and run this again:", *lines])
        )
    if not failing:
        click.echo("All code that the optimizations rely on is that of a validated release.")


def try_release(version: str) -> None:
    """What users get on this release until its digests ship. It takes minutes, and the suites an hour."""
    environment = Environment(f"trl-{version}", locks.lock_file(version).read_text(), "smoke")
    try:
        environment.install()
    except UvFailed as error:
        raise click.ClickException(f"trl {version} could not be installed: {error}") from error
    with environment.shared_bytecode():
        if subprocess.call([environment.programs / "regraft", "doctor"], env=environment.variables):
            raise click.ClickException(f"trl {version} did not pass the release trial")


def demanded_suites(version: str) -> list[str]:
    """Those without which `cap` would not rise to the dependencies in the release's lock."""
    pinned = dict(line.split("==") for line in locks.lock_file(version).read_text().split())
    rising = (name for name in results.STACK if caps.above_cap(name, pinned[name]))
    return [suite for name in rising for suite in for_project(ROOT).suites.get(name, ())]


def raise_caps(version: str) -> bool:
    """To the release and to the rest of its lock, which it was trained with."""
    trained = results.read(results.RESULTS)[f"trl-{version}"]["versions"]
    wanted = [(name, "--to", trained[name]) for name in results.STACK if caps.above_cap(name, trained[name])]
    # Each in a process of its own, which reads the new digests and the caps so far.
    commands = ([sys.executable, "-m", "regraft_compat", "cap", *w, "--write"] for w in wanted)
    statuses = [subprocess.call(command, cwd=ROOT) for command in commands]
    return not any(statuses)


def raise_vllms_cap() -> None:
    """As far as its source passes the check. Training with it needs a GPU, so no result is asked for."""
    config = for_project(ROOT)
    evaluator = Evaluator(Catalog(config.packages, Access()))
    report = cap(config, evaluator, "vllm", None, write=False, floor=False, tests=None)
    if report.highest_safe and caps.above_cap("vllm", report.highest_safe) and not report.conflict:
        bounds.move(config, "vllm", report.current, report.highest_safe, None, click.echo)
        click.echo(f"vllm is now capped at {report.highest_safe}, by its source alone")
    if report.blocked_at or report.conflict:
        click.echo("A newer vllm does not pass the check. `regraft cap vllm` says why")


@click.command()
@click.argument("version")
@click.option("--cases", type=click.IntRange(1), default=smoke.CASES, help="How many random combinations.")
@click.option(
    "--suite",
    "suites",
    multiple=True,
    type=click.Choice(list(smoke.SUITES)),
    default=SUITES,
    help="Train these in place of the usual three. The release suite always runs.",
)
@click.option(
    "--renames-checked", is_flag=True, help="The lines that look like renames were read, and are none."
)
@click.pass_context
def main(
    context: click.Context, version: str, cases: int, suites: tuple[str, ...], renames_checked: bool
) -> None:
    """Lock, check and train VERSION of TRL. If the run is stock's, trust its code and raise the caps."""
    if version not in locks.locked_releases():
        context.invoke(locks.main, releases=(version,))
    suites = tuple(dict.fromkeys(("release", *suites, *demanded_suites(version))))
    show_changes(version, renames_checked)
    try_release(version)
    click.echo(f"Training trl {version}: {', '.join(suites)}")
    passed = smoke.run_release(version, smoke.Plan(suites, results.RESULTS, cases=cases))
    tables.update()
    if not passed:
        raise click.ClickException(
            f"trl {version} did not pass, so its code is not trusted and the cap stays"
        )
    are_raised = raise_caps(version)
    raise_vllms_cap()
    sys.exit(not are_raised)


if __name__ == "__main__":
    main(prog_name="nox -s release --")
