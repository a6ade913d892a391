"""Keys and values in buffers that neither move nor change shape from one token to the next.

All that differs between two steps is the number in `column`. A token's place is its column modulo the
buffer's size, so a layer with a sliding window keeps no more than its window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.engine.attention import masks
from regraft.engine.attention.packed import WindowRule
from regraft.engine.attention.routing import Backend
from regraft.engine.attention.sharing import KeyNumbers
from regraft.engine.generation import step_attention
from regraft.engine.generation.attention import attend


@dataclass
class _Layer:
    window: int | None
    states: list[Tensor]  # keys and values, [rows, heads, size of the buffer, size of a head]


class FixedCache:
    """The attention handler for steps of one token per row. Rows are padded on the left."""

    def __init__(
        self, prompts: list[tuple[Tensor, Tensor]], places: Tensor, starts: Tensor, window_of: WindowRule
    ) -> None:
        """`prompts` are each layer's packed keys and values; `places` [rows, width] index into them."""
        self.column = places.new_full((1,), places.shape[1] - 1)  # of the newest token
        self.starts = starts[:, None]  # each row's first column
        self.ended = torch.zeros_like(self.starts, dtype=torch.bool)  # their logits are of no use
        self.room = 0  # columns
        self.token_bytes = sum(states[0, :, 0].nbytes for layer in prompts for states in layer)
        self._prompts, self._places, self._window_of = prompts, places, window_of
        self._layers: list[_Layer] = []
        self._views: dict[tuple[int | None, torch.dtype], tuple[Tensor, Tensor]] = {}
        self._firsts: dict[int | None, Tensor] = {}  # like the views, of this step
        self._keys = KeyNumbers()

    def resize(self, room: int, kept: Tensor | None) -> None:
        """Make room for so many columns, and keep only these rows. One layer is copied at a time."""
        self.room = room
        if kept is not None:
            self.starts, self.ended = self.starts[kept], self.ended[kept]
        rows = torch.arange(len(self.starts), device=self.column.device) if kept is None else kept
        for layer in self._layers:
            size, before = self._size(layer.window), layer.states[0].shape[2]
            if kept is not None or size != before:
                places = (self._columns(size) % before).expand(len(rows), -1)
                layer.states = [_gathered(states, rows[:, None], places) for states in layer.states]

    def saved_previous(self) -> Callable[[], None]:
        """A function that puts back the keys and values of the column before the newest."""
        buffers = [states for layer in self._layers for states in layer.states]
        places = {size: (self.column - 1) % size for size in {states.shape[2] for states in buffers}}
        copies = [states.index_select(2, places[states.shape[2]]) for states in buffers]

        def restore() -> None:
            for states, copy in zip(buffers, copies, strict=True):
                states.index_copy_(2, places[states.shape[2]], copy)

        return restore

    @contextmanager
    def step(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._views.clear()
            self._firsts.clear()
            self._keys = KeyNumbers()

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        number, _ = self._keys.of(key)  # a layer that shares keys writes the same ones again
        if number == len(self._layers):
            self._layers.append(self._from_prompts(self._window_of(backend), masks.compute_dtype(value)))
        layer = self._layers[number]
        keys, values = layer.states
        if step_attention.serves(backend, query, keys, values):
            if layer.window not in self._firsts:
                firsts = torch.where(self.ended, self.column + 1, self._first_seen(layer.window))
                self._firsts[layer.window] = firsts[:, 0]
            firsts, scale = self._firsts[layer.window], backend.options.get("scaling")
            return step_attention.attend((query, key, value), layer.states, firsts, self.column, scale)
        if (layer.window, keys.dtype) not in self._views:
            self._views[layer.window, keys.dtype] = self._place_and_mask(layer.window, keys.dtype)
        place, mask = self._views[layer.window, keys.dtype]
        keys.index_copy_(2, place, key.to(keys.dtype))
        values.index_copy_(2, place, value.to(keys.dtype))
        return attend(backend, query, keys, values, mask)

    def _from_prompts(self, window: int | None, dtype: torch.dtype) -> _Layer:
        places = self._places[:, self._columns(self._size(window)).clamp(0, self._places.shape[1] - 1)]
        only_row = places.new_zeros(1, 1)
        return _Layer(window, [_gathered(x.to(dtype), only_row, places) for x in self._prompts.pop(0)])

    def _place_and_mask(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        size, first = self._size(window), self._first_seen(window)
        return self.column % size, masks.additive(self._columns(size) >= first, dtype)[:, None, None]

    def _first_seen(self, window: int | None) -> Tensor:
        return self.starts if window is None else torch.maximum(self.starts, self.column - (window - 1))

    def _size(self, window: int | None) -> int:
        """More than the window, so that the newest token never takes the place of the one before."""
        return -(-min(self.room, (window or self.room) + 1) // masks.ALIGNMENT) * masks.ALIGNMENT

    def _columns(self, size: int) -> Tensor:
        """The column whose token is at each place of a buffer; negative where there is none yet."""
        return self.column - (self.column - torch.arange(size, device=self.column.device)) % size


def _gathered(states: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    """[rows, heads, places, size]. Empty places get some real token, so that masked scores stay finite."""
    heads = torch.arange(states.shape[1], device=states.device)[:, None]
    return states[rows[:, None], heads, places[:, None]].contiguous()
