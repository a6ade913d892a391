"""Find a batch's distinct images, and give its tokens prefix keys that are equal only if they embed alike.

All image tokens have one id. Here each token of each distinct image gets a key of its own, so rows share a
prefix only as far as their images are the same, and a key tells which feature belongs there.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from regraft.engine.errors import Unsupported
from regraft.engine.model import info, structure
from regraft.engine.model.protocols import Config, LanguageModel

PIXELS, GRID = "pixel_values", "image_grid_thw"
IMAGE_INPUTS = frozenset({PIXELS, GRID, "pixel_attention_mask", "pixel_position_ids", "image_sizes"})
IMAGE_INPUTS |= {"image_position_ids", "spatial_shapes"}
TOKEN_TYPES = frozenset({"token_type_ids", "mm_token_type_ids"})
MEDIA_INPUTS = IMAGE_INPUTS | TOKEN_TYPES
FIRST_IMAGE_KEY = 2**30  # above any vocabulary

_INTEGERS = {kind.itemsize: kind for kind in (torch.int8, torch.int16, torch.int32, torch.int64)}


@dataclass(frozen=True, eq=False)
class Image:
    """What the model encodes by itself: an image, or for some families one tile of it."""

    tensors: dict[str, Tensor]  # its part of each of the model's inputs
    grid: tuple[int, ...] = ()  # of patches, where the pixels are a list of them

    @property
    def pixels(self) -> Tensor:
        return self.tensors[PIXELS]


@dataclass(frozen=True, eq=False)
class PrefixKeys:
    table: np.ndarray  # [rows, width]: a text token's id, or an image token's key
    images: list[Image]  # the distinct ones
    starts: np.ndarray  # each one's first key, and then the key after the last
    image_token: int
    marks_images: dict[str, bool]  # for each input of token types: whether it is 1 in images, or 0 throughout
    given: dict[str, Tensor]  # the images' tensors as given, if they hold just the distinct images, or none
    has_several: bool  # some row has more than one image
    has_adjacent: bool  # one image follows another at once
    exceeds_window: bool  # an image is longer than the model's sliding window
    pixels: Tensor | None  # batches with this very tensor have the same keys

    @property
    def kind(self) -> Hashable:
        """A model treats batches of one kind in one way."""
        names = frozenset(self.images[0].tensors if self.images else self.given)
        shape = bool(self.images), self.has_several, self.exceeds_window
        return names, tuple(self.marks_images.items()), shape

    def token_ids(self, keys: np.ndarray) -> np.ndarray:
        return np.where(keys >= FIRST_IMAGE_KEY, self.image_token, keys)

    def token_types(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        in_image = (keys >= FIRST_IMAGE_KEY).astype(np.int64)
        return {name: in_image * marks for name, marks in self.marks_images.items()}

    def image_of(self, keys: np.ndarray) -> np.ndarray:
        """Which image each of these keys belongs to; -1 for text."""
        return np.searchsorted(self.starts, keys, side="right") - 1

    def images_in(self, keys: np.ndarray) -> list[Image]:
        """The images in these rows, in their order."""
        return [self.images[number] for number in self.image_of(keys[np.isin(keys, self.starts)])]

    def inputs_for(self, images: Sequence[Image]) -> dict[str, Tensor]:
        """The model's inputs for these images. A batch that never had any keeps its empty tensors."""
        if len(images) < 2:
            return images[0].tensors if images else {} if self.images else self.given
        return {name: torch.cat([one.tensors[name] for one in images]) for name in images[0].tensors}


def prefix_keys(model: LanguageModel, ids: Tensor, mask: Tensor, inputs: Mapping[str, Tensor]) -> PrefixKeys:
    """`ids` and `mask` are [rows, width]. Raises Unsupported where tokens and images cannot be matched."""
    types = {name: inputs[name] for name in sorted(TOKEN_TYPES) if inputs.get(name) is not None}
    if any(value.shape != ids.shape for value in types.values()):
        raise Unsupported("its token types have another shape than its tokens")
    tables = [table.to(ids.device, torch.int64) for table in (ids, mask, *types.values())]
    keys, attended, *on_host = torch.stack(tables).cpu().numpy()
    shown = split(inputs)
    # The probe cannot see this: it turns training off, and a norm then uses its stored statistics.
    if shown and any(isinstance(m, _BatchNorm) and m.training for m in structure.of(model).modules.values()):
        raise Unsupported("its batch norms make each image's features depend on the other images")
    image_token = _image_token(model.config) if shown else -1
    in_image = keys == image_token
    if (in_image & (attended == 0)).any():
        raise Unsupported("an image is masked")
    marked = {name: table * attended for name, table in zip(types, on_host, strict=True)}
    if any(table.any() and not np.array_equal(table, in_image) for table in marked.values()):
        raise Unsupported("its token types mark other tokens than those of its images")

    distinct: list[Image] = []
    starts, lengths, keys_by_image = [FIRST_IMAGE_KEY], _lengths(shown, in_image), {}
    for number, first in enumerate(firsts := first_equals(shown)):
        if lengths[number] != lengths[first]:
            raise Unsupported("equal images differ in their number of tokens")
        if number == first:
            keys_by_image[first] = np.arange(starts[-1], starts[-1] + lengths[number])
            distinct.append(shown[number])
            starts.append(starts[-1] + lengths[number])
    if shown:
        keys[in_image] = np.concatenate([keys_by_image[first] for first in firsts])
    given = {name: inputs[name] for name in sorted(IMAGE_INPUTS) if inputs.get(name) is not None}
    window = (info.of(model) or info.ModelInfo()).sliding_window
    return PrefixKeys(
        keys,
        distinct,
        np.array(starts),
        image_token,
        marks_images={name: bool(table.any()) for name, table in marked.items()},
        given={} if len(distinct) < len(shown) else given,
        has_several=len(shown) > int(in_image.any(1).sum()),
        has_adjacent=len(_runs(in_image)) < len(shown),
        exceeds_window=window is not None and max(lengths, default=0) > window,
        pixels=inputs.get(PIXELS),
    )


def split(inputs: Mapping[str, Tensor]) -> list[Image]:
    """A processor's tensors, image by image."""
    tensors = {name: value for name, value in inputs.items() if name in IMAGE_INPUTS and value is not None}
    if not tensors:
        return []
    if PIXELS not in tensors or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise Unsupported("its images are not given as tensors of pixels")
    pixels = tensors.pop(PIXELS)
    grids = [tuple(grid) for grid in tensors[GRID].tolist()] if GRID in tensors else [()] * len(pixels)
    sizes = [torch.Size(grid).numel() for grid in grids]
    if sum(sizes) != len(pixels) or any(len(value) != len(grids) for value in tensors.values()):
        raise Unsupported("its images' tensors do not have one entry for each image")
    return [
        Image({PIXELS: own} | {name: value[number : number + 1] for name, value in tensors.items()}, grid)
        for number, (own, grid) in enumerate(zip(pixels.split(sizes), grids, strict=True))
    ]


def first_equals(images: Sequence[Image]) -> list[int]:
    """For each image, the first one that equals it. Checksums say which to compare. Two host syncs in all."""
    firsts = list(range(len(images)))
    if len(images) < 2:
        return firsts
    seen: dict[Hashable, int] = {}
    pairs = [(seen.setdefault(total, number), number) for number, total in enumerate(_checksums(images))]
    if pairs := [(first, number) for first, number in pairs if first != number]:
        verdicts = torch.stack([_equal(images[a], images[b]) for a, b in pairs]).tolist()
        for first, number in itertools.compress(pairs, verdicts):
            firsts[number] = first
    return firsts


def _checksums(images: Sequence[Image]) -> list[Hashable]:
    """Shapes, and each tensor's bits summed with random weights. Integers add up alike in any order."""
    device, tensors = images[0].pixels.device, [value for one in images for value in one.tensors.values()]
    weights = torch.empty(max(map(torch.numel, tensors)), dtype=torch.int64, device=device)
    weights.random_(generator=torch.Generator(device).manual_seed(0))
    bits = (value.to(device).flatten().view(_INTEGERS[value.itemsize]) for value in tensors)
    sums = iter(torch.stack([(own * weights[: len(own)]).sum() for own in bits]).tolist())
    return [tuple((name, x.shape, next(sums)) for name, x in one.tensors.items()) for one in images]


def _equal(one: Image, other: Image) -> Tensor:
    verdicts = [(value == other.tensors[name]).all() for name, value in one.tensors.items()]
    return torch.stack([verdict.to(one.pixels.device) for verdict in verdicts]).all()


def _image_token(config: Config) -> int:
    for name in ("image_token_id", "image_token_index"):
        if isinstance(token := getattr(config, name, None), int):
            return token
    raise Unsupported("its config names no image token")


def _runs(in_image: np.ndarray) -> np.ndarray:
    """The length of each unbroken run, row after row."""
    edges = np.flatnonzero(np.diff(in_image, prepend=False, append=False))
    return edges[1::2] - edges[::2]


def _lengths(shown: Sequence[Image], in_image: np.ndarray) -> list[int]:
    """An image is one run of tokens, or else its share of the tokens is its share of the pixels."""
    if len(runs := _runs(in_image)) == len(shown):
        return runs.tolist()
    pixels = np.array([image.pixels.numel() for image in shown])
    lengths, rest = np.divmod(pixels * runs.sum(), pixels.sum())
    fills_rows = np.isin(in_image.sum(1).cumsum(), [0, *lengths.cumsum()]).all()
    is_padded = any(len(one.tensors) > 1 for one in shown) and not shown[0].grid  # more tensors describe it
    if rest.any() or not lengths.all() or not fills_rows or is_padded:
        raise Unsupported("its images cannot be told apart among its tokens")
    return lengths.tolist()
