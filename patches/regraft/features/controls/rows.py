"""TRL's padded generation batch as separate rows, and back, so that groups of different batches can mix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.upstream.trainers import Inputs

Rollout = dict[str, Any]  # one row, on the CPU and without padding

TOKENS = "regraft_tokens"  # what each row adds to TRL's `num_items_in_batch`
_CONCATENATED = "regraft_concatenated"  # a row's entries that TRL concatenates instead of stacking: images

# The value that pads each per-token entry; None is the tokenizer's pad token.
_PROMPT = {"prompt_ids": None, "prompt_mask": 0}
_COMPLETION = {
    "completion_ids": None,
    "completion_mask": 0,
    "tool_mask": 1,
    "old_per_token_logps": 0,
    "ref_per_token_logps": 0,
    "sampling_per_token_logps": 0,
    "sampling_mask": -1,
}
_RATIO = "importance_sampling_ratio"  # per token, or one column for the whole sequence
_WHOLE_SEQUENCE = ("token_type_ids", "mm_token_type_ids")


def loss_mask(batch: Inputs) -> Tensor:
    mask: Tensor = batch["completion_mask"]
    return mask * batch["tool_mask"] if "tool_mask" in batch else mask


def model_inputs(batch: Inputs) -> Inputs:
    """The entries that TRL passes on to its log-prob method: images and what belongs to them."""
    own = {*_PROMPT, *_COMPLETION, _RATIO, TOKENS, "advantages", "num_items_in_batch"} - {"sampling_mask"}
    return {key: value for key, value in batch.items() if key not in own}


def split(batch: Inputs) -> list[Rollout]:
    stacked = {key for key, value in batch.items() if isinstance(value, Tensor)}
    if "pixel_values" in batch:
        from trl.trainer.grpo_trainer import split_pixel_values_by_grid  # of each release with such batches

        batch = split_pixel_values_by_grid(batch)
    concatenated = [key for key in stacked if isinstance(batch[key], list)]
    entries = {
        key: value for key, value in batch.items() if value is not None and key != "num_items_in_batch"
    }
    entries = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in entries.items()}
    width = batch["prompt_ids"].size(1)
    rows = []
    for index in range(len(batch["prompt_ids"])):
        start = width - _used(entries["prompt_mask"][index].flip(0))
        length = _used(entries["completion_mask"][index])
        spans = dict.fromkeys(_PROMPT, slice(start, None))
        spans |= dict.fromkeys((*_COMPLETION, _RATIO), slice(length))
        spans |= dict.fromkeys(_WHOLE_SEQUENCE, slice(start, width + length))
        row = {
            key: value[index][spans[key]] if key in spans else value[index] for key, value in entries.items()
        }
        row[_CONCATENATED] = concatenated
        # A copy, since a view would keep its whole batch alive, in memory and in checkpoints.
        rows.append({key: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for key, v in row.items()})
    return rows


def join(rows: Sequence[Rollout], pad_token: int, multiple_of: int, device: torch.device) -> Inputs:
    owners = {key: row for row in rows for key in row}
    rows = [
        {key: row[key] if key in row else _blank(key, row, owners[key]) for key in owners} for row in rows
    ]
    prompt, completion = (
        -(-max(len(row[key]) for row in rows) // multiple_of) * multiple_of
        for key in ("prompt_ids", "completion_ids")
    )
    starts = [prompt - len(row["prompt_ids"]) for row in rows]
    fills = {key: pad_token if fill is None else fill for key, fill in (_PROMPT | _COMPLETION).items()}
    batch: Inputs = {}
    for key in filter(_CONCATENATED.__ne__, rows[0]):
        values = [row[key] for row in rows]
        if key in _PROMPT:
            batch[key] = _stack(values, fills[key], prompt, starts).to(device)
        elif key in _COMPLETION or (key == _RATIO and max(map(len, values)) > 1):
            batch[key] = _stack(values, fills.get(key, 1), completion).to(device)
        elif key in _WHOLE_SEQUENCE:
            batch[key] = _stack(values, 0, prompt + completion, starts).to(device)
        elif any(key in row[_CONCATENATED] for row in rows):
            parts = [
                row[key] if key in row[_CONCATENATED] or not len(row[key]) else row[key][None] for row in rows
            ]
            batch[key] = _concatenate(parts).to(device)
        else:
            batch[key] = _stack(values, 0).to(device) if isinstance(values[0], Tensor) else values
    return batch


def _blank(key: str, row: Rollout, owner: Rollout) -> object:
    """An entry for a row whose batch had no need of it: no images, or no tokens from an environment."""
    if key == "tool_mask":
        return owner[key].new_ones(len(row["completion_ids"]))
    if key in _WHOLE_SEQUENCE:
        return owner[key].new_zeros(len(row["prompt_ids"]) + len(row["completion_ids"]))
    if key in ("num_images", "num_tiles"):
        return 0
    if key == "images":
        return []
    if key in owner[_CONCATENATED]:
        return owner[key][:0]
    raise ValueError(
        f"Rollouts from different batches cannot be mixed: only some have {key}. "
        "Give every rollout the same kinds of input, or turn off dynamic_sampling and replay_buffer_size."
    )


def _concatenate(parts: list[Tensor]) -> Tensor:
    """A processor pads the tiles of images to the most in their own batch."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    return _stack([image for part in parts for image in part], 0)


def _used(mask: Tensor) -> int:
    """The length without trailing zeros; one for a row that is all masked."""
    return int(mask.nonzero().max()) + 1 if mask.any() else 1


def _stack(values: list[Tensor], fill: int, length: int = 0, starts: Sequence[int] = ()) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    if length:
        shape[0] = length
    stacked = values[0].new_full((len(values), *shape), fill)
    for index, value in enumerate(values):
        offsets = [starts[index] if starts and axis == 0 else 0 for axis in range(value.ndim)]
        place = tuple(slice(at, at + size) for at, size in zip(offsets, value.shape, strict=True))
        stacked[index][place] = value
    return stacked
