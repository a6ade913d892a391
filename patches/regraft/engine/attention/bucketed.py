"""Packed attention for a CUDA graph: a layout is filled up to fixed sizes, in static tables.

The filler tokens come last, and are copies of the first token. No real token attends to them, and their
outputs get a gradient of exactly zero.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention import selector
from regraft.engine.attention.dispatch import Attend, Backend, WindowRule
from regraft.engine.attention.padded import Masks, additive_mask
from regraft.engine.attention.varlen import Sequences, TorchFlash
from regraft.engine.device import compute_dtype, upload, without_cudnn_attention
from regraft.engine.graphs.host_syncs import NotCapturable
from regraft.engine.packing.gather import Gather
from regraft.engine.packing.prefix_tree import Layout

MOST_MASKED_TOKENS = 1024  # without a flash kernel, the work grows with their square
_TOKEN_MULTIPLE, _LEAST_LONGEST = 32, 128
_KERNEL = "flash attention on a filled layout"


class Bucket(NamedTuple):
    """The sizes of a layout, or the most that a graph takes."""

    tokens: int
    segments: int
    copies: int  # of shared keys, along the paths
    longest: int  # row

    @classmethod
    def of(cls, layout: Layout) -> "Bucket":
        keys = sum(len(layout.path(segment)) for segment in layout.segments)
        return cls(len(layout.tokens), len(layout.segments), keys - len(layout.tokens), layout.longest)

    def rounded(self, room: float) -> "Bucket":
        """A bucket that holds this one, with `room` times its tokens. The other sizes cost less to exceed."""
        copies = _next_size(2 * self.copies) if self.copies else 0
        longest = _next_size(max(2 * self.longest, _LEAST_LONGEST))
        tokens = _next_tokens(room * self.tokens)
        while True:
            segments = _next_size(2 * self.segments) + math.ceil((tokens + copies) / longest)
            if (bucket := Bucket(tokens, segments, copies, longest)).holds(self):
                return bucket
            tokens = _next_tokens(tokens + 1)

    def holds(self, other: "Bucket") -> bool:
        fillers = self.filler_segments(other)
        has_room = other.tokens + fillers <= self.tokens and other.segments + fillers <= self.segments
        return has_room and other.copies <= self.copies and other.longest <= self.longest

    def filler_segments(self, other: "Bucket") -> int:
        """They take the keys that are left over, and each needs a query."""
        return math.ceil((self.tokens + self.copies - other.tokens - other.copies) / self.longest)


def _next_tokens(least: float) -> int:
    """Four sizes to each doubling, since a filler token costs as much as a real one."""
    step = max(_TOKEN_MULTIPLE, 2 ** math.ceil(math.log2(least)) // 8)
    return step * math.ceil(least / step)


def _next_size(least: float) -> int:
    """From 1, 2, 3, 4, 6, 8, 12 and so on."""
    power = 2 ** math.ceil(math.log2(least))
    return power * 3 // 4 if power * 3 // 4 >= least else power


class Tables:
    """All that a pass reads of its layout, as views of one tensor."""

    def __init__(self, bucket: Bucket, device: torch.device) -> None:
        self.bucket, tokens, keys = bucket, bucket.tokens, bucket.tokens + bucket.copies
        sizes = [
            tokens,
            tokens,
            2 * tokens,
            2 * (bucket.segments + 1),
            *([keys, keys, tokens] * bool(bucket.copies)),
        ]
        self._all = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        input_ids, positions, visibility, ends, *gather = self._all.split(sizes)
        self.input_ids, self.positions = input_ids[None], positions[None]
        self._visibility, self._ends = visibility.view(2, -1), ends.view(2, -1)
        self._cu_seqlens = self._ends.int()
        along_paths = Gather((1, keys), *gather) if gather else None
        self.sequences = Sequences(list(self._cu_seqlens), [bucket.longest] * 2, along_paths)

    def load(self, layout: Layout) -> None:
        """The bucket must hold the layout."""
        bucket, own = self.bucket, Bucket.of(layout)
        filler, count = np.arange(own.tokens, bucket.tokens), bucket.filler_segments(own)
        surplus = np.arange(bucket.copies - own.copies) % bucket.tokens  # spread, so that no sum is long
        # Evenly, the longer parts of the one beside the shorter parts of the other.
        parts = (np.array_split(filler, count), np.array_split(surplus, count)[::-1]) if count else ([], [])
        paths = [*map(layout.path, layout.segments), *map(np.concatenate, zip(*parts, strict=True))]
        lengths = np.zeros((2, bucket.segments + 1), np.int64)  # the sequences that are left over are empty
        lengths[:, 1 : len(paths) + 1] = [*map(len, layout.segments), *map(len, parts[0])], [*map(len, paths)]
        _, until, depth = layout.visibility()
        tables = [
            *(np.append(table, table[:1].repeat(len(filler))) for table in (layout.tokens, layout.positions)),
            *(until, filler + 1, depth, np.zeros_like(filler), lengths.cumsum(1).ravel()),
            *(Gather.tables(np.concatenate(paths), None, bucket.tokens) if bucket.copies else ()),
        ]
        self._all.copy_(upload(np.concatenate(tables, dtype=np.int64), self._all.device))
        self._cu_seqlens.copy_(self._ends)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[1, 1, tokens, tokens]."""
        (until, depth), keys = self._visibility, torch.arange(self.bucket.tokens, device=self._all.device)
        seen = (keys <= keys[:, None]) & (keys[:, None] < until)
        if window is not None:
            seen &= depth[:, None] < depth + window
        return additive_mask(seen[None, None], dtype)


class BucketedAttention:
    """The attention handler for one run over the tables. What it derives from them is part of that run."""

    def __init__(self, tables: Tables, window_of: WindowRule) -> None:
        self._tables, self._window_of = tables, window_of
        self._masks: Masks = {}

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
        bucket, window = self._tables.bucket, self._window_of(backend)
        if window is not None and window >= bucket.longest:
            window = None
        if backend.is_flash or TorchFlash.obstacle(backend, key, value) is None:
            qkv, otherwise = (query, key, value), "training runs without CUDA graphs"
            if not selector.passes_check(backend, qkv, window is not None, _filled, _KERNEL, otherwise):
                raise NotCapturable(f"{_KERNEL} failed its self-check")
            return self.flash(backend, query, key, value, window)
        if not backend.is_plain_sdpa:  # it may read distances from a query's and a key's places
            raise NotCapturable(f"its {backend.name} attention needs tensors of each batch's own shape")
        if bucket.tokens > MOST_MASKED_TOKENS:
            raise TooLong
        if (kind := (window, compute_dtype(query))) not in self._masks:
            self._masks[kind] = self._tables.mask(*kind)
        with without_cudnn_attention():
            return backend(query, key, value, self._masks[kind])

    def flash(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if backend.is_flash:
            return self._tables.sequences.through_backend(self._tables.positions, backend, q, k, v)
        return self._tables.sequences.through_torch(backend, q, k, v, window)


class TooLong(Exception):
    """A smaller bucket may still be captured."""


def _filled(layout: Layout, device: torch.device) -> Attend:
    """For the self-check: the way through the tables, as a form that takes the layout's own tokens."""
    tables, tokens = Tables(Bucket.of(layout).rounded(1.1), device), len(layout.tokens)
    tables.load(layout)
    attention, margin = BucketedAttention(tables, lambda _: None), (0, 0, 0, tables.bucket.tokens - tokens)

    def attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        q, k, v = (torch.nn.functional.pad(states, margin) for states in (q, k, v))
        return attention.flash(backend, q, k, v, window)[:, :tokens]

    return attend
