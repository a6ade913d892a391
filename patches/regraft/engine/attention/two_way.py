"""Let the tokens of a picture see each other, as Gemma 3's do. Their causal results are replaced."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.engine import devices
from regraft.engine.attention import blocks, flex, masks
from regraft.engine.attention.gathering import Copies, own_segments, padded
from regraft.engine.attention.routing import Backend
from regraft.engine.packing.layout import Layout

# Above this share of the padded tokens, packing frees too little to keep a second result and a second mask.
_TIGHT = 0.8


@dataclass(frozen=True)
class TwoWayRule:
    """Families and releases differ in these. The probe finds which holds."""

    beyond_window: bool = False  # a sliding window hides no token of the same picture
    only_with_window: bool = False  # the other layers are causal


class TwoWay:
    """One padded row for each segment with pictures: their tokens, and the keys up to the last of them."""

    def __init__(self, layout: Layout, before: np.ndarray, after: np.ndarray, rule: TwoWayRule) -> None:
        """For each packed token, how many of its picture come `before` and `after` it; -1 for text."""
        queries, keys, depths = [], [], []
        for segment in own_segments(layout):
            if len(inside := np.flatnonzero(after[segment.start : segment.stop] >= 0)):
                path = layout.path(segment)
                queries.append(segment.start + inside)
                depths.append(len(path) - len(segment) + inside)
                keys.append(path[: depths[-1][-1] + 1])
        self._queries, self._keys = padded(queries, left=False), padded(keys, left=False)
        depth, places = padded(depths, left=False)[0], self._queries[0]
        self._bounds = np.stack([depth - before[places], depth, depth + after[places]])[:, :, None, :, None]
        self._layout, self._rule = layout, rule
        self._is_tight = len(layout.tokens) > _TIGHT * len(layout.rows) * layout.longest
        self._is_read = bool((after[layout.reads] >= 0).any())
        self._prepared: dict[torch.device, tuple[Copies, Copies, list[Tensor]]] = {}
        self._masks: dict[tuple[int | None, torch.dtype, torch.device], Tensor] = {}

    def applies(self, window: int | None, only_reads: bool) -> bool:
        return (window is not None or not self._rule.only_with_window) and (self._is_read or not only_reads)

    def __call__(
        self,
        backend: Backend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        causal: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        queries, keys, (sources, bounds) = self._on(query.device)
        if backend.name == flex.NAME:
            backend = blocks.with_dense_masks(backend)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            (query,), (key, value) = queries(query), keys(key, value)
            with devices.without_cudnn_attention():
                return backend(query, key, value, self._mask(bounds, window, masks.compute_dtype(query)))

        # Kept for the backward pass beside the causal call's tensors, these would be more than stock keeps.
        rows = checkpoint(attend, query, key, value, use_reentrant=False)
        text = (
            checkpoint(causal, query, key, value, use_reentrant=False)
            if self._is_tight
            else causal(query, key, value)
        )
        # Unlike `index_copy`, these two keep neither part for the backward pass.
        return torch.cat([text, rows.flatten(0, 1)[None].to(text.dtype)], dim=1).index_select(1, sources)

    def _on(self, device: torch.device) -> tuple[Copies, Copies, list[Tensor]]:
        if device not in self._prepared:
            (places, real), tokens = self._queries, len(self._layout.tokens)
            sources = np.arange(tokens)  # among the causal results, followed by the rows'
            sources[places[real]] = tokens + np.flatnonzero(real)
            self._prepared[device] = (
                Copies.of(places, real, tokens, device),
                Copies.of(*self._keys, tokens + len(self._layout.borrowed), device),
                devices.upload_all(device, sources, self._bounds),
            )
        return self._prepared[device]

    def _mask(self, bounds: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        kind = window, dtype, bounds.device
        if (mask := self._masks.get(kind)) is None:
            mask = masks.aligned(self._visible(bounds, window), dtype)
            if not self._is_tight:
                self._masks[kind] = mask
        return mask

    def _visible(self, bounds: Tensor, window: int | None) -> Tensor:
        """[rows, 1, queries, keys]."""
        first, own, last = bounds
        keys = torch.arange(self._keys[0].shape[1], device=bounds.device)
        if window is None:
            return keys <= last
        nearest = own - window + 1
        return (keys <= last) & (keys >= (nearest.minimum(first) if self._rule.beyond_window else nearest))
