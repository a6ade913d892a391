"""`regraft run`: run an unmodified script or command with TRL patched, in every process that it starts."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

import click

from regraft import importing

_STARTUP = str(Path(__file__).with_name("startup"))


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as with `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT, a Python file or any command. TRL is patched in each process that imports it.

    \b
    regraft run trl grpo --config grpo.yaml
    regraft run train.py --learning_rate 1e-6
    regraft run accelerate launch train.py
    regraft run torchrun --nproc-per-node 8 train.py
    """
    if not is_module and script.endswith((".yaml", ".yml")):
        problem = f"{script!r} is a config file. Give it to a trainer: regraft run trl TRAINER --config FILE"
        raise click.BadParameter(problem, param_hint="SCRIPT")
    if not is_module and not _is_present(script):
        script = shutil.which(script, path=sysconfig.get_path("scripts")) or script
    _reach_children()
    if is_module or (_is_present(script) and _is_python(Path(script))):
        _run_here(is_module, script, arguments)
    else:
        _hand_over(script, arguments)


def _is_present(script: str) -> bool:
    """A folder without a `__main__`, such as `trl` in TRL's own checkout, does not hide the command."""
    return any(Path(script).glob("__main__.py*")) if os.path.isdir(script) else os.path.exists(script)


def _is_python(path: Path) -> bool:
    if not path.is_file() or path.suffix in (".py", ".pyc", ".pyz", ".zip"):
        return True
    if path.suffix == ".sh":
        return False
    with path.open("rb") as file:
        start = file.read(512)
    return b"python" in start.partition(b"\n")[0] if start.startswith(b"#!") else b"\0" not in start


def _reach_children() -> None:
    paths = os.environ.get("PYTHONPATH", "")
    if _STARTUP not in paths.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, paths]))


def _run_here(is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    importing.patch_on_import()
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")  # Python's `__file__` is absolute
    except (EOFError, KeyboardInterrupt) as error:  # click would print "Aborted!" for both
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _hand_over(program: str, arguments: tuple[str, ...]) -> NoReturn:
    """The program takes this process's place, and so gets its signals and gives its exit status."""
    path = os.path.abspath(program) if _is_present(program) else shutil.which(program)
    if path is None:
        raise click.BadParameter(f"there is no file {program!r}, and no such command", param_hint="SCRIPT")
    try:
        if sys.platform == "win32":  # there exec returns to the shell at once
            sys.exit(subprocess.call([path, *arguments]))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        os.execv(path, [path, *arguments])
    except OSError as error:
        problem = (
            f"{program!r} cannot be started: {error.strerror}. A script must be executable, with a #! line "
            "and Unix line endings. Or name its shell: regraft run bash FILE"
        )
        raise click.BadParameter(problem, param_hint="SCRIPT") from error
