"""Put a group's rows back together after TRL's shuffle, so that they can share their prompt."""

import math

import numpy as np
import torch
from torch import Tensor

from regraft.core import notices
from regraft.engine.device import upload
from regraft.engine.model import info
from regraft.engine.packing.images import TOKEN_TYPES
from regraft.engine.probe import planner
from regraft.engine.scoring.batch import equal_rows
from regraft.trainers.online import images, micro_batches, progress
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import releases
from regraft.upstream.trainers import Inputs, OnlineTrainer

_BY_COMPLETION_TOKEN = (
    *("completion_ids", "completion_mask", "tool_mask", "sampling_mask"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)


class Undone(Exception):
    """The micro-batch must be scored again, as TRL had made it."""


def regroup(spec: OnlineSpec, trainer: OnlineTrainer, batch: Inputs) -> Inputs:
    """Rows move only between micro-batches that always share an optimizer step."""
    now, patch = progress.of(trainer), spec.online.regrouping.patch
    now.regrouped = now.stock_parts = None
    together = micro_batches.in_one_step(trainer)
    if together == 1:
        return batch
    count = len(batch["prompt_ids"])
    rows = count // trainer.args.steps_per_generation
    on_all_ranks = micro_batches.why_split_matters(spec, trainer)
    is_trls_loss = not Assumptions(spec, trainer, trainer.model).overrides(spec.online.regrouping)
    may_clip = micro_batches.trains_off_policy(trainer) or spec.loss_of(trainer).clips_on_policy
    if not on_all_ranks and is_trls_loss and may_clip:
        now.regrouped = progress.Regrouped()
    if reason := on_all_ranks or _why_batch_stays(trainer, batch):
        notices.note(patch, f"rows stay where TRL put them, because {reason}")
        return batch
    if not rows or not _is_unseen(spec, trainer):
        return batch
    order = _order(batch, rows * together)
    notices.count(patch, "regrouped")
    now.stock_parts = [
        _rows(batch, slice(number * rows, (number + 1) * rows)) | moved
        for number, moved in enumerate(images.left_behind(batch, order, rows))
    ]
    if now.regrouped:
        now.regrouped = progress.Regrouped(now.stock_parts, order)
    return _rows(batch, order)


def before_micro_batch(spec: OnlineSpec, trainer: OnlineTrainer) -> None:
    """Give TRL its own micro-batches back if those still to come would not add up to stock's steps."""
    now = progress.of(trainer)
    if not trainer.model.training:
        return
    if now.run is not trainer.state:
        now.run, now.first_step, now.regrouped = trainer.state, trainer._step, None
        _ungroup(trainer)
    starts_step = trainer._step % micro_batches.in_one_step(trainer) == 0
    if (
        now.stock_parts
        and starts_step
        and (micro_batches.why_split_matters(spec, trainer) or not _is_unseen(spec, trainer))
    ):
        _ungroup(trainer)


def undo_unless_packed(trainer: OnlineTrainer) -> None:
    """Raises Undone if the probe or the live check has just ruled packing out, so that rows may matter."""
    now = progress.of(trainer)
    if not (now.may_undo and planner.never_packs(trainer.model)):
        return
    if calls.on_any_rank(trainer.model_wrapped, bool(now.stock_parts)):  # sharded ranks start again together
        _ungroup(trainer)
        raise Undone


def _ungroup(trainer: OnlineTrainer) -> None:
    now = progress.of(trainer)
    if now.stock_parts and trainer._buffered_inputs:
        trainer._buffered_inputs = [
            trimmed(trainer, images.fetched(part, trainer._buffered_inputs)) for part in now.stock_parts
        ]
    now.stock_parts, now.regrouped = None, now.regrouped and progress.Regrouped()


def trimmed(trainer: OnlineTrainer, part: Inputs) -> Inputs:
    """Without the columns that TRL drops from each micro-batch after it has split the batch."""
    if not releases.has(releases.TRIMS_MICRO_BATCHES):
        return part
    used, multiple = part["completion_mask"].any(0).nonzero(), trainer.pad_to_multiple_of or 1
    width = math.ceil((int(used[-1]) + 1 if len(used) else 1) / multiple) * multiple
    ends = dict.fromkeys(_BY_COMPLETION_TOKEN, width)
    ends |= dict.fromkeys(TOKEN_TYPES, part["prompt_ids"].shape[1] + width)
    return part | {name: part[name][:, :end] for name, end in ends.items() if name in part}


def _is_unseen(spec: OnlineSpec, trainer: OnlineTrainer) -> bool:
    return Assumptions(spec, trainer, trainer.model).hold(spec.online.regrouping)


def _why_batch_stays(trainer: OnlineTrainer, batch: Inputs) -> str | None:
    if not images.are_by_row(batch):
        return "this release of TRL does not keep the batch's images with their rows"
    known = info.of(trainer.model)
    if known is None or known.width_matters(batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1]):
        return "the model's result may depend on the width of each micro-batch"
    if planner.never_packs(trainer.model):
        return "this model's rows are not packed"
    return info.training_obstacle(trainer.model)


def _order(batch: Inputs, rows_in_step: int) -> list[int]:
    prompts, has_tokens, shown = batch["prompt_ids"], batch["completion_mask"].any(1), images.numbers(batch)
    table = torch.cat([prompts, has_tokens[:, None].to(prompts)], dim=1).cpu().numpy()  # one transfer
    groups = list(zip(shown, equal_rows(table[:, :-1]), strict=True))
    # A fully masked row stays, or a micro-batch could end up with no token to take means over.
    # So does a row without an image, or one could end up with nothing for the vision encoder.
    movable = (table[:, -1] != 0) & (np.array(shown) >= 0)
    order = list(range(len(groups)))
    for start in range(0, len(order), rows_in_step):
        places = [row for row in order[start : start + rows_in_step] if movable[row]]
        for place, row in zip(places, sorted(places, key=groups.__getitem__), strict=True):
            order[place] = row
    return order


def _rows(batch: Inputs, chosen: list[int] | slice) -> Inputs:
    count, device = len(batch["prompt_ids"]), batch["prompt_ids"].device
    # Indexing by a list would upload it, with a host sync, once for each tensor.
    index = chosen if isinstance(chosen, slice) else upload(np.array(chosen), device)
    rows = range(count)[chosen] if isinstance(chosen, slice) else chosen

    def pick(value: object) -> object:
        if isinstance(value, Tensor) and value.ndim and len(value) == count:
            return value[index if value.device == device else chosen]
        return [value[row] for row in rows] if isinstance(value, list) and len(value) == count else value

    return {key: pick(value) for key, value in batch.items()}
