from dataclasses import replace
from pathlib import Path

import click
from packaging.version import InvalidVersion, Version

from regraft_compat.checks.history import HistoryReport, history
from regraft_compat.cli.shared import Invocation, harness_command
from regraft_compat.errors import BadUsage, Unavailable, nearest_hint
from regraft_compat.project.config import for_project
from regraft_compat.reports.contents import of_history


@harness_command("history", ("table", "json", "markdown", "html"), {"releases": []}, of_history)
@click.argument("symbol")
@click.option("--since", metavar="VERSION", help="Start at this release, not at the oldest tracked one.")
def command(run: Invocation, symbol: str, since: str | None) -> HistoryReport:
    """Show which releases have a name, how it changed and where it went.

    SYMBOL is a dotted name, such as trl.GRPOConfig.beta. The exit status is 1 if no release has it.
    """
    symbol = symbol.replace(":", ".")
    if not all(part.isidentifier() for part in symbol.split(".")):
        raise BadUsage(f"{symbol!r} is not a dotted name such as trl.GRPOConfig.beta")
    try:
        Version(since or "0")
    except InvalidVersion:
        raise BadUsage(f"--since takes a version, not {since!r}") from None
    config = for_project(Path.cwd(), run.config_file)
    module, dot, rest = symbol.partition(".")
    hint = nearest_hint(module, config.packages) if module not in config.packages else None
    module = config.packages[config.track(module)].module
    # A name's history is the same whichever project asks.
    config.packages = {name: replace(package, supported="") for name, package in config.packages.items()}
    try:
        return history(run.evaluator(config), module + dot + rest, since)
    except Unavailable as error:
        if hint is not None and str(error).endswith("HTTP 404"):
            raise BadUsage(f"the index has no package named {module}{hint}") from None
        raise
