from pathlib import Path

import click

from regraft_compat.checks.cap import CapReport, cap
from regraft_compat.cli.shared import Invocation, harness_command
from regraft_compat.project.config import for_project


@harness_command("cap", ("table", "json", "markdown"), {})
@click.argument("package")
@click.option(
    "--to", metavar="VERSION", help="Ask about this release. The exit status is 1 if it is not safe."
)
@click.option(
    "--write", is_flag=True, help="Raise the cap in pyproject.toml, as far as releases were also trained."
)
def command(run: Invocation, package: str, to: str | None, write: bool) -> CapReport:
    """Show how far this project's cap on a package can rise, and what blocks it."""
    config = for_project(Path.cwd(), run.config_file)
    name = config.track(package) if package in config.declared else config.tracked(package)
    return cap(config, run.evaluator(config), name, to, write)
