"""Keys and values for decoding: written in place, and only for rows that are still going."""

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention import masks
from regraft.engine.attention.packed import WindowRule
from regraft.engine.attention.routing import Backend
from regraft.engine.attention.sharing import KeyNumbers
from regraft.engine.generation.attention import attend

_GROWTH = 128  # tokens; the cache is copied this rarely, and is never much larger than it has to be


class DecodingCache:
    """The attention handler for steps of one token per row. Rows are padded on the left."""

    def __init__(
        self, prompts: list[tuple[Tensor, Tensor]], places: Tensor, starts: Tensor, window_of: WindowRule
    ):
        """`prompts` are each layer's packed keys and values; `places` [rows, width] index into them."""
        self.rows, self.length = places.shape
        self._window_of = window_of
        self._real = torch.arange(self.length + _GROWTH, device=starts.device) >= starts[:, None]
        places = torch.nn.functional.pad(places, (0, _GROWTH))
        self._layers = []  # of [rows, heads, room, size]
        while prompts:
            self._layers.append([x[0][:, places.to(x.device)].transpose(0, 1) for x in prompts.pop(0)])
        self._masks: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}  # of this step
        self._first = 0
        self._keys = KeyNumbers()

    def begin_step(self, first_column: int) -> None:
        """Make room for one more token. No live row has a token before `first_column`."""
        if self.length == self._real.shape[1]:
            self._real = torch.nn.functional.pad(self._real, (0, _GROWTH), value=True)
            for layer in self._layers:
                layer[:] = [torch.nn.functional.pad(x, (0, 0, 0, _GROWTH)) for x in layer]
        self._masks.clear()
        self.length += 1
        self._first, self._keys = first_column, KeyNumbers()

    def shrink(self, rows: int, sources: list[int], holes: list[int]) -> None:
        """Keep the first `rows` rows, after moving those at `sources` into the `holes` among them."""
        if holes:
            index = devices.upload(np.array([sources, holes]), self._real.device)
            self._real[index[1]] = self._real[index[0]]
            for states in (x[:, :, : self.length] for layer in self._layers for x in layer):
                source, hole = index.to(states.device)
                states.index_copy_(0, hole, states.index_select(0, source))
        self.rows, self._real = rows, self._real[:rows]
        self._layers = [[states[:rows] for states in layer] for layer in self._layers]

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer, dtype = self._layers[self._keys.of(key)[0]], masks.compute_dtype(value)
        if layer[0].dtype != dtype or layer[1].dtype != dtype:  # or autocast copies them at every token
            layer[:] = [states.to(dtype) for states in layer]
        (keys, values), end = layer, self.length
        keys.narrow(2, end - 1, 1).copy_(key)
        values.narrow(2, end - 1, 1).copy_(value)
        window = self._window_of(backend)
        start = self._first if window is None else max(self._first, end - window)
        keys, values = keys.narrow(2, start, end - start), values.narrow(2, start, end - start)
        return attend(backend, query, keys, values, self._mask(start, dtype, query.device))

    def _mask(self, start: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (start, dtype, device) not in self._masks:
            real = self._real[:, None, None, start : self.length].to(device)
            self._masks[start, dtype, device] = masks.aligned(real, dtype)
        return self._masks[start, dtype, device]
