import signal
from functools import partial
from pathlib import Path
from typing import Any

import click
from packaging.utils import canonicalize_name

from regraft_compat.checks.cap import CapReport, cap
from regraft_compat.checks.runs import Tests
from regraft_compat.cli.shared import Invocation, harness_command, repeated
from regraft_compat.errors import BadUsage
from regraft_compat.project.config import for_project
from regraft_compat.reports.cap import of_cap


@harness_command("cap", ("table", "json", "markdown", "html", "sarif", "github"), {}, of_cap)
@click.argument("package")
@click.option(
    "--to", metavar="VERSION", help="List all that breaks by this release. If any, the status is 1."
)
@click.option("--floor", is_flag=True, help="Also find the oldest release that the project works with.")
@click.option("--write", is_flag=True, help="Write the new bounds into the files that declare them.")
@click.option("--run", "command", metavar="COMMAND", help="Find the first release with which this fails.")
@repeated("--extra", "extras", metavar="NAME", help="For --run: install this extra, group or file.")
@repeated("--with", "requirements", metavar="REQUIREMENT", help="For --run: install this too.")
@click.option("--python", metavar="PYTHON", help="For --run: a version or a path, as uv takes it.")
@click.option("--dated", is_flag=True, help="For --run: install nothing newer than each release's own day.")
@click.option("--every", is_flag=True, help="For --run: try each release in turn, without bisecting.")
@click.option(
    "--run-timeout",
    "seconds",
    type=click.FloatRange(0, 7 * 86400, min_open=True),
    default=Tests.seconds,
    metavar="SECONDS",
    help="For --run: a command that takes longer has failed.",
)
def command(
    run: Invocation, package: str, to: str | None, floor: bool, write: bool, command: str | None, **how: Any
) -> CapReport:
    """Show how far this project's cap on a package can rise, and what blocks it."""
    if command is None and Tests("", **how) != Tests(""):
        raise BadUsage("--extra, --with, --python, --dated, --every and --run-timeout need --run")
    if command is not None and not command.strip():
        raise BadUsage('--run takes a command, as in --run "pytest tests"')
    tests = Tests(command, tell=partial(click.echo, err=True), **how) if command else None
    if tests:  # a cancelled job ends as after Ctrl-C, which stops the command and removes the environment
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        click.get_current_context().call_on_close(partial(signal.signal, signal.SIGTERM, usual))
    config = for_project(Path.cwd(), run.config_file)
    name = config.track(package) if canonicalize_name(package) in config.declared else config.tracked(package)
    return cap(config, run.evaluator(config), name, to, write, floor, tests)
