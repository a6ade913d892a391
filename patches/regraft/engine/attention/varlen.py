"""Packed attention as one call to a variable-length flash kernel, with no mask and no padding.

Each segment is a sequence whose keys are its whole path. Flash attention's causal mask hangs from the
bottom right corner, so a segment's queries see all of its ancestors and their own past.
"""

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.dispatch import Backend
from regraft.engine.device import compute_dtype, kernels_of, upload
from regraft.engine.packing.gather import Gather, by_token, pad_rows
from regraft.engine.packing.prefix_tree import Layout


class _Sequences:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        segments = layout.computed_segments
        paths = [layout.path(segment) for segment in segments]
        lengths = np.array([[0, *map(len, segments)], [0, *map(len, paths)]])
        self.cu_seqlens_q, self.cu_seqlens_k = upload(lengths.cumsum(1).astype(np.int32), device)
        # Upper bounds serve. One of 1 would select the kernel for decoding, which no self-check has seen.
        self.max_seqlen_q, self.max_seqlen_k = lengths.max(1).clip(min=2).tolist()
        self._gather: Gather | None = None
        if any(segment.parent is not None for segment in segments):
            self._gather = Gather.of(np.concatenate(paths)[None], None, layout.key_count, device)

    def along_paths(self, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return (key, value) if self._gather is None else self._gather(key, value)


class BackendFlash(_Sequences):
    """Through the flash backend that the model was loaded with. Windows, soft caps and sinks are its own."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self._options = {
            "cu_seq_lens_q": self.cu_seqlens_q,
            "cu_seq_lens_k": self.cu_seqlens_k,
            "max_length_q": self.max_seqlen_q,
            "max_length_k": self.max_seqlen_k,
            # Never read, but without it transformers 4.52 ignores the lengths.
            "position_ids": upload(layout.positions, device)[None],
        }

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        k, v = self.along_paths(k, v)
        return backend(q, k, v, None, **self._options)


class TorchFlash(_Sequences):
    """Through torch's own flash kernel, for a model that was loaded with SDPA."""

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
        dtype, kernel = compute_dtype(v), kernels_of(k.device).varlen_attention
        assert kernel is not None
        states = q.to(dtype), *self.along_paths(k.to(dtype), v.to(dtype))
        lengths = [self.cu_seqlens_q, self.cu_seqlens_k], [self.max_seqlen_q, self.max_seqlen_k]
        qkv = [_aligned(by_token(x)) for x in states]
        return kernel(qkv, *lengths, backend.options.get("scaling"), window)[None]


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
