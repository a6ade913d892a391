"""What is known about GRPO's loss on this release. Whatever is not known is not relied on."""

import math

from torch import Tensor

from regraft.trainers.grpo import progress
from regraft.upstream import losses, releases
from regraft.upstream.trainers import GRPOTrainer, Inputs


def rewards_entropy(trainer: GRPOTrainer) -> bool:
    return bool(releases.read(trainer, GRPOTrainer, "_entropy_bonus_enabled", False))


def balances_experts(trainer: GRPOTrainer) -> bool:
    return releases.read(trainer, GRPOTrainer, "aux_loss_enabled", False)


def why_split_matters(trainer: GRPOTrainer) -> str | None:
    """Why the update depends on which rows share a micro-batch, if it does."""
    if losses.GRPO_DENOMINATORS.get(trainer.loss_type) == "own tokens":
        return f"{trainer.loss_type} divides by each micro-batch's own tokens"
    if releases.read(trainer, GRPOTrainer, "top_entropy_quantile", 1.0) < 1.0 or rewards_entropy(trainer):
        return "the entropy term is taken per micro-batch"
    if balances_experts(trainer):
        return "the experts' balancing loss is taken per micro-batch"
    if releases.liger_switch(trainer.args):
        return "Liger's loss can divide by each micro-batch's own tokens"
    return None if trainer.loss_type in losses.grpo() else f"loss type {trainer.loss_type!r} is not known"


def idle_rows(trainer: GRPOTrainer, inputs: Inputs) -> Tensor | None:
    """Rows that no gradient will reach: every term of the loss that has one is times the advantage."""
    if trainer.beta != 0 or rewards_entropy(trainer):
        return None
    advantages = inputs["advantages"]
    return (advantages.reshape(len(advantages), -1) == 0).all(1)


def micro_batches_in_step(trainer: GRPOTrainer) -> int:
    """Aligned runs of this many micro-batches lie within one optimizer step.

    That holds in every iteration over them, across the ends of epochs and after a resume. Training that
    was interrupted starts again wherever it stood among them.
    """
    args = trainer.args
    return math.gcd(
        args.steps_per_generation, args.gradient_accumulation_steps, progress.of(trainer).first_step
    )


def trains_off_policy(trainer: GRPOTrainer) -> bool:
    """Whether some micro-batches are trained on after the step that sampled them."""
    args = trainer.args
    return args.gradient_accumulation_steps % (args.steps_per_generation * trainer.num_iterations) != 0


def place_in_buffer(trainer: GRPOTrainer, inputs: Inputs) -> int | None:
    parts = enumerate(trainer._buffered_inputs or [])
    return next((index for index, part in parts if part["completion_ids"] is inputs["completion_ids"]), None)
