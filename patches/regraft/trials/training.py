"""Build a case's trainer, stock or patched, and record what training it does."""

import contextlib
import dataclasses
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState

import regraft
from regraft import patching
from regraft.features.repairs import sampling as sampling_repairs
from regraft.trainers import TRAINERS
from regraft.trials import gpu
from regraft.trials.case import Case
from regraft.trials.data import hash_reward, make_dataset, make_tokenizer
from regraft.trials.meter import Completions, Meter
from regraft.trials.models import load_model
from regraft.upstream.trainers import TrainerWithReference


@dataclass
class Run:
    case: Case
    trainer: TrainerWithReference
    update: torch.Tensor = field(default_factory=lambda: torch.empty(0))  # all trained weights, flat
    logs: list[dict[str, Any]] = field(default_factory=list)  # each step's, then the evaluation's
    completions: list[Any] = field(default_factory=list)  # as the first reward function saw them, or ids
    step_seconds: list[float] = field(default_factory=list)
    step_tokens: list[int] = field(default_factory=list)  # through the policy's layers, generation too
    report: patching.Report = field(default_factory=patching.Report)

    @property
    def tokens(self) -> int:
        return sum(self.step_tokens)


def train_both(case: Case) -> tuple[Run, Run]:
    return train(case, patched=False), train(case, patched=True)


def train(case: Case, *, patched: bool) -> Run:
    with tempfile.TemporaryDirectory(prefix="regraft-trial-") as folder:
        return measure(build(case, Path(folder), patched=patched))


def build(case: Case, output: Path, *, patched: bool) -> Run:
    """A run whose trainer has not trained yet. The process stays patched, or stock, until the next."""
    trainer_class, config_class = classes(case.trainer, patched=patched)
    AcceleratorState._reset_state(reset_partial_state=False)  # both would keep the last case's precision
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    completions: list[Any] = []
    fields = {known.name for known in dataclasses.fields(config_class)}
    options = {name: value for name, value in _options(case, output).items() if name in fields}
    config = config_class(**options | dict(case.options))
    arguments = _arguments(case, completions) | dict(case.arguments)
    transformers.set_seed(case.seed)
    # TRL loads a reference model itself, and it must get the kernels that the policy has.
    has_kernels = case.hub_kernels or "model" in case.arguments or "ref_model" in case.arguments
    with contextlib.nullcontext() if has_kernels else _without_hub_kernels():
        run = Run(case, trainer_class(args=config, **arguments), completions=completions)
    run.trainer.remove_callback(transformers.PrinterCallback)
    if run.trainer.accelerator.scaler is not None:  # loss scaling refuses float16 gradients
        for weight in run.trainer.model.parameters():
            if weight.requires_grad and weight.dtype == torch.float16:
                weight.data = weight.data.float()
    return run


def with_reward_model(case: Case, model: torch.nn.Module | None = None) -> Case:
    """Beside a function, through which the run records its completions."""
    return case.but(
        rewards=[hash_reward(case.reward_levels), model or load_model(Case("reward", seed=3))],
        arguments={"reward_processing_classes": [None, make_tokenizer(case.vocabulary)], **case.arguments},
    )


@contextlib.contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Not `mock.patch.dict`, which would also drop the variables that the trainer sets."""
    before, os.environ["USE_HUB_KERNELS"] = os.environ.get("USE_HUB_KERNELS"), "0"
    try:
        yield
    finally:
        del os.environ["USE_HUB_KERNELS"]
        if before is not None:
            os.environ["USE_HUB_KERNELS"] = before


def measure(run: Run, **train_arguments: Any) -> Run:
    """Train a built run, and fill in its figures."""
    trainer, meter = run.trainer, Meter(run.step_seconds, run.step_tokens)
    before = trained_weights(trainer.model)
    completions, spec = Completions(trainer), run.case.spec
    callbacks = [meter, completions] if spec.samples and not spec.has_rewards else [meter]
    for callback in callbacks:
        trainer.add_callback(callback)
    with meter.watching(trainer.model):
        trainer.train(**train_arguments)
    for callback in callbacks:
        trainer.remove_callback(callback)
    run.completions += completions.by_step()
    run.update = trained_weights(trainer.model) - before
    run.logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    if run.case.evaluate:
        run.logs.append(trainer.evaluate())
    run.report = regraft.report()
    return run


def classes(trainer: str, *, patched: bool) -> tuple[Any, Any]:
    """The trainer and its config, with a fresh report.

    Stock keeps the repairs: without them it may not run, or samples wrongly.
    """
    regraft.unpatch()
    patching.apply(sampling_repairs.PATCHES)
    package = regraft if patched else importlib.import_module("trl")
    spec = TRAINERS[trainer]
    return getattr(package, spec.trainer_class), getattr(package, spec.config_class)


def trained_weights(model: Any) -> torch.Tensor:
    return torch.cat(
        [_whole(weight).flatten().float() for weight in model.parameters() if weight.requires_grad]
    )


def _whole(weight: Any) -> torch.Tensor:
    if hasattr(weight, "ds_id"):
        with importlib.import_module("deepspeed").zero.GatheredParameters(weight):
            return weight.detach().to("cpu", copy=True)
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).detach().cpu()


def _options(case: Case, output: Path) -> dict[str, Any]:
    """Plain SGD without clipping, so that the update is the gradient. A release takes those it knows."""
    options = {
        "output_dir": str(output),
        "seed": case.seed,
        "max_steps": case.steps,
        "per_device_train_batch_size": case.batch,
        "per_device_eval_batch_size": case.batch,
        "gradient_accumulation_steps": case.accumulation,
        "num_generations": case.generations,
        "optim": "sgd",
        "learning_rate": 0.02,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "bf16": False,
        "use_cpu": not gpu.is_present(),
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if case.spec.samples:
        options["max_completion_length"] = case.completion[1]
    if case.spec.has_rewards:
        options["beta"] = 0.0
    return options


def _arguments(case: Case, completions: list[Any]) -> dict[str, Any]:
    given = case.arguments.get("model")
    model = load_model(case) if given is None or isinstance(given, str) else given
    arguments = {"model": model, "train_dataset": make_dataset(case)}
    if case.pretrained:
        arguments["processing_class"] = transformers.AutoTokenizer.from_pretrained(case.pretrained)
    else:
        arguments["processing_class"] = make_tokenizer(case.vocabulary)
    if case.evaluate:
        arguments["eval_dataset"] = make_dataset(case, held_out=True)
    if case.spec.has_teacher and "teacher_model" not in case.arguments:
        arguments["teacher_model"] = load_model(case.of_teacher())
    if case.spec.has_rewards:
        first, *others = case.rewards or [hash_reward(case.reward_levels)]
        arguments["reward_funcs"] = [_keeping_completions(first, completions), *others]
    elif case.spec.has_reference and not case.lora and "ref_model" not in case.arguments:
        arguments["ref_model"] = load_model(case.but(seed=case.seed + 1))  # or every log-ratio is zero
    if case.lora:
        from peft import LoraConfig

        task = "SEQ_2_SEQ_LM" if arguments["model"].config.is_encoder_decoder else "CAUSAL_LM"
        task = "SEQ_CLS" if case.spec.classifies else task
        # Both factors start random, so that both have a gradient and the policy is not the reference.
        lora = {"r": 4, "target_modules": "all-linear", "task_type": task, "init_lora_weights": False}
        arguments["peft_config"] = LoraConfig(**lora | dict(case.lora_options))
    return arguments


def _keeping_completions(reward: Callable[..., Any], seen: list[Any]) -> Callable[..., Any]:
    @functools.wraps(reward)
    def recorded(**columns: Any) -> Any:
        seen.extend(columns["completions"])
        return reward(**columns)

    return recorded
