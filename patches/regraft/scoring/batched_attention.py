"""Packed attention in a number of operations that does not grow with the rows: the form for a GPU."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from regraft.scoring import masks
from regraft.scoring.packing import Layout, Segment
from regraft.scoring.routing import Backend


@dataclass
class _Bucket:
    """Segments as the rows of one batch, aligned at their ends."""

    queries: Tensor  # [segments, most queries]
    keys: Tensor  # [segments, most keys]
    real_keys: Tensor  # [segments, most keys]
    masks: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if (window, dtype) not in self.masks:
            queries, keys, device = self.queries.shape[1], self.keys.shape[1], self.keys.device
            itself = masks.visible(queries, keys, 1, device)  # so that padding has something to see
            allowed = masks.visible(queries, keys, window, device) & self.real_keys[:, None, None, :]
            self.masks[window, dtype] = masks.additive(allowed | itself, dtype)
        return self.masks[window, dtype]


class Batched:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._plans: dict[torch.device, tuple[list[_Bucket], Tensor]] = {}

    def __call__(
        self,
        backend: Backend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        only_reads: bool,
    ) -> Tensor:
        if query.device not in self._plans:
            self._plans[query.device] = self._plan(query.device)
        buckets, back = self._plans[query.device]
        parts = []
        for bucket in buckets:
            mask = bucket.mask(window, masks.compute_dtype(query))
            inputs = _gather(query, bucket.queries), _gather(key, bucket.keys), _gather(value, bucket.keys)
            parts.append(backend(*inputs, mask).flatten(0, 1))
        return torch.cat(parts).index_select(0, back)[None]

    def _plan(self, device: torch.device) -> tuple[list[_Bucket], Tensor]:
        """Two buckets, because prompts and completions differ in shape; and each token's place in them."""
        layout = self._layout
        own = [segment for segment in layout.segments if not segment.borrowed]
        groups: list[list[Segment]] = [
            [s for s in own if (s.seen_until > s.stop) == inner] for inner in (1, 0)
        ]
        buckets, back, offset = [], np.empty(len(layout.tokens), np.int64), 0
        for group in filter(None, groups):
            queries, real_queries = _align([np.arange(s.start, s.stop) for s in group])
            keys, real_keys = _align([layout.path(s) for s in group])
            back[queries[real_queries]] = offset + np.flatnonzero(real_queries)
            offset += queries.size
            buckets.append(_Bucket(*(torch.from_numpy(x).to(device) for x in (queries, keys, real_keys))))
        return buckets, torch.from_numpy(back).to(device)


def _align(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    width = lengths.max()
    padded = np.stack([np.pad(row, (width - len(row), 0), mode="edge") for row in rows])
    return padded, np.arange(width) >= width - lengths[:, None]


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, N, size] to [segments, heads, width, size]."""
    return (
        states[0].transpose(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
    )
