"""One training run, stock or patched, with what was measured in it."""

import dataclasses
import itertools
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from regraft import trials
from regraft.core import authors, notices
from regraft.engine.model import info
from regraft.tools.bench import agents, images
from regraft.tools.bench.budget import SPENT, UNLIMITED, Budget
from regraft.tools.bench.isolation import Scale
from regraft.tools.bench.matmuls import MatmulClock
from regraft.trials import Case, Run, gpu
from regraft.trials.models import model_folder
from regraft.upstream.trainers import GRPOTrainer, TrainerWithReference


@dataclass
class Measured:
    run: Run  # without its trainer
    data_tokens: list[int]  # of each step's rows, without padding: the same work for both sides
    weight_bytes: int
    added_bytes: int | None
    matmul_seconds: float  # of the last step, if they were timed
    exact: bool  # float32 and no dropout, so that two runs can be compared
    notes: list[str]


def train(case: Case, patched: bool, time_matmuls: bool = False, budget: Budget = UNLIMITED) -> Measured:
    if case.model_type == images.MODEL_TYPE:
        case = images.with_images(case)
    if case.pretrained:
        tokenizer = transformers.AutoTokenizer.from_pretrained(case.pretrained)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "left" if case.spec.samples else tokenizer.padding_side
        case = case.but(arguments={"processing_class": tokenizer})
    elif gpu.is_present() and not case.on_device:
        with gpu.device():  # random weights of this size take a CPU half a minute
            model_folder(case)
    with tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder:
        run = trials.build(agents.with_tool(case), Path(folder), patched=patched)
        trainer, watcher = run.trainer, Watcher(run, time_matmuls, budget)
        trainer.add_callback(watcher)
        with watcher.timing:
            trials.measure(run)
    return finished(run, watcher)


def finished(run: Run, watcher: "Watcher") -> Measured:
    case, trainer = run.case, run.trainer
    trainer.accelerator.free_memory()
    only_settings: Any = SimpleNamespace(args=SimpleNamespace(gradient_accumulation_steps=case.accumulation))
    return Measured(
        dataclasses.replace(run, trainer=only_settings, case=case.but(arguments={})),
        watcher.data_tokens,
        watcher.weight_bytes,
        watcher.added_bytes,
        watcher.clock.seconds(),
        _is_exact(trainer),
        [f"{topic}: {text}" for topic, texts in notices.notes.items() for text in texts],
    )


def weigh(case: Case, patched: bool) -> Measured:
    """After a tiny run, so that code which is loaded on first use is not taken for training's memory."""
    precision = {"bf16": case.options.get("bf16", False)}
    trials.train(
        Case(case.trainer, lora=case.lora, dtype=case.dtype, steps=1, options=precision), patched=patched
    )
    return train(case, patched)


def _is_exact(trainer: TrainerWithReference) -> bool:
    weights = (weight for weight in trainer.model.parameters() if weight.is_floating_point())
    halves = trainer.args.bf16 or trainer.args.fp16 or trainer.args.tf32
    halves = halves or any(weight.dtype != torch.float32 for weight in weights)
    return not (halves or any(map(info.drops_out, trainer.model.modules())))


class Watcher(transformers.TrainerCallback):
    def __init__(self, run: Run, time_matmuls: bool, budget: Budget) -> None:
        case, trainer = run.case, run.trainer
        self.data_tokens: list[int] = []
        self.weight_bytes = 0
        self.added_bytes: int | None = None
        self.clock, self.timing = MatmulClock(), ExitStack()
        self._time_matmuls, self._budget = time_matmuls, budget
        own = vars(trainer)  # each trainer and release has only some of these
        frozen = own.get("ref_model"), own.get("teacher_model"), *own.get("teacher_models", {}).values()
        self._models = {model for model in (trainer.model, *frozen) if model is not None}
        self._counts: list[Tensor | int] = []
        training_step = trainer.training_step

        def counting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            loss = training_step(model, inputs, *args, **kwargs)
            if case.spec.samples:  # its inputs are only prompts
                sampler = cast(GRPOTrainer, trainer)
                inputs = sampler._buffered_inputs[(sampler._step - 1) % len(sampler._buffered_inputs)]
            self._counts += [inputs[name].sum() for name in _masks(inputs)] or [inputs["input_ids"].numel()]
            return loss

        trainer.training_step = authors.harmless(
            counting
        )  # or it would turn off the optimizations that are timed

    def on_train_begin(self, *_: object, **__: object) -> None:
        for weight in itertools.chain.from_iterable(model.parameters() for model in self._models):
            self.weight_bytes += weight.nbytes
            weight.detach().max()  # weights mapped from a file are not resident until they are read
        self._scale = Scale()

    def on_step_begin(self, args: Any, state: Any, *_: object, **__: object) -> None:
        if self._budget.left() <= 0:
            raise TimeoutError(SPENT)
        if self._time_matmuls and state.global_step == state.max_steps - 1:
            self.timing.enter_context(self.clock)

    def on_step_end(self, *_: object, **__: object) -> None:
        self.timing.close()
        self.data_tokens.append(int(sum(self._counts)))
        self._counts.clear()
        self.added_bytes = self._scale.added()


def _masks(inputs: dict[str, Any]) -> list[str]:
    """The masks that together cover a micro-batch's rows, as each trainer and release names them."""
    forms = (
        ["prompt_mask", "completion_mask"],
        [
            "prompt_attention_mask",
            "chosen_attention_mask",
            "prompt_attention_mask",
            "rejected_attention_mask",
        ],
        ["completion_attention_mask"],
        ["attention_mask"],
    )
    return next((names for names in forms if all(name in inputs for name in names)), [])
