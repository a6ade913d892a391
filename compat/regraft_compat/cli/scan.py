import os
from pathlib import Path

import click

from regraft_compat.checks import pinfile
from regraft_compat.checks.scan import ScanReport, scan
from regraft_compat.cli.shared import ALL_FORMATS, Invocation, against_option, harness_command
from regraft_compat.project.config import for_project


@harness_command("scan", ALL_FORMATS, {"findings": []})
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@against_option
@click.option("--strict", is_flag=True, help="Deprecations, changed defaults and undecided names count too.")
@click.option("--write-pins", is_flag=True, help="Add what the code uses to the project's regraft.toml.")
def command(
    run: Invocation, paths: tuple[Path, ...], against: tuple[str, ...], strict: bool, write_pins: bool
) -> ScanReport:
    """Find what code uses from upstream, and which releases break it.

    PATHS are Python files, notebooks or folders. The releases are those that their project requires.
    """
    config = for_project(Path(os.path.commonpath([path.resolve() for path in paths])), run.config_file)
    report = scan(config, run.evaluator(config), paths, config.read_against(against), strict)
    if write_pins:
        file, count = pinfile.write_pins(config, report)
        click.echo(f"Added {count} pins to {file}", err=True)
    return report
