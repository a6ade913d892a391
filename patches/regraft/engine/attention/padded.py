"""Packed attention for any backend that takes a dense mask: as padded segments, or as one masked call."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.engine.attention.dispatch import Backend
from regraft.engine.device import compute_dtype, upload, without_cudnn_attention
from regraft.engine.packing.gather import Gather, Padded, pad_rows
from regraft.engine.packing.prefix_tree import Layout

ON_SEGMENTS = "attention runs on padded segments"
QUERIES_PER_CALL = 512  # bounds a mask, and eager attention's scores, to this many times the keys
FEW_PAIRS = 256**2
ALIGNMENT = 16  # keys; unless each row of a mask starts on such a boundary, SDPA copies it in each layer
_PAIRS_PER_KEY = 64  # copying a key and its value costs about as much as so many scores
_PAIRS_PER_CALL = 2 * FEW_PAIRS  # and one more call, in a pass that waits for the host

Masks = dict[tuple[int | None, torch.dtype], Tensor]  # by sliding window and type


def causal(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]: which pairs attend, where the queries are the last of the keys."""
    allowed = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return allowed if window is None else allowed.triu_(keys - queries - window + 1)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Zero where allowed, and the lowest number elsewhere. Every dense backend understands it."""
    *rows, keys = allowed.shape
    mask = allowed.new_full((*rows, keys + -keys % ALIGNMENT), torch.finfo(dtype).min, dtype=dtype)
    return mask[..., :keys].masked_fill_(allowed, 0)


class OneMask:
    """For a small batch: one call with a mask over all its tokens, and no copied key."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._masks: Masks = {}

    @staticmethod
    def suits(layout: Layout) -> bool:
        """Whether the mask is small, or no larger than the one of stock's padded rows."""
        queries, most = len(layout.tokens), max(FEW_PAIRS, len(layout.rows) * layout.longest**2)
        return queries <= QUERIES_PER_CALL and queries * layout.key_count <= most

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if (kind := (window, compute_dtype(q))) not in self._masks:
            first, until, depth = self._layout.visibility()
            queries = np.arange(len(self._layout.tokens))[:, None]
            seen = (first <= queries) & (queries < until)
            if window is not None:
                seen &= depth[queries] < depth + window
            self._masks[kind] = additive_mask(upload(seen[None, None], self._device), kind[1])
        with without_cudnn_attention():
            return backend(q, k, v, self._masks[kind])


class PaddedSegments:
    """A few padded batches. Shared segments are apart from the ends of rows, and long ones from short."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._buckets, back, offset = [], np.empty(len(layout.tokens), np.int64), 0
        for is_shared in (True, False):
            segments = [s for s in layout.computed_segments if (s.seen_until > s.stop) == is_shared]
            paths = [layout.path(segment) for segment in segments]
            for group in of_like_size(np.array([*map(len, segments)]), np.array([*map(len, paths)])):
                queries, real = pad_rows(
                    [np.arange(segments[i].start, segments[i].stop) for i in group], left=True
                )
                keys = pad_rows([paths[i] for i in group], left=True)
                back[queries[real]] = offset + np.flatnonzero(real)
                offset += queries.size
                self._buckets.append(_Bucket(layout, (queries, real), keys, device))
        self._back = upload(back, device)

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        parts = [bucket(backend, q, k, v, window).flatten(0, 1) for bucket in self._buckets]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, self._back)[None]


def of_like_size(queries: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Group the numbers of segments with so many queries and keys. A group is cut where that saves enough.

    The number of groups grows with the logarithm of the range of lengths, and not with the segments.
    """

    def costs(order: np.ndarray) -> np.ndarray:
        """Of the first one, the first two and so on, as one padded batch."""
        most_queries, most_keys = (np.maximum.accumulate(lengths[order]) for lengths in (queries, keys))
        return np.arange(1, len(order) + 1) * (most_queries + _PAIRS_PER_KEY) * most_keys

    def cut(order: np.ndarray) -> list[np.ndarray]:
        first, rest = costs(order), costs(order[::-1])[::-1]
        saved = first[-1] - first[:-1] - rest[1:]
        if saved.max(initial=0) < max(_PAIRS_PER_CALL, first[-1] / 3):
            return [np.sort(order)]
        return [group for part in np.split(order, [saved.argmax() + 1]) for group in cut(part)]

    return cut(np.argsort((queries + _PAIRS_PER_KEY) * keys, kind="stable")) if len(keys) else []


class _Bucket:
    """Segments aligned at their ends, each with all the keys of its path."""

    def __init__(self, layout: Layout, queries: Padded, keys: Padded, device: torch.device) -> None:
        self._queries = Gather.of(*queries, len(layout.tokens), device)
        self._keys = Gather.of(*keys, layout.key_count, device)
        self._real = upload(keys[1], device)
        self._masks: Masks = {}

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        (q,), (k, v) = self._queries(q), self._keys(k, v)
        dtype, queries, keys = compute_dtype(q), q.shape[2], k.shape[2]
        if queries <= QUERIES_PER_CALL:
            if (window, dtype) not in self._masks:
                self._masks[window, dtype] = self._mask(queries, slice(0, keys), window, dtype)
            with without_cudnn_attention():
                return backend(q, k, v, self._masks[window, dtype])

        def attend(part: Tensor, k: Tensor, v: Tensor, seen: slice) -> Tensor:
            mask = self._mask(part.shape[2], seen, window, dtype)
            with without_cudnn_attention():
                return backend(part, k[:, :, seen], v[:, :, seen], mask)

        # Kept for the backward pass, the parts' masks would add up to the square of the length.
        parts, first = [], keys - queries
        for part in q.split(QUERIES_PER_CALL, dim=2):
            seen = slice(0 if window is None else max(0, first - window + 1), first + part.shape[2])
            parts.append(checkpoint(attend, part, k, v, seen, use_reentrant=False))
            first = seen.stop
        return torch.cat(parts, dim=1)

    def _mask(self, queries: int, seen: slice, window: int | None, dtype: torch.dtype) -> Tensor:
        real = self._real[:, None, None, seen]
        itself = causal(queries, real.shape[-1], 1, real.device)  # so that padding has something to see
        return additive_mask(causal(queries, real.shape[-1], window, real.device) & real | itself, dtype)
