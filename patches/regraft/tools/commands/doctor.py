"""`regraft doctor`: will this environment work, and if not, what fixes it?"""

import platform
import shlex
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

import click

import regraft
from regraft.core import caps
from regraft.core.files import shipped_matrix
from regraft.tools import doctor
from regraft.trainers import TRAINERS
from regraft.upstream import releases

_WIDTH = 1 + max(map(len, TRAINERS))


@click.command("doctor")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A config file of the `trl` command, whose options the release trial takes.",
)
def command(config: Path | None) -> None:
    """Print the installed versions and each patch's state, and train each trainer for one step.

    On TRL source that no validated release has, run the release trial, so that training need not wait for it.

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
        trained = _train_each(config)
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


def _train_each(config: Path | None) -> bool:
    regraft.unpatch()
    try:
        patches = regraft.patch().values()
    except (ValueError, regraft.RegraftError) as error:
        raise click.UsageError(str(error)) from error
    on_trial = [name for name, spec in TRAINERS.items() if spec.unvalidated_optimizations()]
    works = _try_release(config) if on_trial else True
    click.secho("\nOne step on a tiny model", bold=True)
    for trainer, spec in TRAINERS.items():
        if trainer in on_trial:
            click.echo(f"  {trainer:<{_WIDTH}}is left to the release trial")
        elif not releases.has(spec.version_range):
            click.echo(f"  {trainer:<{_WIDTH}}is stock: regraft has it on trl{spec.version_range}")
        else:
            try:
                click.echo(f"  {trainer:<{_WIDTH}}trains: {doctor.try_training(trainer)}")
            except Exception as error:  # a broken combination of releases can raise anything
                works = False
                click.echo(f"  {trainer:<{_WIDTH}}fails: {_root_cause(error)}")
    click.secho("\nPatches", bold=True)
    for outcome in patches:
        click.echo(f"  {outcome.name}: {outcome.state}" + (f" ({outcome.reason})" if outcome.reason else ""))
    return works and all(outcome.state != "refused" for outcome in patches)


def _try_release(config: Path | None) -> bool:
    """Whether every trainer that is tried keeps packing."""
    click.secho("\nThe release trial, since no validated release has this TRL's source", bold=True)
    try:
        results = list(doctor.release_trials(config))
    except (ValueError, TypeError) as error:
        raise click.UsageError(str(error)) from error
    for settings, verdict in results:
        adapter = "with LoRA" if settings.adapter else "without an adapter"
        click.echo(f"  {settings.trainer:<{_WIDTH}}{adapter}, keeps: {', '.join(verdict.kept) or 'nothing'}")
        for name, reason in verdict.off.items():
            click.echo(f"{'':<{_WIDTH + 4}}{name} is off, because {reason}")
    return all(TRAINERS[settings.trainer].packing.name in verdict.kept for settings, verdict in results)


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
