"""Encode each picture of a packed pass once, and hand its features to every token that shows it."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.core.changes import overriding
from regraft.engine import models
from regraft.engine.attention.gathering import Copies
from regraft.engine.media import pictures
from regraft.engine.media.spelling import Spelling
from regraft.engine.unsupported import Unsupported

_ENCODE = "get_image_features"


@contextmanager
def once_each(
    model: Any, spelling: Spelling, letters: np.ndarray, always: bool
) -> Iterator[dict[str, Tensor]]:
    """The images' inputs for a pass over these letters, valid inside the block.

    With `always` the tower runs even if no token needs it, as it would for the whole batch: its weights then
    get a gradient of zeros, and sharded ones are gathered on every rank.
    """
    owners = spelling.owners(letters)
    letters, owners = letters[owners >= 0], owners[owners >= 0]
    if not spelling.pictures or not (len(owners) or always):
        yield spelling.empty
        return
    encoder = models.holder_of(model, _ENCODE)
    if encoder is None:
        raise Unsupported(f"it has no {_ENCODE}")
    used = np.unique(owners) if len(owners) else np.zeros(1, np.int64)
    lengths = np.diff(spelling.starts)[used]
    places = (lengths.cumsum() - lengths)[np.searchsorted(used, owners)] + letters - spelling.starts[owners]
    spread = _Spread(places, int(lengths.sum()), model.config.get_text_config().hidden_size)
    with overriding(encoder, _ENCODE, functools.partial(_encoded, getattr(encoder, _ENCODE), spread)):
        whole = spelling.whole if len(used) == len(spelling.pictures) else None  # needs no copy
        yield whole or pictures.joined([spelling.pictures[owner] for owner in used])


def _encoded(encode: Callable[..., Any], spread: "_Spread", *args: Any, **kwargs: Any) -> Any:
    found = encode(*args, **kwargs)
    result = spread(found)
    if not spread.found:
        raise Unsupported("its pictures' features are not one for each of their tokens")
    return result


class _Spread:
    """Families return features as a tensor or one for each picture, alone or within other results."""

    def __init__(self, places: np.ndarray, tokens: int, width: int) -> None:
        self.found = False
        self._places, self._tokens, self._width = places, tokens, width
        self._copies_on = functools.cache(lambda device: Copies.of(places[None], None, tokens, device))

    def __call__(self, value: Any) -> Any:
        if self._are_features([value]):
            return self._spread([value])[(None,) * (value.ndim - 2)]
        if isinstance(value, list | tuple):
            return type(value)([self._spread(value)] if self._are_features(value) else map(self, value))
        if isinstance(value, Mapping):
            value = copy.copy(value)
            for name in list(value):
                value[name] = self(value[name])
        return value

    def _are_features(self, parts: Any) -> bool:
        if not all(isinstance(part, Tensor) and part.shape[-1:] == (self._width,) for part in parts):
            return False
        return sum(part.numel() for part in parts) == self._tokens * self._width

    def _spread(self, parts: Any) -> Tensor:
        self.found = True
        flat = [part.reshape(-1, self._width) for part in parts]
        features = flat[0] if len(flat) == 1 else torch.cat(flat)
        if np.array_equal(self._places, np.arange(len(self._places))):
            return features[: len(self._places)]
        return self._copies_on(features.device)(features[None, None])[0][0, 0]
