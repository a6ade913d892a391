import click

from regraft_compat.checks.check import CheckReport, check
from regraft_compat.cli.shared import ALL_FORMATS, Invocation, against_option, harness_command, repeated
from regraft_compat.project.config import for_checking
from regraft_compat.reports.contents import of_check


@harness_command("check", ALL_FORMATS, {"results": []}, of_check)
@against_option
@repeated("--package", "packages", metavar="NAME", help="Only this package.")
@click.option("--strict", is_flag=True, help="A break above the cap is an error, not a warning.")
@click.option("--upcoming", is_flag=True, help="Also the upstream branches that the project lists.")
def command(
    run: Invocation, against: tuple[str, ...], packages: tuple[str, ...], strict: bool, upcoming: bool
) -> CheckReport:
    """Check every pin and rule on every tracked release.

    Exit status: 0 holds, 1 broken, 2 bad usage or configuration, 3 could not be determined.
    """
    config = for_checking(run.config_file)
    chosen = [config.tracked(name) for name in packages]
    return check(config, run.evaluator(config), chosen, config.read_against(against), strict, upcoming)
