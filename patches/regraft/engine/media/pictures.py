"""Split a processor's tensors into pictures, and find the equal ones."""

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
_SAMPLES = 256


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
    """For each picture, the first one that equals it. A few pixels of each say which to compare in full."""
    firsts, signs = list(range(len(pictures))), _signs(pictures) if pictures else []
    unsettled = list(firsts)
    while unsettled:
        heads: dict[Any, int] = {}
        pairs = [(heads.setdefault(signs[place], place), place) for place in unsettled]
        pairs, unsettled = [(head, place) for head, place in pairs if head != place], []
        verdicts = torch.stack([_equal(pictures[a], pictures[b]) for a, b in pairs]).tolist() if pairs else []
        for (head, place), is_equal in zip(pairs, verdicts, strict=True):
            if is_equal:
                firsts[place] = head
            else:
                unsettled.append(place)
    return firsts


def _signs(pictures: Sequence[Picture]) -> list[Any]:
    samples = [one.pixels.flatten()[:: one.pixels.numel() // _SAMPLES | 1] for one in pictures]
    on_host = torch.cat(samples).cpu().float().split([len(sample) for sample in samples])
    shapes = [tuple((name, value.shape) for name, value in one.tensors.items()) for one in pictures]
    return [(shape, sample.numpy().tobytes()) for shape, sample in zip(shapes, on_host, strict=True)]


def _equal(one: Picture, other: Picture) -> Tensor:
    verdicts = [(value == other.tensors[name]).all() for name, value in one.tensors.items()]
    return torch.stack([verdict.to(one.pixels.device) for verdict in verdicts]).all()
