"""What a packed pass needs beyond its text: ids, positions, token types, pictures and attention in them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention.packed import PackedAttention
from regraft.engine.attention.two_way import TwoWay, TwoWayRule
from regraft.engine.media import features, positions
from regraft.engine.media.spelling import Spelling


@dataclass(frozen=True)
class Treatment:
    """What the probe has found a model to do with one kind of batch."""

    kind: Hashable
    has_axes: bool = False  # positions in a picture have a height and a width
    two_way: TwoWayRule | None = None


@contextmanager
def inputs(
    model: Any,
    spelling: Spelling,
    treatment: Treatment,
    attention: PackedAttention,
    device: torch.device,
    always_encodes: bool,
) -> Iterator[dict[str, Tensor]]:
    """For a layout of the spelling's letters, valid inside the block. `attention` is told of the pictures."""
    layout = attention.layout
    letters, owners = layout.tokens, spelling.owners(layout.tokens)
    if treatment.two_way and (owners >= 0).any():
        after = np.where(owners >= 0, spelling.starts[owners + 1] - 1 - letters, -1)
        attention.two_way = TwoWay(layout, letters - spelling.starts[owners], after, treatment.two_way)
    tables = {
        "input_ids": spelling.ids(letters),
        "position_ids": positions.by_axis(model, spelling, layout)
        if treatment.has_axes
        else layout.positions,
        **spelling.token_types(letters),
    }
    uploaded = devices.upload_all(device, *(table[..., None, :] for table in tables.values()))
    with features.once_each(model, spelling, letters, always_encodes) as images:
        yield dict(zip(tables, uploaded, strict=True)) | images
