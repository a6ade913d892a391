"""Split a processor's tensors into pictures, and find the equal ones."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.engine.unsupported import Unsupported

PIXELS, GRID = "pixel_values", "image_grid_thw"
NAMES = frozenset(
    {PIXELS, GRID, "pixel_attention_mask", "pixel_position_ids", "image_sizes"}
    | {"image_position_ids", "spatial_shapes"}
)
_INTEGERS = {kind.itemsize: kind for kind in (torch.int8, torch.int16, torch.int32, torch.int64)}


@dataclass(frozen=True, eq=False)
class Picture:
    """What the model encodes by itself: an image, or for some families one tile of it."""

    tensors: dict[str, Tensor]  # its part of each of the model's inputs
    grid: tuple[int, ...] = ()  # of patches, where the pixels are a list of them

    @property
    def pixels(self) -> Tensor:
        return self.tensors[PIXELS]


def split(inputs: Mapping[str, Any]) -> list[Picture]:
    tensors = {name: value for name, value in inputs.items() if name in NAMES and value is not None}
    if not tensors:
        return []
    if PIXELS not in tensors or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise Unsupported("its images are not given as tensors of pixels")
    pixels = tensors.pop(PIXELS)
    grids = [tuple(grid) for grid in tensors[GRID].tolist()] if GRID in tensors else [()] * len(pixels)
    sizes = [torch.Size(grid).numel() for grid in grids]
    if sum(sizes) != len(pixels) or any(len(value) != len(grids) for value in tensors.values()):
        raise Unsupported("its images' tensors do not have one entry for each picture")
    return [
        Picture({PIXELS: own} | {name: value[place : place + 1] for name, value in tensors.items()}, grid)
        for place, (own, grid) in enumerate(zip(pixels.split(sizes), grids, strict=True))
    ]


def joined(pictures: Sequence[Picture]) -> dict[str, Tensor]:
    if len(pictures) == 1:
        return pictures[0].tensors
    return {name: torch.cat([one.tensors[name] for one in pictures]) for name in pictures[0].tensors}


def first_equals(pictures: Sequence[Picture]) -> list[int]:
    """For each picture, the first one that equals it. Checksums say which to compare. Two waits in all."""
    firsts = list(range(len(pictures)))
    if len(pictures) < 2:
        return firsts
    heads: dict[Any, int] = {}
    pairs = [(heads.setdefault(sign, place), place) for place, sign in enumerate(_signs(pictures))]
    if pairs := [(head, place) for head, place in pairs if head != place]:
        verdicts = torch.stack([_equal(pictures[a], pictures[b]) for a, b in pairs]).tolist()
        for head, place in itertools.compress(pairs, verdicts):
            firsts[place] = head
    return firsts


def _signs(pictures: Sequence[Picture]) -> list[Any]:
    """Shapes, and each tensor's bits summed with random weights. Integers add up alike in any order."""
    device = pictures[0].pixels.device
    tensors = [value for one in pictures for value in one.tensors.values()]
    weights = torch.empty(max(map(torch.numel, tensors)), dtype=torch.int64, device=device)
    weights.random_(generator=torch.Generator(device).manual_seed(0))
    bits = (value.to(device).flatten().view(_INTEGERS[value.itemsize]) for value in tensors)
    sums = iter(torch.stack([(own * weights[: len(own)]).sum() for own in bits]).tolist())
    return [tuple((name, x.shape, next(sums)) for name, x in one.tensors.items()) for one in pictures]


def _equal(one: Picture, other: Picture) -> Tensor:
    verdicts = [(value == other.tensors[name]).all() for name, value in one.tensors.items()]
    return torch.stack([verdict.to(one.pixels.device) for verdict in verdicts]).all()
