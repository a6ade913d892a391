"""`regraft run`: run an unmodified script with TRL patched."""

import os
import runpy
import sys

import click

from regraft import importing


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as with `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT as Python would, and patch TRL when the script imports it.

    \b
    regraft run train.py --learning_rate 1e-6
    torchrun --nproc-per-node 8 --no-python regraft run train.py
    accelerate launch --no_python regraft run train.py
    """
    if not is_module and not os.path.exists(script):
        raise click.BadParameter(f"there is no file {script!r}", param_hint="SCRIPT")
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
