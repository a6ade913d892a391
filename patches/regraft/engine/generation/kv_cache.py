"""The KV cache: static buffers that neither move nor change shape from one token to the next.

All that differs between two steps is the number in `column`. A token's slot is its column modulo the buffer's
size, so a layer with a sliding window keeps no more than its window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from regraft.engine.attention import flex
from regraft.engine.attention.dispatch import Backend, KvNumbering, WindowRule
from regraft.engine.attention.padded import ALIGNMENT, additive_mask
from regraft.engine.device import compute_dtype, upload, without_cudnn_attention
from regraft.engine.kernels import decode_attention


@dataclass
class _Layer:
    window: int | None
    buffers: list[Tensor]  # keys and values, [rows, heads, size of the buffer, size of a head]


class KVCache:
    """The attention handler for steps of one token per row. Rows are padded on the left."""

    def __init__(
        self, prompts: list[tuple[Tensor, Tensor]], slots: Tensor, starts: Tensor, window_of: WindowRule
    ) -> None:
        """`prompts` are each layer's packed keys and values; `slots` [rows, width] index into them."""
        self.column = slots.new_full((1,), slots.shape[1] - 1)  # of the newest token
        self.starts = starts[:, None]  # each row's first column
        self.ended = torch.zeros_like(self.starts, dtype=torch.bool)  # their logits are of no use
        self.capacity = 0  # columns
        self.token_bytes = sum(states[0, :, 0].nbytes for layer in prompts for states in layer)
        self._prompts, self._slots, self._window_of = prompts, slots, window_of
        self._layers: list[_Layer] = []
        # Of the present step.
        self._numbering, self._in_use = KvNumbering(), range(0)
        self._indices: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def grow(self, capacity: int) -> None:
        """One layer is copied at a time. A buffer that has wrapped around has its final size already."""
        self.capacity = capacity
        for layer in self._layers:
            if more := self._size(layer.window) - layer.buffers[0].shape[2]:
                layer.buffers = [nn.functional.pad(buffer, (0, 0, 0, more)) for buffer in layer.buffers]

    def keep_rows(self, kept: np.ndarray, index: Tensor, length: int) -> None:
        """Row `kept[i]` becomes row `i`, in place. `index` is `kept` on the device."""
        self.starts, self.ended = self.starts[index], self.ended[index]
        if self._prompts:
            self._slots = self._slots[index]
        holes = np.flatnonzero(kept != np.arange(len(kept)))
        moves = upload(np.stack([kept[holes], holes]), index.device) if len(holes) else None
        for layer in self._layers:
            if moves is not None:
                sources, targets = moves.to(layer.buffers[0].device)
                for filled in (buffer[:, :, :length] for buffer in layer.buffers):
                    filled.index_copy_(0, targets, filled.index_select(0, sources))
            layer.buffers = [buffer[: len(kept)] for buffer in layer.buffers]

    def save_previous_column(self) -> Callable[[], None]:
        """Return a function that puts back the keys and values of the column before the newest."""
        buffers = [buffer for layer in self._layers for buffer in layer.buffers]
        slots = {size: (self.column - 1) % size for size in {buffer.shape[2] for buffer in buffers}}
        copies = [buffer.index_select(2, slots[buffer.shape[2]]) for buffer in buffers]

        def restore() -> None:
            for buffer, copy in zip(buffers, copies, strict=True):
                buffer.index_copy_(2, slots[buffer.shape[2]], copy)

        return restore

    @contextmanager
    def step(self, in_use: range = range(0)) -> Iterator[None]:
        """One forward pass. A step that is never captured may say which columns its rows have."""
        self._in_use = in_use
        try:
            yield
        finally:
            self._indices.clear()
            self._numbering = KvNumbering()

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, 1, size] in, [rows, 1, heads, size] out."""
        number = self._numbering.of(key)  # a layer that shares KV writes the same key again
        if number == len(self._layers):
            self._layers.append(self._from_prompts(self._window_of(backend), compute_dtype(value)))
        window, (keys, values), device = self._layers[number].window, self._layers[number].buffers, key.device
        if _is_plain(backend) and decode_attention.supports(query, keys, values):
            if (window, device) not in self._indices:
                firsts = torch.where(self.ended, self.column + 1, self._first_seen(window))
                self._indices[window, device] = firsts[:, 0].to(device), self.column.to(device)
            scale = backend.options.get("scaling")
            firsts, column = self._indices[window, device]
            return decode_attention.attend([query, key, value], [keys, values], firsts, column, scale)
        size, seen = keys.shape[2], slice(None)
        if self._in_use and self._in_use.stop <= size:
            seen = slice(max(self._in_use.start, self._in_use.stop - (window or size)), self._in_use.stop)
        if (kind := (window, device, keys.dtype)) not in self._indices:
            is_seen = self._columns(size)[seen] >= self._first_seen(window)
            mask = additive_mask(is_seen[:, None, None].to(device), keys.dtype)
            self._indices[kind] = (self.column % size).to(device), mask
        slot, mask = self._indices[kind]
        keys.index_copy_(2, slot, key.to(keys.dtype))
        values.index_copy_(2, slot, value.to(keys.dtype))
        return attend(backend, query, keys[:, :, seen], values[:, :, seen], mask)

    def _from_prompts(self, window: int | None, dtype: torch.dtype) -> _Layer:
        """Empty slots get some real token, so that masked scores stay finite."""
        keys, values = self._prompts.pop(0)
        slots = self._slots[:, self._columns(self._size(window)).clamp(0, self._slots.shape[1] - 1)]
        heads = torch.arange(keys.shape[1], device=keys.device)[:, None]
        slots = slots.to(keys.device)[:, None]
        return _Layer(window, [x[0].to(dtype)[heads, slots].contiguous() for x in (keys, values)])

    def _first_seen(self, window: int | None) -> Tensor:
        return self.starts if window is None else torch.maximum(self.starts, self.column - (window - 1))

    def _size(self, window: int | None) -> int:
        """More than the window, so that the newest token never takes the slot of the one before."""
        return -(-min(self.capacity, (window or self.capacity) + 1) // ALIGNMENT) * ALIGNMENT

    def _columns(self, size: int) -> Tensor:
        """The column whose token is in each slot of a buffer; negative where there is none yet."""
        return self.column - (self.column - torch.arange(size, device=self.column.device)) % size


def attend(backend: Backend, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Decode attention in torch, with no host sync and no copy of the cache. `mask` is [rows, 1, 1, keys]."""
    options, (rows, heads, _, size), is_bypassed = backend.options, query.shape, _is_bypassed(backend)
    if query.stride(-1) != 1:  # SDPA's fused kernels would all decline
        query = query.contiguous()
    with without_cudnn_attention():
        if not (is_bypassed or backend.is_plain_sdpa):
            return backend(query, keys, values, mask)
        # The heads that share a key head go in as its queries, so that no key is repeated.
        grouped = query.to(keys.dtype).reshape(rows, keys.shape[1], -1, size)
        scale, dropout = options.get("scaling"), options.get("dropout") or 0.0
        cap, sinks = (options.get(name) if is_bypassed else None for name in ("softcap", "s_aux"))
        if cap or sinks is not None:
            weights = _softmax((grouped @ keys.mT).float(), scale or size**-0.5, cap, sinks, mask)
            output = nn.functional.dropout(weights, dropout).to(values.dtype) @ values
        else:
            output = scaled_dot_product_attention(grouped, keys, values, mask, dropout, scale=scale)
    return output.reshape(rows, 1, heads, -1)


def _softmax(scores: Tensor, scale: float, cap: float | None, sinks: Tensor | None, mask: Tensor) -> Tensor:
    scores = torch.add(mask, (scores * (scale / cap)).tanh_() if cap else scores, alpha=cap or scale)
    if sinks is None:
        return scores.softmax(-1)
    sink = sinks.float().view(1, *scores.shape[1:3], 1).expand(len(scores), -1, -1, -1)
    return torch.cat([scores, sink], -1).softmax(-1)[..., :-1]


def _is_plain(backend: Backend) -> bool:
    """Whether `attend` would compute softmax(scale q k) v and nothing more."""
    options = backend.options
    has_extras = options.get("dropout") or options.get("softcap") or options.get("s_aux") is not None
    return backend.is_plain_sdpa or (_is_bypassed(backend) and not has_extras)


def _is_bypassed(backend: Backend) -> bool:
    """Given a mask, a flash backend unpads the cache on the host, and flex compiles for its shape."""
    return backend.is_flash or backend.name == flex.NAME
