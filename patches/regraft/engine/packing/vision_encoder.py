"""Run the vision encoder once for each distinct image of a packed pass, and count its positions."""

import copy
import functools
import inspect
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from regraft.core.changes import overriding
from regraft.engine.errors import Unsupported
from regraft.engine.model.protocols import LanguageModel
from regraft.engine.model.wrappers import part_with
from regraft.engine.packing.gather import Gather, pad_rows
from regraft.engine.packing.images import GRID, PrefixKeys
from regraft.engine.packing.prefix_tree import Layout

ENCODE, _MROPE = "get_image_features", "get_rope_index"


@contextmanager
def encoding_once(
    model: LanguageModel, prefix_keys: PrefixKeys, keys: np.ndarray, always: bool
) -> Iterator[dict[str, Tensor]]:
    """The images' inputs for a pass over these keys. In the block, each token gets its image's feature.

    With `always` the encoder runs even if no token needs it, as it would for the whole batch: its weights
    then get a gradient of zeros, and sharded ones are gathered on every rank.
    """
    owners, starts = prefix_keys.image_of(keys), prefix_keys.starts
    keys, owners = keys[owners >= 0], owners[owners >= 0]
    if not prefix_keys.images or not (len(owners) or always):
        yield prefix_keys.inputs_for([])
        return
    if (encoder := part_with(model, ENCODE)) is None:
        raise Unsupported(f"it has no {ENCODE}")
    used = np.unique(owners) if len(owners) else np.zeros(1, np.int64)
    lengths, own = np.diff(starts)[used], getattr(encoder, ENCODE)
    sources = (lengths.cumsum() - lengths)[np.searchsorted(used, owners)] + keys - starts[owners]
    spread = _Spread(sources, int(lengths.sum()), model.config.get_text_config().hidden_size)

    def encode(*args: object, **kwargs: object) -> object:
        result = spread(own(*args, **kwargs))
        if not spread.has_found_features:
            raise Unsupported("its images' features are not one for each of their tokens")
        return result

    with overriding(encoder, ENCODE, encode):
        given = prefix_keys.given if len(used) == len(prefix_keys.images) else None  # needs no copy
        yield given or prefix_keys.inputs_for([prefix_keys.images[number] for number in used])


class _Spread:
    """Families return features as a tensor or one for each image, alone or within other results."""

    def __init__(self, sources: np.ndarray, tokens: int, width: int) -> None:
        self.has_found_features = False
        self._sources, self._tokens, self._width = sources, tokens, width
        self._gather_on = functools.cache(lambda device: Gather.of(sources[None], None, tokens, device))

    def __call__(self, value: object) -> object:
        if isinstance(value, Tensor) and self._are_features([value]):
            return self._spread([value])[(None,) * (value.ndim - 2)]
        if isinstance(value, list | tuple):
            return type(value)([self._spread(value)] if self._are_features(value) else map(self, value))
        if isinstance(value, MutableMapping):
            value = copy.copy(value)
            for name in list(value):
                value[name] = self(value[name])
        return value

    def _are_features(self, parts: Sequence) -> bool:
        if not all(isinstance(part, Tensor) and part.shape[-1:] == (self._width,) for part in parts):
            return False
        return sum(part.numel() for part in parts) == self._tokens * self._width

    def _spread(self, parts: Sequence[Tensor]) -> Tensor:
        self.has_found_features, flat = True, [part.reshape(-1, self._width) for part in parts]
        features = flat[0] if len(flat) == 1 else torch.cat(flat)
        if np.array_equal(self._sources, np.arange(len(self._sources))):
            return features[: len(self._sources)]
        return self._gather_on(features.device)(features[None, None])[0][0, 0]


def has_mrope(model: LanguageModel) -> bool:
    """Whether its rotary positions have an axis each for time, height and width."""
    return part_with(model, _MROPE) is not None


def mrope_positions(model: LanguageModel, prefix_keys: PrefixKeys, layout: Layout) -> np.ndarray:
    """[axes, packed tokens]. The model counts them on the host: it reads each token's type, one at a time."""
    keys, real = pad_rows([row.tokens for row in layout.rows], left=False)
    keys = keys * real
    tables = {"input_ids": prefix_keys.token_ids(keys), "attention_mask": real} | prefix_keys.token_types(
        keys
    )
    if grids := [image.grid for image in prefix_keys.images_in(keys)]:
        tables[GRID] = np.array(grids)
    count = getattr(part_with(model, _MROPE), _MROPE)
    wanted = inspect.signature(count).parameters
    by_row = count(**{name: torch.from_numpy(x).long() for name, x in tables.items() if name in wanted})[0]
    by_key = np.empty((len(by_row), layout.key_count), np.int64)
    by_key[:, np.concatenate(layout.paths)] = by_row.numpy()[:, real]
    return by_key[:, : len(layout.tokens)]
