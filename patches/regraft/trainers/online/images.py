"""The images of a batch whose rows are regrouped. TRL has split them by row, to shuffle them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.engine.media import pictures
from regraft.upstream.trainers import Inputs


@dataclass(frozen=True)
class _Moved:
    """In place of a micro-batch's images, which would be a second copy: where each row's are now."""

    places: list[tuple[int, slice]]  # a regrouped micro-batch, and the part of its tensor


def are_by_row(batch: Inputs) -> bool:
    return all(len(value) == len(batch["prompt_ids"]) for value in _tensors(batch).values())


def numbers(batch: Inputs) -> list[int]:
    """One for each row, which rows with the same images share; -1 for a row that has none."""
    found = [0] * len(batch["prompt_ids"])
    if (pixels := batch.get(pictures.PIXELS)) is None:
        return found
    rows = [row for row, own in enumerate(pixels) if own.numel()]
    firsts = pictures.first_equals([pictures.Picture({pictures.PIXELS: pixels[row]}) for row in rows])
    by_row = dict(zip(rows, firsts, strict=True))
    return [by_row.get(row, -1) for row in range(len(found))]


def left_behind(batch: Inputs, order: list[int], rows: int) -> list[Inputs]:
    """For each of TRL's own micro-batches, where its images will be once the rows are in this order."""
    parts: list[Inputs] = [{} for _ in range(len(order) // rows)]
    for name, value in _tensors(batch).items():
        places, start = {}, 0
        for place, row in enumerate(order):
            start = start if place % rows else 0
            stop = start + (len(value[row]) if isinstance(value, list) else 1)
            places[row], start = (place // rows, slice(start, stop)), stop
        for number, part in enumerate(parts):
            part[name] = _Moved([places[row] for row in range(number * rows, (number + 1) * rows)])
    return parts


def fetched(part: Inputs, regrouped: list[Inputs]) -> Inputs:
    """One of TRL's own micro-batches, with its images again."""

    def whole(name: str, moved: _Moved) -> Tensor:
        return torch.cat([regrouped[number][name][span] for number, span in moved.places])

    return {name: whole(name, value) if isinstance(value, _Moved) else value for name, value in part.items()}


def _tensors(batch: Inputs) -> dict[str, Any]:
    return {name: batch[name] for name in sorted(pictures.NAMES) if batch.get(name) is not None}
