"""Where the training loop meets `trainers/shared/steps.py`. Trainers that are not regraft's pass through."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from regraft.engine import memory
from regraft.engine.errors import is_out_of_memory
from regraft.engine.kernels import selfcheck
from regraft.features import kinds
from regraft.trainers.shared import steps
from regraft.upstream.trainers import Inputs, Trainer

Result = TypeVar("Result")

_WHILE_SPENDING = (
    "regraft was using spare memory for speed, and cannot repeat the code that ran out. "
    f"Set {memory.VARIABLE}=0 to leave that memory free."
)


def training(trainer: Trainer, training_loop: Callable[..., Result]) -> Callable[..., Result]:
    def loop(*args: object, **kwargs: object) -> Result:
        try:
            return training_loop(*args, **kwargs)
        except Exception as error:
            step = steps.of(trainer)
            if is_out_of_memory(error) and memory.is_spending() and not (step and step.has_given_up):
                error.add_note(_WHILE_SPENDING)
            raise
        finally:
            steps.end(trainer)
            memory.end_run()

    return loop if kinds.of_trainer(trainer) else training_loop


def start(trainer: Trainer, micro_batches: list[Inputs]) -> None:
    if kinds.of_trainer(trainer):
        steps.start(trainer, micro_batches)
        selfcheck.start_step()
        settings = vars(trainer.args)
        has_vllm = settings.get("use_vllm") and settings.get("vllm_mode") == "colocate"
        step, last = trainer.state.global_step, trainer.state.max_steps
        memory.start_step(step, steps_to_hold=0 if has_vllm else last - step)  # vLLM needs it when it wakes


def end_epoch(trainer: Trainer) -> None:
    if step := steps.of(trainer):
        step.end_epoch()


def evaluate() -> None:
    memory.start_evaluation()


def loss(trainer: Trainer, model: nn.Module, compute: Callable[[], Result]) -> Result:
    if (step := steps.of(trainer)) is None:
        return compute()
    with step.in_loss(model):
        return compute()


def backward(trainer: Trainer, model: nn.Module, of_loss: Callable[[], None]) -> None:
    of_loss()
    if step := steps.of(trainer):
        step.end_micro_batch(model, trainer.accelerator.sync_gradients)
        memory.end_backward()
