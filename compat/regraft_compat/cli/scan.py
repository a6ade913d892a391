import os
from pathlib import Path

import click

from regraft_compat.checks import pinfile
from regraft_compat.checks.scan import ScanReport, scan
from regraft_compat.checks.suppressions.baseline import BASELINE_FILE, Baseline, read_baseline, write_baseline
from regraft_compat.cli.shared import ALL_FORMATS, FILE, Invocation, against_option, harness_command
from regraft_compat.errors import BadUsage, Unavailable
from regraft_compat.project.config import for_project
from regraft_compat.reports.document import plural, printable
from regraft_compat.reports.scan_contents import of_scan


@harness_command("scan", ALL_FORMATS, {"findings": []}, of_scan)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@against_option
@click.option("--newer", is_flag=True, help="Also check the releases above the project's caps.")
@click.option("--strict", is_flag=True, help="Warnings and undecided names count too.")
@click.option("--write-pins", is_flag=True, help="Add what the code uses to the project's regraft.toml.")
@click.option("--baseline", "baseline_file", type=FILE, help=f"Accepted findings, if not in {BASELINE_FILE}.")
@click.option("--write-baseline", "accept", is_flag=True, help="Accept today's findings in the baseline.")
def command(
    run: Invocation,
    paths: tuple[Path, ...],
    against: tuple[str, ...],
    newer: bool,
    strict: bool,
    write_pins: bool,
    baseline_file: Path | None,
    accept: bool,
) -> ScanReport:
    """Find what code uses from upstream, and which releases break it.

    PATHS are folders, Python files, notebooks, YAML recipes, shell scripts or Makefiles. The releases are
    those that their project requires.
    """
    if against and (newer or accept):
        raise BadUsage(
            "--newer and --write-baseline are about the project's ranges, which --against replaces"
        )
    config = for_project(Path(os.path.commonpath([path.resolve() for path in paths])), run.config_file)
    file = baseline_file or config.root / BASELINE_FILE
    baseline = read_baseline(file) if file.exists() or (baseline_file and not accept) else Baseline(file)
    evaluator, releases = run.evaluator(config), config.read_against(against)
    report = scan(config, evaluator, paths, releases, strict, newer, baseline)
    if accept:
        if report.faults:
            raise Unavailable(f"the baseline is not written, because {report.faults[0]}")
        write_baseline(file, report.baseline)
        accepted = plural(sum(entry.count for entry in report.baseline), "finding")
        click.echo(printable(f"Accepted {accepted} in {file}"), err=True)
        report = scan(config, evaluator, paths, releases, strict, newer, read_baseline(file))
    if write_pins:
        file, count = pinfile.write_pins(config, report)
        click.echo(printable(f"Added {count} pins to {file}"), err=True)
    return report
