"""Packed attention as one call to a variable-length flash kernel, with no mask and no padding.

Each segment is a sequence whose keys are its whole path. Flash attention's causal mask hangs from the
bottom right corner, so a segment's queries see all of its ancestors and their own past.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.dispatch import Backend
from regraft.engine.device import compute_dtype, kernels_of, upload
from regraft.engine.packing.gather import Gather, by_token, pad_rows
from regraft.engine.packing.prefix_tree import Layout


class Sequences(NamedTuple):
    """A layout as a flash kernel takes it."""

    cu_seqlens: list[Tensor]  # of the queries and of the keys, in int32
    max_seqlens: list[int]  # upper bounds serve
    gather: Gather | None  # copies the keys along each path, if any is shared

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "Sequences":
        segments = layout.computed_segments
        paths = [layout.path(segment) for segment in segments]
        lengths, gather = np.array([[0, *map(len, segments)], [0, *map(len, paths)]]), None
        if any(segment.parent is not None for segment in segments):
            gather = Gather.of(np.concatenate(paths)[None], None, layout.key_count, device)
        # A bound of 1 would select the kernel for decoding, which no self-check has seen.
        longest = lengths.max(1).clip(min=2).tolist()
        return cls(list(upload(lengths.cumsum(1).astype(np.int32), device)), longest, gather)

    def along_paths(self, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return (key, value) if self.gather is None else self.gather(key, value)

    def through_backend(self, positions: Tensor, backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
        lengths = dict(zip(names, (*self.cu_seqlens, *self.max_seqlens), strict=True))
        k, v = self.along_paths(k, v)
        # The positions are never read, but without them transformers 4.52 ignores the lengths.
        return backend(q, k, v, None, position_ids=positions, **lengths)

    def through_torch(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        dtype, kernel = compute_dtype(v), kernels_of(k.device).varlen_attention
        assert kernel is not None
        states = q.to(dtype), *self.along_paths(k.to(dtype), v.to(dtype))
        qkv = [_aligned(by_token(x)) for x in states]
        return kernel(qkv, self.cu_seqlens, self.max_seqlens, backend.options.get("scaling"), window)[None]


class BackendFlash:
    """Through the flash backend that the model was loaded with. Windows, soft caps and sinks are its own."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._sequences = Sequences.of(layout, device)
        self._positions = upload(layout.positions, device)[None]

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        return self._sequences.through_backend(self._positions, backend, q, k, v)


class TorchFlash:
    """Through torch's own flash kernel, for a model that was loaded with SDPA."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._sequences = Sequences.of(layout, device)

    @staticmethod
    def obstacle(backend: Backend, key: Tensor, value: Tensor) -> str | None:
        size = key.shape[-1]
        if not backend.is_plain_sdpa:
            return f"the model's {backend.name} attention is more than plain SDPA"
        if not (kernels_of(key.device).varlen_attention and torch.backends.cuda.flash_sdp_enabled()):
            return "torch's flash kernel is turned off, or does not run on this device"
        if compute_dtype(value) not in (torch.float16, torch.bfloat16):
            return "flash kernels need half precision"
        if size != value.shape[-1] or size % 8 or size > 256:
            return f"torch's flash kernel takes no keys of size {size} with values of size {value.shape[-1]}"
        return None

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        return self._sequences.through_torch(backend, q, k, v, window)


class FlashOnRows:
    """A flash backend's plainest call: causal, on rows padded at their ends. Attention shares nothing."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        keys, real = pad_rows(layout.paths, left=False)
        computed = real & (keys < len(layout.tokens))
        back = np.empty(len(layout.tokens), np.int64)
        back[keys[computed]] = np.flatnonzero(computed)
        queries = np.where(computed, keys, 0)  # a reused key has no query, and its output is not read
        self._queries = Gather.of(queries, computed, len(layout.tokens), device)
        self._keys = Gather.of(keys, real, layout.key_count, device)
        self._back = upload(back, device)

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        (q,), (k, v) = self._queries(q), self._keys(k, v)
        rows = backend(q, k, v, None, position_ids=None)
        return rows.flatten(0, 1).index_select(0, self._back)[None]


def _aligned(states: Tensor) -> Tensor:
    """The kernel takes any strides of tokens and heads, if each head's values start at 16 bytes."""
    tokens, heads, values = states.stride()
    is_aligned = values == 1 and not (tokens % 8 or heads % 8 or states.storage_offset() % 8)
    return states if is_aligned else states.clone(memory_format=torch.contiguous_format)
