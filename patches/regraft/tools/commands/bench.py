"""`regraft bench`: how much faster and lighter is training here, and is it the same run?"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from regraft.tools.bench import chart, tables
from regraft.tools.bench.budget import Budget
from regraft.tools.commands.options import format_option, require, set_option
from regraft.trainers import TRAINERS

_AGREE, _DIFFER, _UNKNOWN = 0, 1, 3  # exit statuses


@click.command("bench")
@click.argument("workloads", nargs=-1)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A config file of the `trl` command: measure that run.",
)
@click.option("--model", help="A model's name or folder, in place of the built-in workloads.")
@click.option("--data", help="For --model: a JSON, CSV or Parquet file, or a data set's name or folder.")
@click.option(
    "--trainer",
    type=click.Choice(list(TRAINERS)),
    help="For --config or --model. Default: by the config's keys and the data's columns.",
)
@set_option
@click.option(
    "--repeat", type=click.IntRange(min=1), default=1, help="Timed pairs of runs; the median counts."
)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    help="Leave out what does not fit in this time. Default: 8.5 on a GPU without WORKLOADS, else no limit.",
)
@click.option(
    "--peers/--no-peers",
    default=True,
    help="Time Unsloth, Liger and TRL's faster generation beside the workloads with a SIZE.",
)
@format_option
@click.option(
    "--output",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="A folder for bench.json and bench.svg.",
)
def command(
    workloads: tuple[str, ...],
    config: Path | None,
    model: str | None,
    data: str | None,
    trainer: str | None,
    settings: dict[str, Any],
    repeat: int,
    minutes: float | None,
    peers: bool,
    form: str,
    output: Path | None,
) -> None:
    """Train stock and patched in turn, and compare time, memory and what they learn.

    \b
    Your own run, for a few steps, with nothing saved or reported:
      regraft bench --config grpo.yaml
    Without WORKLOADS, on a GPU, in under ten minutes:
      parity, and grpo-SIZE dpo-SIZE kto-SIZE for the sizes 0.6b 1.7b 8b
    Without WORKLOADS, on a CPU (launches predicts an H100 from counts):
      parity launches, each TRAINER that --trainer takes, grpo-reasoning
      grpo-small-batches hybrid images dense wide-vocab long head
    On a GPU, by name:
      TRAINER-SIZE
    To try the GPU's workloads anywhere:
      TRAINER-tiny
    The memory of one layer on a row of 32,768 tokens:
      long-rows
    These download a model:
      smollm2-grpo smollm2-dpo

    Exits 1 if two runs differ. Exits 3 if one fails, a named one is left out,
    or a fast path that `parity` should have checked did not run.
    """
    if config and (workloads or model or data):
        raise click.UsageError(
            "--config names the model and the data: change them with --set, without WORKLOADS"
        )
    if model and workloads:
        raise click.UsageError("give either WORKLOADS or --model")
    if not (model or config) and (data or trainer):
        raise click.UsageError("--data and --trainer need --model; --trainer also goes with --config")
    require("torch", "transformers", "trl", "peft")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # a request in a timed step would be timed too
    # Seeing several GPUs, transformers would train with DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]

    def announce(name: str, so_far: dict[str, Any]) -> None:
        _save(so_far, output)  # an interrupted run keeps what it has measured
        click.echo(f"Running {name}", err=True)

    with contextlib.redirect_stdout(sys.stderr):
        from regraft.tools.bench import suite

        is_default = not (workloads or model or config)
        budget = Budget.of(minutes or (suite.default_minutes() if is_default else None))
        try:
            if config:
                jobs = suite.configured(config, trainer, settings)
            elif model:
                jobs = suite.own(model, data, trainer, settings)
            else:
                jobs = suite.built_in(workloads, settings)
        except ValueError as error:
            raise click.UsageError(str(error)) from error
        document = suite.run(jobs, repeat, announce, budget, peers)
    if form == "json":
        click.echo(_as_json(document))
    else:
        tables.show(document)
    _save(document, output)
    sys.exit(_status(document, is_default))


def _as_json(document: dict[str, Any]) -> str:
    without_nan = json.loads(json.dumps(document), parse_constant=lambda _: None)
    return json.dumps(without_nan, indent=2)


def _save(document: dict[str, Any], folder: Path | None) -> None:
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(document[part] for part in ("parity", "workloads", "heads", "long_rows", "launches")):
            (folder / "bench.json").write_text(_as_json(document) + "\n", "utf-8")
            (folder / "bench.svg").write_text(chart.svg(document), "utf-8")
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--output") from error


def _status(document: dict[str, Any], is_default: bool) -> int:
    checks = document["parity"] + [result for result in document["heads"] if result["head"] == "regraft"]
    checks += [result for result in document["long_rows"] if result["way"] == "tiled"]
    if any(result.get("agree") is False for result in checks + document["workloads"]):
        return _DIFFER
    runs = [result[side] for result in document["workloads"] for side in ("stock", "patched")]
    runs.append(document["launches"] or {})
    is_missing = any("error" in run for run in runs + checks) or (document["left_out"] and not is_default)
    is_unknown = any(result.get("agree") is None for result in document["parity"])
    return _UNKNOWN if is_missing or is_unknown else _AGREE
