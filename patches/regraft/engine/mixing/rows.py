"""A layout's tokens as padded rows, and back."""

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention.gathering import Copies
from regraft.engine.packing.layout import Layout
from regraft.engine.unsupported import require_shape


class Rows:
    """Each row starts in the column of its first position, so left padding is there only where it counts.

    A row that another one contains is left out.
    """

    def __init__(self, layout: Layout, device: torch.device, least: int = 1) -> None:
        """Left-padded rows are repeated until there are `least` of them."""
        paths = [layout.path(end) for end in layout.segments if end.seen_until == end.stop]
        if layout.positions[paths[0][0]] and len(paths) < least:
            paths *= least
        starts = [int(layout.positions[path[0]]) for path in paths]
        width = max(start + len(path) for start, path in zip(starts, paths, strict=True))
        sources, real = np.zeros((len(paths), width), np.int64), np.zeros((len(paths), width), bool)
        for row, (start, path) in enumerate(zip(starts, paths, strict=True)):
            sources[row, start : start + len(path)], real[row, start : start + len(path)] = path, True
        self.tokens, self.shape = len(layout.tokens), sources.shape
        self.mask = devices.upload(real.astype(np.int64), device) if any(starts) else None
        self._copies = Copies.of(sources, real, self.tokens, device)
        back = np.empty(self.tokens, np.int64)
        back[sources[real]] = np.flatnonzero(real)
        self._back = devices.upload(back, device)

    def spread(self, packed: Tensor) -> Tensor:
        """[1, tokens, ...] as [rows, width, ...]."""
        require_shape(packed.shape[:2], (1, self.tokens))
        (rows,) = self._copies(packed.reshape(1, 1, self.tokens, -1))
        return rows.reshape(*self.shape, *packed.shape[2:])

    def collect(self, rows: Tensor) -> Tensor:
        """[rows, width, ...] as [1, tokens, ...]. A token's copies are equal, so one stands for all."""
        require_shape(rows.shape[:2], self.shape)
        return rows.flatten(0, 1).index_select(0, self._back)[None]
