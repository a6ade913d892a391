"""Put a group's rows back together after GRPO's shuffle, so that they can share their prompt."""

from typing import Any

import torch
from torch import Tensor

from regraft import notices
from regraft.hooks import grpo_loss
from regraft.scoring import probe, traits

_PATCH = "grpo-regroup"


def regroup(trainer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Rows move only between micro-batches that always share an optimizer step."""
    together = grpo_loss.micro_batches_in_step(trainer)
    if together == 1:
        return batch
    if reason := grpo_loss.why_split_matters(trainer) or _why_batch_stays(trainer, batch):
        notices.note(_PATCH, f"rows stay where TRL put them, because {reason}")
        return batch
    count = len(batch["prompt_ids"])
    rows_in_step = count // trainer.args.steps_per_generation * together
    if not rows_in_step:
        return batch
    order = _order(batch["prompt_ids"], batch["completion_mask"].any(1), rows_in_step)
    notices.count(_PATCH, "regrouped")
    return {key: _reordered(value, order) for key, value in batch.items()}


def _why_batch_stays(trainer: Any, batch: dict[str, Any]) -> str | None:
    if "pixel_values" in batch:
        return "the batch has images"
    known = traits.of(trainer.model)
    if known is None or known.width_matters(batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1]):
        return "the model's result may depend on the width of each micro-batch"
    if probe.never_packs(trainer.model):
        return "this model's rows are not packed"
    return traits.passing_obstacle(trainer.model)


def _order(prompts: Tensor, has_tokens: Tensor, rows_in_step: int) -> list[int]:
    groups = torch.unique(prompts, dim=0, return_inverse=True)[1].tolist()
    order, movable = list(range(len(groups))), has_tokens.tolist()
    for start in range(0, len(order), rows_in_step):
        # A fully masked row stays, or a micro-batch could end up with no token to take means over.
        places = [row for row in order[start : start + rows_in_step] if movable[row]]
        for place, row in zip(places, sorted(places, key=groups.__getitem__), strict=True):
            order[place] = row
    return order


def _reordered(value: Any, order: list[int]) -> Any:
    if isinstance(value, Tensor):
        return value[order] if value.ndim and len(value) == len(order) else value
    return [value[row] for row in order] if isinstance(value, list) and len(value) == len(order) else value
