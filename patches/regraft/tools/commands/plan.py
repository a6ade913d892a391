"""`regraft plan`: will this run fit in memory?"""

import contextlib
import json
import math
import sys
import warnings
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from regraft.tools import config_file
from regraft.tools.commands.options import format_option, require, set_option
from regraft.tools.plan import keys, text
from regraft.tools.plan import settings as known
from regraft.trainers import TRAINERS

# Roughly what each GPU offers to programs, in GiB.
_GPUS = {"t4": 14.5, "l4": 22, "a10g": 22, "rtx3090": 23.5, "rtx4090": 23.5, "rtx5090": 31}
_GPUS |= {"a100-40": 39, "l40s": 44, "a100": 79, "h100": 79, "h200": 139, "b200": 178}


def _gpu_bytes(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        size = float(_GPUS.get(text.lower()) or text.lower().removesuffix("gib"))
        if 0 < size < math.inf:
            return round(size * 2**30)
    raise click.BadParameter(f"{text!r} is neither a size in GiB nor one of {', '.join(_GPUS)}")


def _config(context: click.Context, _: click.Parameter, path: Path | None) -> dict[str, Any]:
    """The file's keys. It may also stand in for MODEL and --trainer."""
    if path is None:
        return {}
    require("torch", "transformers")
    try:
        stored = config_file.read(path)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error

    def trainer() -> str:
        require("trl")
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            fitting = config_file.trainers_for(stored, path)
        if len(fitting) != 1:
            raise click.UsageError(str(config_file.ask_for_trainer(fitting, path)))
        return fitting[0]

    context.default_map = {"trainer": trainer}
    if model := stored.get("model_name_or_path"):
        context.default_map["model"] = str(model)
    return stored


@click.command("plan")
@click.argument("model")
@click.option("--trainer", type=click.Choice(list(TRAINERS)), required=True)
@click.option(
    "--prompt-length",
    type=click.IntRange(min=1),
    default=known.USUAL_LENGTH,
    help="The longest, in tokens. Default: what the config's limits allow, or 512.",
)
@click.option("--completion-length", type=click.IntRange(min=1), help="Likewise.")
@click.option(
    "--card",
    "gpu_bytes",
    callback=_gpu_bytes,
    help=f"A size in GiB, or {', '.join(_GPUS)}. Default: this machine's GPU.",
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    callback=_config,
    help="TRL's settings, in YAML or JSON. They can stand in for MODEL and --trainer.",
)
@set_option
@format_option
def command(
    model: str,
    trainer: str,
    prompt_length: int,
    completion_length: int | None,
    gpu_bytes: int | None,
    config: dict[str, Any],
    settings: dict[str, Any],
    form: str,
) -> None:
    """Estimate the peak memory of training MODEL, a name or folder, from its config alone.

    Exits 1 if it is too big for the GPU.
    """
    require("torch", "transformers")
    is_given = click.get_current_context().get_parameter_source("prompt_length") != ParameterSource.DEFAULT
    used, ignored = keys.sort(config)
    if config.get("max_length", True) is None and not (is_given and completion_length):
        ignored["max_length"] = (
            "with no limit, give your longest row as --prompt-length and --completion-length"
        )
    try:
        chosen = known.read(trainer, used | settings)
        lengths = chosen.lengths(prompt_length if is_given else None, completion_length)
        require(*["peft"] * chosen.use_peft)
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            from regraft.tools.plan import advice

            document = advice.plan(model, trainer, chosen, lengths, gpu_bytes, ignored)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    for name, reason in ignored.items():
        click.echo(_printable(f"{name} is ignored: {reason}."), err=True)
    table = "\n".join(map(_printable, text.lines(document)))
    click.echo(json.dumps(document, indent=2) if form == "json" else table)
    sys.exit(1 if document["verdict"] == "too big" else 0)


def _printable(line: str) -> str:
    return "".join(filter(str.isprintable, line))
