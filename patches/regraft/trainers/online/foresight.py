"""The policy's calls in the coming micro-batches, which wait in the trainer's buffer."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn

from regraft.engine.model.wrappers import unwrap
from regraft.engine.packing.images import TOKEN_TYPES, prefix_keys
from regraft.engine.scoring.batch import Batch
from regraft.trainers.online import images, micro_batches
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.shared.joining import Foresight
from regraft.upstream.trainers import Inputs, OnlineTrainer


def of(spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions, inputs: Inputs) -> Foresight:
    """From the micro-batch `inputs` on, as far as they surely share its optimizer step."""
    index, together = micro_batches.place_in_buffer(trainer, inputs), micro_batches.in_one_step(trainer)
    start = (index or 0) // together * together
    step = [] if index is None else trainer._buffered_inputs[start : start + together]

    def coming() -> list[Inputs]:
        rest = step[(index or 0) - start :]
        return images.with_known_images(rest) if images.RAW in inputs else rest

    sizes = (part["prompt_ids"].numel() + part["completion_ids"].numel() for part in step)
    batch_of = functools.partial(_batch, spec, trainer, assumptions, inputs)
    return Foresight(batch_of, coming, repeats_prompts=True, stock_tokens=max(sizes, default=0))


def no_grad_rows(
    spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions, part: Inputs
) -> Tensor | None:
    """[rows]: those that need no backward pass. It is None on all ranks or on none."""
    if (rows := micro_batches.zero_advantage_rows(spec, trainer, part)) is None:
        return None
    return rows if assumptions.hold(spec.online.zero_advantage_rows) else torch.zeros_like(rows)


def _batch(
    spec: OnlineSpec,
    trainer: OnlineTrainer,
    assumptions: Assumptions,
    inputs: Inputs,
    part: Inputs,
    first: Batch,
) -> Batch:
    ids, mask = (torch.cat([part[f"prompt_{x}"], part[f"completion_{x}"]], dim=1) for x in ("ids", "mask"))
    scored = nn.functional.pad(part["completion_mask"], (part["prompt_ids"].shape[1], 0))
    idle = no_grad_rows(spec, trainer, assumptions, part)
    batch = Batch(ids, mask, scored, first.media, first.aux_loss, idle, part.get("sampling_mask"))
    if first.prefix_keys is None:
        return batch
    if images.RAW in part:
        return images.with_raw_images_of(first, inputs, batch, part)
    media = {name: part[name] for name in first.media if name in part}
    for name in TOKEN_TYPES.intersection(media):
        media[name] = nn.functional.pad(media[name], (0, batch.width - media[name].shape[1]))
    own = prefix_keys(unwrap(trainer.model), ids, mask, media)
    return replace(batch, prefix_keys=images.numbered_like(first.prefix_keys, own)).with_host(batch.host)
