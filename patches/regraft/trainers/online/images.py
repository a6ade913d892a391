"""The images of a batch whose rows are regrouped or joined.

A batch holds either the processor's tensors, which TRL has split by row to shuffle them, or the raw images.
"""

import hashlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.engine.errors import Unsupported
from regraft.engine.packing.images import (
    FIRST_IMAGE_KEY,
    IMAGE_INPUTS,
    PIXELS,
    Image,
    PrefixKeys,
    first_equals,
)
from regraft.engine.scoring.batch import Batch
from regraft.upstream.trainers import Inputs

RAW = "images"  # the batch's entry, with a list for each row


@dataclass(frozen=True)
class _Moved:
    """In place of a micro-batch's images, which would be a second copy: where each row's are now."""

    places: list[tuple[int, slice]]  # a regrouped micro-batch, and the part of its tensor


def are_by_row(batch: Inputs) -> bool:
    return all(len(value) == len(batch["prompt_ids"]) for value in _tensors(batch).values())


def numbers(batch: Inputs) -> list[int]:
    """One for each row, which rows with the same images share; -1 for a row that has none."""
    if batch.get(RAW) is not None:
        return raw_numbers(batch[RAW])
    found = [0] * len(batch["prompt_ids"])
    if (pixels := batch.get(PIXELS)) is None:
        return found
    rows = [row for row, own in enumerate(pixels) if own.numel()]
    firsts = first_equals([Image({PIXELS: pixels[row]}) for row in rows])
    by_row = dict(zip(rows, firsts, strict=True))
    return [by_row.get(row, -1) for row in range(len(found))]


def raw_numbers(rows: Sequence[list | None]) -> list[int]:
    """As `numbers`, for each row's raw images."""
    firsts: dict[Hashable, int] = {(): -1}
    return [firsts.setdefault(key, row) for row, key in enumerate(raw_keys(rows))]


def raw_keys(rows: Sequence[list | None]) -> list[Hashable]:
    """Equal for rows with equal raw images. They only guide the grouping: packing compares the pixels."""
    return [tuple(map(_key, row or ())) for row in rows]


def with_known_images(parts: list[Inputs]) -> list[Inputs]:
    """The first micro-batch and the next ones, while their rows show only raw images that it shows.

    Only the first has been through the processor, which is too slow to run ahead on a guess.
    """
    known = set(raw_keys(parts[0][RAW])) if len(parts) > 1 else set()

    def is_known(part: Inputs) -> bool:
        keys = raw_keys(part[RAW])
        return known.issuperset(keys) and any(keys) == any(known)

    return [*parts[:1], *itertools.takewhile(is_known, parts[1:])]


def with_raw_images_of(first: Batch, inputs: Inputs, batch: Batch, part: Inputs) -> Batch:
    """The batch of `part`, each row with the images of the row of `inputs` that has the same raw ones."""
    assert first.prefix_keys is not None
    known, keys = raw_keys(inputs[RAW]), batch.host.input_ids.copy()
    for row, key in zip(keys, raw_keys(part[RAW]), strict=True):
        source, wanted = first.keys[known.index(key)], row == first.prefix_keys.image_token
        if wanted.sum() != len(shown := source[source >= FIRST_IMAGE_KEY]):
            raise Unsupported("equal images differ in their number of tokens")
        row[wanted] = shown
    return replace(batch, prefix_keys=replace(first.prefix_keys, table=keys)).with_host(batch.host)


def numbered_like(known: PrefixKeys, own: PrefixKeys) -> PrefixKeys:
    """Other rows' keys, with the numbers that their images have among the known ones."""
    firsts = np.array(first_equals([*known.images, *own.images])[len(known.images) :], np.int64)
    if own.kind != known.kind or own.has_adjacent or (firsts >= len(known.images)).any():
        raise Unsupported("they show other images")
    if not np.array_equal(np.diff(known.starts)[firsts], np.diff(own.starts)):
        raise Unsupported("equal images differ in their number of tokens")
    shifts = np.append(known.starts[firsts] - own.starts[:-1], 0)  # the last is that of text
    return replace(known, table=own.table + shifts[own.image_of(own.table)])


def _key(image: Any) -> Hashable:
    """Of whatever a processor takes: a PIL image, an array, a tensor, a path or a URL."""
    if isinstance(image, Tensor):
        image = image.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if hasattr(image, "tobytes"):
        return image.size, hashlib.sha256(image.tobytes()).digest()
    return image if isinstance(image, str | bytes) else id(image)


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


def _tensors(batch: Inputs) -> Inputs:
    return {name: batch[name] for name in sorted(IMAGE_INPUTS) if batch.get(name) is not None}
