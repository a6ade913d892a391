"""`regraft doctor`: will this environment work, and if not, what fixes it?"""

import platform
import shlex
import sys
import traceback
from collections.abc import Mapping

import click

import regraft
from regraft.core import caps
from regraft.core.files import shipped_matrix
from regraft.tools import doctor
from regraft.trainers import TRAINERS
from regraft.upstream import releases


@click.command("doctor")
def command() -> None:
    """Print the installed versions and each patch's state, and train each trainer for one step.

    Exits 1, with the constraints that fix it, if the environment cannot work.
    """
    installed = doctor.versions()
    click.secho("Versions", bold=True)
    click.echo(f"  {'python':<14}{platform.python_version()}")
    for package, version in installed.items():
        click.echo(f"  {package:<14}{version or 'not installed':<16}supported: {caps.supported()[package]}")

    problems = list(doctor.version_problems(installed))
    fixes = [problem.constraint for problem in problems if problem.fatal]
    works = not fixes
    if all(installed[package] for package in ("trl", "transformers", "torch")):
        trained = _train_each()
        works = works and trained
        if not trained and not fixes:
            fixes = _known_good(installed)

    if problems:
        click.secho("\nProblems", bold=True)
    for problem in problems:
        click.echo(f"  {'error' if problem.fatal else 'warning'}: {problem.text} ({problem.constraint})")
    if works:
        click.secho("\nThis environment works.", fg="green")
        return
    remedy = f"To fix it:\n  pip install {shlex.join(fixes)}" if fixes else "The versions are known to train."
    click.secho(f"\nThis environment does not work. {remedy}", fg="red")
    sys.exit(1)


def _train_each() -> bool:
    click.secho("\nOne step on a tiny model", bold=True)
    works = True
    for trainer, spec in TRAINERS.items():
        if not releases.has(spec.version_range):
            click.echo(f"  {trainer:<7}is stock: regraft has it on trl{spec.version_range}")
            continue
        try:
            click.echo(f"  {trainer:<7}trains: {doctor.try_training(trainer)}")
        except Exception as error:  # a broken combination of releases can raise anything
            works = False
            click.echo(f"  {trainer:<7}fails: {_root_cause(error)}")
    click.secho("\nPatches", bold=True)
    regraft.unpatch()  # forget the last trainer's counts
    try:
        regraft.patch()
    except (ValueError, regraft.RegraftError) as error:
        raise click.UsageError(str(error)) from error
    for outcome in regraft.report().values():
        click.echo(f"  {outcome.name}: {outcome.state}" + (f" ({outcome.reason})" if outcome.reason else ""))
        works = works and outcome.state != "refused"
    return works


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    place = traceback.extract_tb(error.__traceback__)[-1:]
    return f"{type(error).__name__}: {error}" + "".join(f" ({at.filename}:{at.lineno})" for at in place)


def _known_good(installed: Mapping[str, str | None]) -> list[str]:
    """What differs from the environment that this release of TRL was validated in."""
    lock = shipped_matrix() / "locks" / f"trl-{installed['trl']}.txt"
    if not lock.is_file():
        return [f"trl{caps.supported()['trl']}"]
    pins = dict(line.split("==") for line in lock.read_text("utf-8").split())
    dependencies = ("transformers", "peft", "accelerate", "datasets")
    return [f"{name}=={pins[name]}" for name in dependencies if doctor.installed(name) != pins[name]]
