"""The user's own run: TRL's script makes the trainer from their config file, and it trains a few steps."""

import contextlib
import dataclasses
import importlib
import math
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import yaml
from accelerate.state import AcceleratorState

import regraft
from regraft import patching, trials
from regraft.controls import config, options
from regraft.features.repairs import sampling as sampling_repairs
from regraft.tools.bench import runs
from regraft.tools.bench.budget import UNLIMITED, Budget
from regraft.trainers import TRAINERS
from regraft.trials import Case, Run
from regraft.trials.meter import Completions, Meter
from regraft.upstream.trainers import Trainer

# Nothing is saved, sent, resumed or evaluated.
_UNSEEN = {"report_to": "none", "push_to_hub": False, "save_strategy": "no", "eval_strategy": "no"}
_UNSEEN |= {"load_best_model_at_end": False, "eval_on_start": False, "do_eval": False, "disable_tqdm": True}
_UNSEEN |= {"logging_strategy": "steps", "logging_steps": 1}
_DROPPED = ("resume_from_checkpoint", "logging_dir", "log_completions", "log_completions_hub_repo")
_SHARDING = ("fsdp", "fsdp_config", "deepspeed")
_SAMPLE = 4096  # numbers of each gradient; all of them would take as much memory as the model


@dataclass(frozen=True)
class Script:
    trainer: str
    settings: Mapping[str, Any]
    known: frozenset[str]  # the names that this release's script reads
    has_controls: bool
    notes: tuple[str, ...]

    def but(self, **settings: Any) -> "Script":
        read = {name: value for name, value in settings.items() if name in self.known}
        return dataclasses.replace(self, settings={**self.settings, **read})

    def made_exact(self) -> "Script":
        """As the promise of the same run asks. Adam would blow up the rounding in a gradient near zero."""
        loading = self.settings.get("model_init_kwargs")
        if isinstance(loading, dict):
            loading = {
                name: "float32" if name.endswith("dtype") else value for name, value in loading.items()
            }
        plain = self.but(bf16=False, fp16=False, tf32=None, grpo_fp16=False, model_init_kwargs=loading)
        plain = plain.but(dtype="float32", torch_dtype="float32", attn_implementation=None)
        return plain.but(lora_dropout=0.0, disable_dropout=True, optim="sgd", max_steps=2)


def prepare(trainer: str, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Script:
    """TRL's own parser reads the settings here first. Raises ValueError."""
    regraft.patch()
    try:
        return _prepared(trainer, stored, changes)
    except TypeError as error:  # a config checks its values without minding their types
        raise ValueError(f"a setting has a value of the wrong type: {error}") from error
    finally:
        regraft.unpatch()


def _prepared(trainer: str, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Script:
    try:
        parser = importlib.import_module(f"trl.scripts.{trainer}").make_parser()
    except ModuleNotFoundError as error:
        raise ValueError(f"this release has no `trl {trainer}` ({error}): upgrade TRL") from error
    known = frozenset(action.dest for action in parser._actions)
    if unknown := sorted(changes.keys() - known):
        raise ValueError(f"`trl {trainer}` has no setting {unknown[0]!r}; see `trl {trainer} --help`")
    settings = {name: value for name, value in {**stored, **changes}.items() if name not in _DROPPED}
    if not settings.get("model_name_or_path"):
        raise ValueError("the config names no model: add model_name_or_path")
    sharding = [name for name in _SHARDING if settings.pop(name, None)]
    script = Script(trainer, settings, known, False, ()).but(**_UNSEEN)
    with _as_file(script) as path:
        parsed = parser.parse_args_and_config(["--config", path], return_remaining_strings=True)
    args = next(part for part in parsed if isinstance(part, transformers.TrainingArguments))
    steps = changes.get("max_steps", _steps(args, TRAINERS[script.trainer].has_rewards))
    if type(steps) is not int or steps < 2:
        raise ValueError(f"max_steps must be a whole number of at least 2, not {steps!r}")
    unread = sorted(settings.keys() - known - {"env"})
    has_controls = isinstance(args, config.GRPOConfig) and bool(
        options.chosen(args).keys() - config.TRL_FIELDS
    )
    notes = [
        f"left out, as sharding or as keys that the script does not read: {', '.join(sharding + unread)}"
    ] * bool(sharding + unread)
    notes += ["stock has the config's controls too, and none of regraft's other patches"] * has_controls
    settings = {name: value for name, value in script.settings.items() if name not in unread}
    return Script(trainer, settings | {"max_steps": steps}, known, has_controls, tuple(notes))


def train(script: Script, patched: bool, budget: Budget = UNLIMITED) -> runs.Measured:
    """The run's `update` is a sample of each step's gradient: under a warm-up the weights hardly move."""
    with _as_file(script) as path:
        trainer = _trainer(script, patched, path)
        case = Case(script.trainer, accumulation=trainer.args.gradient_accumulation_steps)
        run, gradients = Run(case, trainer), _Gradients()
        meter, watcher = Meter(run.step_seconds, run.step_tokens), runs.Watcher(run, False, budget)
        for callback in (gradients, meter, watcher):
            trainer.add_callback(callback)
        completions = Completions(trainer)
        if case.spec.samples:
            trainer.add_callback(completions)
        with meter.watching(trainer.model):
            trainer.train()
    run.update = torch.cat([part.float().cpu() for part in gradients.parts] or [torch.zeros(1)])
    run.completions = completions.by_step()
    run.logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return runs.finished(run, watcher)


def weigh(script: Script, patched: bool) -> runs.Measured:
    """After a tiny run, so that code which is loaded on first use is not taken for training's memory."""
    trials.train(Case(script.trainer, lora=bool(script.settings.get("use_peft")), steps=1), patched=patched)
    return train(script.but(max_steps=2), patched)


def _steps(args: Any, has_rewards: bool) -> int:
    """One to warm up, then whole rounds of generation, so that each is paid for once."""
    micro_batches = args.steps_per_generation * args.num_iterations if has_rewards else 1
    cycle = micro_batches // math.gcd(micro_batches, args.gradient_accumulation_steps)
    return 1 + max(cycle, 2)


@contextlib.contextmanager
def _as_file(script: Script) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder:
        path = Path(folder, "run.yaml")
        path.write_text(yaml.safe_dump({**script.settings, "output_dir": folder}), "utf-8")
        yield str(path)


class _Made(BaseException):
    """Ends TRL's script where it would train, so that it neither saves nor uploads."""


def _trainer(script: Script, patched: bool, path: str) -> Any:
    regraft.unpatch()
    patching.apply(sampling_repairs.PATCHES)
    if patched:
        regraft.patch()
    elif script.has_controls:
        patching.apply(p for p in patching.PATCHES if p.name.startswith(("controls", "vllm-engine")))
    AcceleratorState._reset_state(reset_partial_state=False)  # both would keep an earlier precision
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    transformers.set_seed(0)  # TRL draws an adapter before it seeds

    def stop(trainer: Trainer, *_: object, **__: object) -> None:
        raise _Made(trainer)

    try:
        with (
            mock.patch.object(sys, "argv", ["trl", "--config", path]),
            mock.patch.object(transformers.Trainer, "train", stop),
        ):
            runpy.run_module(f"trl.scripts.{script.trainer}", run_name="__main__", alter_sys=True)
    except _Made as made:
        return made.args[0]
    raise RuntimeError(f"trl.scripts.{script.trainer} ended without training")


class _Gradients(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.parts: list[torch.Tensor] = []

    def on_pre_optimizer_step(self, *_: object, model: Any, **__: object) -> None:
        flat = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        # An odd stride does not stay in one column of a matrix.
        self.parts += [values[:: len(values) // _SAMPLE | 1].clone() for values in flat]
