"""Rotary positions with an axis each for time, height and width, as the model itself counts them."""

import inspect
from typing import Any

import numpy as np
import torch

from regraft.engine import models
from regraft.engine.attention.gathering import padded
from regraft.engine.media.pictures import GRID
from regraft.engine.media.spelling import Spelling
from regraft.engine.packing.layout import Layout

_COUNT = "get_rope_index"


def has_axes(model: Any) -> bool:
    return models.holder_of(model, _COUNT) is not None


def by_axis(model: Any, spelling: Spelling, layout: Layout) -> np.ndarray:
    """[axes, packed tokens]. The model counts on the host: it reads every token's type, one at a time."""
    letters, real = padded([row.tokens for row in layout.rows], left=False)
    letters = letters * real
    tables = {"input_ids": spelling.ids(letters), "attention_mask": real, **spelling.token_types(letters)}
    if grids := [picture.grid for picture in spelling.shown(letters)]:
        tables[GRID] = np.array(grids)
    count = getattr(models.holder_of(model, _COUNT), _COUNT)
    wanted = inspect.signature(count).parameters
    by_row = count(**{name: torch.from_numpy(x).long() for name, x in tables.items() if name in wanted})[0]
    by_key = np.empty((len(by_row), len(layout.tokens) + len(layout.borrowed)), np.int64)
    by_key[:, np.concatenate(layout.paths)] = by_row.numpy()[:, real]
    return by_key[:, : len(layout.tokens)]
