"""Spell a batch so that two tokens are equal only if the model embeds them alike.

Every picture's tokens have one id. Here each token of each distinct picture gets a letter of its own, so rows
share a prefix only as far as their pictures are the same, and a letter tells which feature belongs there.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from regraft.engine import structure, traits
from regraft.engine.media import pictures
from regraft.engine.media.pictures import Picture
from regraft.engine.unsupported import Unsupported

TOKEN_TYPES = frozenset({"token_type_ids", "mm_token_type_ids"})
NAMES = pictures.NAMES | TOKEN_TYPES
FIRST_LETTER = 2**30  # above any vocabulary


@dataclass(frozen=True, eq=False)
class Spelling:
    letters: np.ndarray  # [rows, width]
    pictures: list[Picture]  # the distinct ones
    starts: np.ndarray  # each one's first letter, and then the letter after the last
    image_token: int
    marks: dict[str, bool]  # for each input of token types: whether it is 1 in pictures, or 0 throughout
    whole: dict[str, Tensor]  # the images' tensors as given, if they hold just the distinct pictures, or none
    several: bool  # some row has more than one picture
    touching: bool  # one picture follows another at once
    exceeds_window: bool  # a picture is longer than the model's sliding window
    source: Any  # the pixels. Batches with the same ones have the same letters

    @property
    def empty(self) -> dict[str, Tensor]:
        """The images' tensors of a batch that has none."""
        return {} if self.pictures else self.whole

    @property
    def kind(self) -> Hashable:
        """A model treats batches of one kind in one way."""
        names = frozenset(self.pictures[0].tensors if self.pictures else self.empty)
        return names, tuple(self.marks.items()), bool(self.pictures), self.several, self.exceeds_window

    def ids(self, letters: np.ndarray) -> np.ndarray:
        return np.where(letters >= FIRST_LETTER, self.image_token, letters)

    def token_types(self, letters: np.ndarray) -> dict[str, np.ndarray]:
        in_picture = (letters >= FIRST_LETTER).astype(np.int64)
        return {name: in_picture * marks for name, marks in self.marks.items()}

    def owners(self, letters: np.ndarray) -> np.ndarray:
        """Which picture each of these letters belongs to; -1 for text."""
        return np.searchsorted(self.starts, letters, side="right") - 1

    def shown(self, letters: np.ndarray) -> list[Picture]:
        """The pictures in these rows, in their order."""
        return [self.pictures[owner] for owner in self.owners(letters[np.isin(letters, self.starts)])]


def read(
    model: Any, ids: Tensor, mask: Tensor, inputs: Mapping[str, Any], *more: Mapping[str, Any]
) -> Spelling:
    """`inputs` are the model's. `more` hold the pictures of later rows, which so need not be copied.

    Raises Unsupported where tokens and pictures cannot be matched.
    """
    types = {name: inputs[name] for name in sorted(TOKEN_TYPES) if inputs.get(name) is not None}
    if any(value.shape != ids.shape for value in types.values()):
        raise Unsupported("its token types have another shape than its tokens")
    tables = [table.to(ids.device, torch.int64) for table in (ids, mask, *types.values())]
    letters, attended, *on_host = torch.stack(tables).cpu().numpy()
    shown = [picture for part in (inputs, *more) for picture in pictures.split(part)]
    if shown and _norms_by_batch(model):
        raise Unsupported("its batch norms make each picture's features depend on the other pictures")
    image_token = _image_token(model.config) if shown else -1
    in_picture = letters == image_token
    if (in_picture & (attended == 0)).any():
        raise Unsupported("a picture is masked")
    marks = {name: bool((table * attended).any()) for name, table in zip(types, on_host, strict=True)}
    if not all(
        np.array_equal(t * attended, in_picture * m) for t, m in zip(on_host, marks.values(), strict=True)
    ):
        raise Unsupported("its token types mark other tokens than those of its pictures")

    distinct: list[Picture] = []
    starts, longest, runs = [FIRST_LETTER], 0, _runs(in_picture)
    if shown:
        lengths, firsts, spelt = _lengths(shown, in_picture), pictures.first_equals(shown), {}
        for place, first in enumerate(firsts):
            if lengths[place] != lengths[first]:
                raise Unsupported("equal pictures differ in their number of tokens")
            if place == first:
                spelt[first] = np.arange(starts[-1], starts[-1] + lengths[place])
                distinct.append(shown[place])
                starts.append(starts[-1] + lengths[place])
        letters[in_picture] = np.concatenate([spelt[first] for first in firsts])
        longest = max(lengths)
    given = {name: inputs[name] for name in sorted(pictures.NAMES) if inputs.get(name) is not None}
    known = traits.of(model)
    return Spelling(
        letters,
        distinct,
        np.array(starts),
        image_token,
        marks,
        whole={} if len(distinct) < len(shown) or (shown and more) else given,
        several=len(shown) > int(in_picture.any(1).sum()),
        touching=len(runs) < len(shown),
        exceeds_window=known is not None and known.window is not None and longest > known.window,
        source=inputs.get(pictures.PIXELS),
    )


def _norms_by_batch(model: Any) -> bool:
    """The probe cannot see this: it turns training off, and a norm then uses its stored statistics."""
    return any(
        isinstance(part, _BatchNorm) and part.training for part in structure.of(model).modules.values()
    )


def _image_token(config: Any) -> int:
    for name in ("image_token_id", "image_token_index"):
        if isinstance(token := getattr(config, name, None), int):
            return token
    raise Unsupported("its configuration names no image token")


def _runs(in_picture: np.ndarray) -> np.ndarray:
    """The length of each unbroken run, row after row."""
    edges = np.flatnonzero(np.diff(in_picture, prepend=False, append=False))
    return edges[1::2] - edges[::2]


def _lengths(shown: Sequence[Picture], in_picture: np.ndarray) -> list[int]:
    """A picture is one run of tokens, or else its share of the tokens is its share of the pixels."""
    if len(runs := _runs(in_picture)) == len(shown):
        return runs.tolist()
    pixels = np.array([picture.pixels.numel() for picture in shown])
    lengths, rest = np.divmod(pixels * runs.sum(), pixels.sum())
    fills_rows = np.isin(in_picture.sum(1).cumsum(), [0, *lengths.cumsum()]).all()
    # Where more tensors describe a picture, its pixels are padded.
    others = [value for one in shown for name, value in one.tensors.items() if name != pictures.PIXELS]
    if rest.any() or not lengths.all() or not fills_rows or (others and not shown[0].grid):
        raise Unsupported("its pictures cannot be told apart among its tokens")
    return lengths.tolist()
