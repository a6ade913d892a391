"""Share a prompt across small micro-batches.

The first micro-batch of a run scores the rows of all of them in one packed pass. TRL's loss then
sees each micro-batch as usual, on detached log-probs that collect its gradient, and the last one sends
it all through the model. A run never holds more tokens than one of stock's padded micro-batches.
"""

import contextlib
import dataclasses

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_outputs import CausalLMOutputWithPast

from regraft.core import notices
from regraft.core.changes import overriding
from regraft.engine.errors import Unsupported
from regraft.engine.model.distributed import any_rank, min_of_ranks
from regraft.engine.model.wrappers import unwrap, wrapper_names
from regraft.engine.packing.images import MEDIA_INPUTS, TOKEN_TYPES, prefix_keys
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.trainers.online import images, micro_batches, progress
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.shared.calls import Job
from regraft.upstream.trainers import Inputs, OnlineTrainer


def score(
    spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions, inputs: Inputs, job: Job
) -> Scores:
    """The scores of the micro-batch `inputs`, from a new pass or from one that holds it already."""
    model, plan, batch, request = job
    now = progress.of(trainer)
    shared, now.shared_pass = now.shared_pass, None
    step = trainer.state.global_step
    if shared and not (shared.trainer_state is trainer.state and shared.step == step):
        shared = None  # training was cut short, and has started again
    if shared and not _holds(shared.parts, shared.batch, shared.served, inputs, batch):
        if shared.collector.grad is not None:  # a subclass serves another order; no gradient is lost
            shared.scores.values["log_probs"].backward(shared.collector.grad)
        shared = None
    if shared is None:
        parts, joined = _joined(spec, trainer, assumptions, inputs, job)
        scores = scorer.score(model, plan, joined, request)
        if joined is batch:
            return scores
        notices.count(spec.name, "passes shared by micro-batches")
        collector = scores.values["log_probs"].detach().requires_grad_()
        shared = progress.SharedPass(parts, joined, scores, collector, trainer.state, step)

    rows, width = batch.input_ids.shape
    slots = shared.scores.slots[shared.served : shared.served + rows, :width]
    scores = (
        shared.scores if shared.served == 0 else dataclasses.replace(shared.scores, tokens=0, no_grad_rows=0)
    )
    shared.served += rows
    if shared.served < len(shared.batch.input_ids) and not trainer.accelerator.sync_gradients:
        now.shared_pass, log_probs = shared, shared.collector
    else:
        log_probs = _closing(model, shared)
    return dataclasses.replace(scores, values=scores.values | {"log_probs": log_probs}, slots=slots)


def _holds(parts: list[Inputs], joined: Batch, first_row: int, inputs: Inputs, batch: Batch) -> bool:
    """Whether the joined batch has this micro-batch from that row on."""
    rows, width = batch.input_ids.shape
    place = slice(first_row, first_row + rows), slice(width)
    part = parts[first_row // len(parts[0]["prompt_ids"])]
    return (
        all(part.get(name) is inputs.get(name) for name in ("sampling_mask", *MEDIA_INPUTS))
        and (joined.support_ids is None) == (batch.support_ids is None)
        and all(np.array_equal(joined.host[table][place], batch.host[table]) for table in (0, 1))
        and not (joined.host.no_grad_rows[place[0]] & ~batch.host.no_grad_rows).any()
        and (images.RAW not in inputs or images.are_shown(joined, place[0], batch))
    )


def _closing(model: nn.Module, shared: progress.SharedPass) -> Tensor:
    log_probs, earlier = shared.scores.values["log_probs"], shared.collector.grad
    if isinstance(model, DistributedDataParallel) and model.require_backward_grad_sync:
        # DDP reduces gradients only after a forward call of its own, so make one that computes nothing.
        output = CausalLMOutputWithPast(logits=log_probs)
        with overriding(unwrap(model), "forward", lambda *_, **__: output):
            log_probs = model(input_ids=shared.batch.input_ids).logits
    if earlier is not None:
        log_probs.register_hook(lambda gradient: gradient + earlier)
    return log_probs


def _joined(
    spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions, inputs: Inputs, job: Job
) -> tuple[list[Inputs], Batch]:
    """This micro-batch with those that follow it, or itself alone."""
    model, plan, batch, request = job
    if (
        trainer.accelerator.sync_gradients
        or not _can_defer(model)
        or batch.aux_loss
        or plan.recurrent_layers  # they would hold all the joined rows, padded
        or plan.info.has_layerdrop
        or request.entropy_gradient
    ):
        return [inputs], batch
    parts = _rest_of_step(trainer, inputs)
    if images.RAW in inputs:  # the pixels may yet turn out to differ, and sharded ranks could not part then
        parts = parts[:1] if plan.is_sharded else images.with_known_images(parts)
    count = 1
    if (
        len(parts) > 1
        and scorer.obstacle(plan, batch) is None
        and assumptions.hold(spec.online.shared_passes)
    ):
        with contextlib.suppress(Unsupported):  # a later micro-batch will say why it is not packed
            everything = _concatenated(spec, trainer, parts)
            if images.RAW in inputs:
                everything = images.keyed_like(batch, everything, parts)
            else:
                everything = _keyed(model, everything, parts, list(batch.media))
            count = _fitting(everything, inputs["prompt_ids"].shape[1], len(batch.input_ids))
    if plan.is_sharded:
        count = min_of_ranks(count)
    if count == 1:
        return [inputs], batch
    parts, rows = parts[:count], len(batch.input_ids)
    widest = inputs["prompt_ids"].shape[1] + max(part["completion_ids"].shape[1] for part in parts)
    joined = everything.corner(count * rows, widest, _supports(parts), stock_tokens=rows * widest)
    fits = _holds(parts, joined, 0, inputs, batch) and scorer.obstacle(plan, joined) is None
    fits = fits and not plan.info.width_matters(joined.input_ids.shape[1])
    if plan.is_sharded:
        fits = not any_rank(not fits)
    return (parts, joined) if fits else ([inputs], batch)


def _can_defer(model: nn.Module) -> bool:
    """Whether the wrapper allows micro-steps whose backward pass reaches no weight."""
    if isinstance(model, DistributedDataParallel):
        return not model.require_backward_grad_sync and not model.static_graph
    return not wrapper_names(model) & {"DeepSpeedEngine", "FullyShardedDataParallel"}


def _rest_of_step(trainer: OnlineTrainer, inputs: Inputs) -> list[Inputs]:
    index, together = micro_batches.place_in_buffer(trainer, inputs), micro_batches.in_one_step(trainer)
    if index is None:
        return []
    return trainer._buffered_inputs[index : index - index % together + together][: trainer.num_generations]


def _concatenated(spec: OnlineSpec, trainer: OnlineTrainer, parts: list[Inputs]) -> Batch:
    width = max(part["completion_ids"].shape[1] for part in parts)

    def column(kind: str) -> Tensor:
        completions = [part[f"completion_{kind}"] for part in parts]
        padded = torch.cat([nn.functional.pad(rows, (0, width - rows.shape[1])) for rows in completions])
        return torch.cat([torch.cat([part[f"prompt_{kind}"] for part in parts]), padded], dim=1)

    mask = column("mask")
    scored = mask.clone()
    scored[:, :-width] = 0
    idle = [
        rows for part in parts if (rows := micro_batches.zero_advantage_rows(spec, trainer, part)) is not None
    ]
    return Batch(column("ids"), mask, scored, no_grad_rows=torch.cat(idle) if idle else None)


def _keyed(model: nn.Module, joined: Batch, parts: list[Inputs], names: list[str]) -> Batch:
    """With those of the parts' inputs that TRL hands to the model beside the tokens."""
    if not names:
        return joined
    first, *later = ({name: part[name] for name in names if name in part} for part in parts)
    for name in TOKEN_TYPES.intersection(names):
        width = joined.input_ids.shape[1]
        first[name] = torch.cat([nn.functional.pad(p[name], (0, width - p[name].shape[1])) for p in parts])
    found = prefix_keys(unwrap(model), joined.input_ids, joined.attention_mask, first, *later)
    return dataclasses.replace(joined, prefix_keys=found)


def _supports(parts: list[Inputs]) -> Tensor | None:
    """[rows, the longest completion, the largest support]."""
    masks = [mask for part in parts if (mask := part.get("sampling_mask")) is not None]
    if len(masks) < len(parts):
        return None
    width, size = (max(mask.shape[axis] for mask in masks) for axis in (1, 2))
    margins = [(0, size - mask.shape[2], 0, width - mask.shape[1]) for mask in masks]
    return torch.cat(
        [nn.functional.pad(mask, pad, value=-1) for mask, pad in zip(masks, margins, strict=True)]
    )


def _fitting(batch: Batch, prompt_width: int, rows: int) -> int:
    """How many micro-batches to join: while each shares a prompt with the earlier ones, and they fit."""
    tokens = batch.token_counter(prompt_width)
    stop = rows
    while stop < len(batch.input_ids):
        joined = tokens(slice(stop + rows))
        apart = tokens(slice(stop)) + tokens(slice(stop, stop + rows))
        if joined > rows * batch.input_ids.shape[1] or joined == apart:
            break
        stop += rows
    return stop // rows
