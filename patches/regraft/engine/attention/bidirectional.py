"""Let the tokens of an image see each other, as Gemma's do. Their causal results are replaced."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.engine.attention import flex
from regraft.engine.attention.dispatch import Backend
from regraft.engine.attention.padded import additive_mask
from regraft.engine.device import compute_dtype, upload_all, without_cudnn_attention
from regraft.engine.packing.gather import Gather, pad_rows
from regraft.engine.packing.images import PrefixKeys
from regraft.engine.packing.prefix_tree import Layout

# Above this share of the padded tokens, packing frees too little to keep a second result and a second mask.
_TIGHT = 0.8


@dataclass(frozen=True)
class BidirectionalRule:
    """Families and releases differ in these. The probe finds which holds."""

    beyond_window: bool = False  # a sliding window hides no token of the same image
    only_with_window: bool = False  # the other layers are causal


class Bidirectional:
    """One padded row for each segment with images: their tokens, and the keys up to the last of them."""

    def __init__(self, layout: Layout, prefix_keys: PrefixKeys, rule: BidirectionalRule) -> None:
        owners = prefix_keys.image_of(layout.tokens)
        before = layout.tokens - prefix_keys.starts[owners]  # tokens of the same image
        after = prefix_keys.starts[owners + 1] - 1 - layout.tokens
        queries, keys, depths = [], [], []
        for segment in layout.computed_segments:
            if len(inside := np.flatnonzero(owners[segment.start : segment.stop] >= 0)):
                path = layout.path(segment)
                queries.append(segment.start + inside)
                depths.append(len(path) - len(segment) + inside)
                keys.append(path[: depths[-1][-1] + 1])
        (tokens, real), padded_keys = pad_rows(queries, left=False), pad_rows(keys, left=False)
        depth, count = pad_rows(depths, left=False)[0], len(layout.tokens)
        bounds = np.stack([depth - before[tokens], depth, depth + after[tokens]])[:, :, None, :, None]
        sources = np.arange(count)  # among the causal results, followed by the rows'
        sources[tokens[real]] = count + np.flatnonzero(real)

        @functools.cache
        def indices_on(device: torch.device) -> tuple[Gather, Gather, list[Tensor]]:
            queries = Gather.of(tokens, real, count, device)
            return (
                queries,
                Gather.of(*padded_keys, layout.key_count, device),
                upload_all(device, sources, bounds),
            )

        self._indices_on, self._rule = indices_on, rule
        self._is_tight = count > _TIGHT * len(layout.rows) * layout.longest
        self._has_outputs = bool((owners[layout.outputs] >= 0).any())
        self._masks: dict[tuple[int | None, torch.dtype, torch.device], Tensor] = {}

    def applies(self, window: int | None, only_outputs: bool) -> bool:
        is_causal_here = window is None and self._rule.only_with_window
        return not is_causal_here and (self._has_outputs or not only_outputs)

    def __call__(self, backend: Backend, window: int | None, causal: Callable, *qkv: Tensor) -> Tensor:
        """`causal` is the packed attention for text. The result is [1, tokens, heads, size]."""
        queries, keys, (sources, bounds) = self._indices_on(qkv[0].device)
        if backend.name == flex.NAME:
            backend = flex.with_dense_masks(backend)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            (q,), (k, v) = queries(q), keys(k, v)
            with without_cudnn_attention():
                return backend(q, k, v, self._mask(bounds, k.shape[2], window, compute_dtype(q)))

        # Kept for the backward pass beside the causal call's tensors, these would be more than stock keeps.
        rows = checkpoint(attend, *qkv, use_reentrant=False)
        text = checkpoint(causal, *qkv, use_reentrant=False) if self._is_tight else causal(*qkv)
        # Unlike `index_copy`, these two keep neither part for the backward pass.
        return torch.cat([text, rows.flatten(0, 1)[None].to(text.dtype)], dim=1).index_select(1, sources)

    def _mask(self, bounds: Tensor, width: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """[rows, 1, queries, keys]."""
        if (mask := self._masks.get((window, dtype, bounds.device))) is None:
            (first, own, last), keys = bounds, torch.arange(width, device=bounds.device)
            seen = keys <= last
            if window is not None:
                nearest = own - window + 1
                seen = seen & (keys >= (nearest.minimum(first) if self._rule.beyond_window else nearest))
            mask = additive_mask(seen, dtype)
            if not self._is_tight:
                self._masks[window, dtype, bounds.device] = mask
        return mask
