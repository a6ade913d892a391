"""What follows from a trainer's loss, and from the order of its micro-batches."""

import math

from torch import Tensor

from regraft.trainers.online import progress
from regraft.trainers.online.spec import OnlineSpec
from regraft.upstream import releases
from regraft.upstream.trainers import Inputs, OnlineTrainer


def balances_experts(trainer: OnlineTrainer) -> bool:
    return releases.read(trainer, OnlineTrainer, "aux_loss_enabled", False)


def why_split_matters(spec: OnlineSpec, trainer: OnlineTrainer) -> str | None:
    """Why the update depends on which rows share a micro-batch, if it does."""
    if reason := spec.loss_of(trainer).split_matters:
        return reason
    return "the experts' balancing loss is taken per micro-batch" if balances_experts(trainer) else None


def zero_advantage_rows(spec: OnlineSpec, trainer: OnlineTrainer, inputs: Inputs) -> Tensor | None:
    """[rows]: true where the advantage is zero, so that no gradient reaches the row."""
    if not spec.loss_of(trainer).follows_advantages:
        return None
    advantages = inputs["advantages"]
    return (advantages.reshape(len(advantages), -1) == 0).all(1)


def in_one_step(trainer: OnlineTrainer) -> int:
    """Aligned runs of this many micro-batches lie within one optimizer step.

    That holds in every iteration over them, across the ends of epochs and after a resume. Training that
    was interrupted starts again wherever it stood among them.
    """
    args = trainer.args
    return math.gcd(
        args.steps_per_generation, args.gradient_accumulation_steps, progress.of(trainer).first_step
    )


def trains_off_policy(trainer: OnlineTrainer) -> bool:
    """Whether some micro-batches are trained on after the step that sampled them."""
    args = trainer.args
    return args.gradient_accumulation_steps % (args.steps_per_generation * trainer.num_iterations) != 0


def place_in_buffer(trainer: OnlineTrainer, inputs: Inputs) -> int | None:
    parts = enumerate(trainer._buffered_inputs or [])
    return next((index for index, part in parts if part["completion_ids"] is inputs["completion_ids"]), None)
