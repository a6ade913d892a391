"""The KV cache: static buffers that neither move nor change shape from one token to the next.

A group's prompt is stored once, and each row has a buffer for its own tokens. A token's slot is its number
modulo the buffer's size, so a layer with a sliding window keeps no more than its window. The host counts the
tokens, and all that differs between two steps is one small table.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.attention.dispatch import Backend, KvNumbering, WindowRule
from regraft.engine.attention.padded import ALIGNMENT, additive_mask
from regraft.engine.device import compute_dtype, upload, upload_all
from regraft.engine.generation import attention
from regraft.engine.generation.latents import Expansion, Latents, as_plain
from regraft.engine.kernels import decode_attention
from regraft.engine.kernels.decode_attention import Groups, LayerCache, Workload
from regraft.engine.packing.prefix_tree import LEAST_SHARED_TOKENS

States = Sequence[Tensor]  # a layer's keys and values, or its latents: each [1, heads, tokens, size]

# Without the kernel, attention over shared prompts takes ten times the operators of SDPA.
_TOKENS_WORTH_SHARING = 4096
# Beyond the window: an ended row may write one more slot, and a turn may compute a few tokens again.
_SLACK = LEAST_SHARED_TOKENS + 1


class PromptStates(NamedTuple):
    """What a prefill leaves."""

    layers: list[States]
    slots: np.ndarray  # [prompts, width]: among those tokens, padded on the left
    lengths: np.ndarray  # [prompts]
    of_row: np.ndarray  # [rows]: each row's prompt


@dataclass
class _Layer:
    window: int | None
    expansion: Expansion | None
    has_kernel: bool
    shares: bool  # if not, a row's own buffer begins with its prompt
    prompts: list[Tensor]  # keys and values, or only latents: each [prompts, heads, width, size]
    own: list[Tensor]  # the same, [rows, heads, size of the buffer, size]

    @property
    def size(self) -> int:
        return self.own[0].shape[2]

    @property
    def token_bytes(self) -> int:
        return sum(buffer[0, :, 0].nbytes for buffer in self.own)


class KVCache:
    """The attention handler for steps of one token per row. A step computes the first `rows` rows.

    Rows change places. A row's name is its number in the first call of `generate`.
    """

    def __init__(
        self,
        start: PromptStates,
        most_tokens: int,
        window_of: WindowRule,
        latents: Latents,
        device: torch.device,
    ) -> None:
        """`most_tokens` is how many a row is expected to add at most."""
        self.rows, self.names = len(start.of_row), np.arange(len(start.of_row))
        self.lengths = np.zeros(self.rows, np.int64)  # of each row's own tokens
        self.is_live = np.ones(self.rows, bool)
        self.capacity = 0  # own tokens
        self.layers: list[_Layer] = []
        self._start, self._width, self._most_tokens = start, int(start.lengths.max()), most_tokens
        self._window_of, self._latents, self._device = window_of, latents, device
        self._make_tables()
        # Of the present step.
        self._numbering, self._is_captured = KvNumbering(), True
        self._indices: dict[tuple[object, ...], tuple[Tensor, ...]] = {}

    @property
    def prompt_lengths(self) -> np.ndarray:
        return self._start.lengths[self._start.of_row[self.names]]

    @property
    def nbytes(self) -> int:
        return sum(
            x.untyped_storage().nbytes() for layer in self.layers for x in (*layer.prompts, *layer.own)
        )

    @property
    def positions(self) -> Tensor:
        """[rows, 1]: how many tokens come before each row's new one."""
        return self._table[2, :, None]

    @property
    def reads_unused_slots(self) -> bool:
        """Whether a captured step takes longer in a larger cache."""
        return not all(layer.has_kernel for layer in self.layers)

    @property
    def has_wrapped(self) -> bool:
        longest = (self.prompt_lengths + self.lengths).max()
        return any(layer.window is not None and longest > layer.window for layer in self.layers)

    def places_of(self, names: np.ndarray) -> np.ndarray:
        order = self.names.argsort()
        return order[np.searchsorted(self.names[order], names)]

    def bytes_at(self, capacity: int) -> int:
        rows = (len(self.names) * layer.token_bytes * self._size(layer, capacity) for layer in self.layers)
        return sum(rows) + sum(buffer.nbytes for layer in self.layers for buffer in layer.prompts)

    def stock_bytes(self, rows: int, columns: int) -> int:
        """What the model's own cache holds for a padded batch."""
        return sum(rows * layer.token_bytes * min(columns, layer.window or columns) for layer in self.layers)

    def grow(self, capacity: int) -> None:
        """One buffer is copied at a time. One that has wrapped around has its final size already."""
        self.capacity = capacity
        for layer in self.layers:
            more = self._size(layer, capacity) - layer.size
            for number in range(len(layer.own) if more > 0 else 0):
                layer.own[number] = nn.functional.pad(layer.own[number], (0, 0, 0, more))

    def gather_live_rows(self, keeps_ended: bool) -> np.ndarray:
        """Swap the last live rows into the holes, so that few are copied. Returns each one's former place."""
        self.rows, order = int(self.is_live.sum()), np.arange(len(self.names))
        holes = np.flatnonzero(~self.is_live[: self.rows])
        late = self.rows + np.flatnonzero(self.is_live[self.rows :])
        order[holes], order[late] = late, holes
        order = order if keeps_ended else order[: self.rows]
        moved = np.flatnonzero(order != np.arange(len(order)))
        moves = functools.cache(lambda device: upload_all(device, order[moved], moved))
        for layer in self.layers:
            filled = self._offsets(layer, self.lengths).max()
            for part in (buffer[:, :, :filled] for buffer in layer.own if len(moved)):
                sources, targets = moves(part.device)
                part.index_copy_(0, targets, part.index_select(0, sources))
            layer.own = [buffer[: len(order)] for buffer in layer.own]
        self.names, self.lengths, self.is_live = self.names[order], self.lengths[order], self.is_live[order]
        self._make_tables()
        return order[: self.rows]

    def reader(self, rows: np.ndarray, depths: np.ndarray) -> Callable[[int], tuple[Tensor, Tensor]]:
        """A function from a layer's number to these tokens' keys and values, [1, heads, tokens, size].

        Tokens of prompts must come first. One that has left a window gives other finite numbers.
        """
        numbers = depths - self.prompt_lengths[rows]  # negative in the prompt
        count, prompts = int((numbers < 0).sum()), self._start.of_row[self.names[rows]]
        indices = functools.cache(lambda device: upload_all(device, prompts, rows, numbers, depths))

        def read(number: int) -> tuple[Tensor, Tensor]:
            layer = self.layers[number]
            prompts, rows, numbers, depths = indices(layer.own[0].device)
            if layer.shares:
                early = prompts[:count], slice(None), numbers[:count].clamp(min=-layer.prompts[0].shape[2])
                late = rows[count:], slice(None), numbers[count:] % layer.size
                found = [
                    torch.cat([a[early], b[late]]) for a, b in zip(layer.prompts, layer.own, strict=True)
                ]
            else:
                found = [buffer[rows, :, depths % layer.size] for buffer in layer.own]
            found = [states.transpose(0, 1)[None] for states in found]
            return layer.expansion(found[0]) if layer.expansion else (found[0], found[1])

        return read

    def append(self, rows: np.ndarray, tokens: list[np.ndarray], layers: list[States]) -> None:
        """Row `rows[i]` gets the `tokens[i]` of these packed states. There must be room for them."""
        counts = np.array([len(own) for own in tokens])
        self.lengths[rows] += counts
        owners, sources = rows.repeat(counts), np.concatenate(tokens)
        behind = counts.cumsum().repeat(counts) - np.arange(len(sources))  # the row's end
        indices: dict[tuple[object, ...], list[Tensor]] = {}
        for layer, states in zip(self.layers, layers, strict=True):
            if (kind := (layer.shares, layer.size, layer.own[0].device)) not in indices:
                slots, fit = self._offsets(layer, self.lengths)[owners] - behind, behind <= layer.size
                indices[kind] = upload_all(kind[2], owners[fit], slots[fit] % layer.size, sources[fit])
            targets, slots_there, picked = indices[kind]
            for buffer, new in zip(layer.own, _stored(layer.expansion, states), strict=True):
                buffer[targets, :, slots_there] = new[0].transpose(0, 1)[picked].to(buffer.dtype)

    def save_previous_tokens(self) -> Callable[[], None]:
        """Return a function that puts back the keys and values of the token before each row's new one."""
        saved = []
        for layer in self.layers:
            slots = (self._offsets(layer, self.lengths)[: self.rows] - 1) % layer.size
            index = upload(slots, layer.own[0].device).view(-1, 1, 1, 1)
            for buffer in (buffer[: self.rows] for buffer in layer.own):
                places = index.expand_as(buffer[:, :, :1])
                saved.append((buffer, places, buffer.gather(2, places)))

        def restore() -> None:
            for buffer, places, copy in saved:
                buffer.scatter_(2, places, copy)

        return restore

    def before_step(self, may_be_captured: bool) -> None:
        """Tell the device where each row stands."""
        self._is_captured, totals = may_be_captured, self.prompt_lengths + self.lengths
        table = np.stack([*np.where(self.is_live, [self.lengths, totals], -1), totals])[:, : self.rows]
        self._table.copy_(upload(np.ascontiguousarray(table), self._device))

    def after_step(self) -> None:
        self.lengths += self.is_live

    @contextmanager
    def step(self) -> Iterator[None]:
        """One forward pass."""
        try:
            yield
        finally:
            self._indices.clear()
            self._numbering = KvNumbering()

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, 1, size] in, [rows, 1, heads, size] out."""
        number = self._numbering.of(key)  # a layer that shares KV writes the same key again
        expansion, latents = self._latents.take(backend.module)
        new = _stored(expansion, latents or (key, value))
        if number == len(self.layers):
            self.layers.append(self._new_layer(backend, query, new, expansion))
        attend = functools.partial(self._attend, self.layers[number], new)
        return expansion.attend(backend, query, attend) if expansion else attend(backend, query)

    def _attend(self, layer: _Layer, new: States, backend: Backend, query: Tensor) -> Tensor:
        own, device = [buffer[: self.rows] for buffer in layer.own], query.device
        if not (self._is_captured or layer.has_kernel):
            in_use = self._offsets(layer, self.lengths)[: self.rows].max() + 1
            own = [buffer[:, :, :in_use] for buffer in own]
        scoring = attention.scoring_of(backend, query, layer.window)
        if scoring and (layer.shares or layer.has_kernel):
            if (device,) not in self._indices:
                self._indices[device,] = self._table.to(device).unbind()
            cache = LayerCache(layer.prompts[0], layer.prompts[-1], own[0], own[-1])
            groups, lengths = self._groups(layer.shares, device), self._indices[device,][not layer.shares]
            return decode_attention.decode_attention(
                [query, new[0], new[-1]], cache, groups, lengths, scoring
            )
        size, dtype = own[0].shape[2], own[0].dtype
        if (kind := (layer.window, size, device, dtype)) not in self._indices:
            totals = self._table[2].to(device).view(-1, 1, 1, 1)
            behind = (totals - torch.arange(size, device=device)) % size
            reach = totals if layer.window is None else totals.clamp(max=layer.window - 1)
            self._indices[kind] = totals % size, additive_mask(behind <= reach, dtype)
        slots, mask = self._indices[kind]
        for buffer, states in zip(own, new, strict=True):
            buffer.scatter_(2, slots.expand(states.shape), states.to(dtype))
        return attention.attend(backend, query, own[0], own[-1], mask)

    def _new_layer(self, backend: Backend, query: Tensor, new: States, expansion: Expansion | None) -> _Layer:
        """Empty slots get zeros or some real token, so that masked scores stay finite."""
        window, dtype, start = self._window_of(backend), compute_dtype(new[-1]), self._start
        if expansion:
            backend, query = as_plain(backend, query), new[0].expand(-1, query.shape[1], -1, -1)
        is_plain = attention.scoring_of(backend, query, window) is not None
        is_served = is_plain and decode_attention.supports(query, new[0], new[-1])
        prompts, rows = len(start.lengths), len(self.names)
        width = min(self._width, window + _SLACK) if window else self._width
        # If not, a row's own tokens will push its prompt out of the window.
        may_share = not window or prompts * width + rows * min(self._most_tokens, window) <= rows * window
        has_kernel = is_served and decode_attention.beats_sdpa(
            query, new[-1], self._workload(window, may_share)
        )
        in_torch = is_plain and not is_served and (rows - prompts) * width >= _TOKENS_WORTH_SHARING
        shares = may_share and (has_kernel or in_torch)
        layer = _Layer(window, expansion, has_kernel, shares, [], [])
        size, states = self._size(layer, self.capacity), _stored(expansion, start.layers.pop(0))

        def gathered(slots: np.ndarray) -> list[Tensor]:
            index = upload(slots[:, None].copy(), states[0].device)
            heads = torch.arange(states[0].shape[1], device=index.device)[:, None]
            return [x[0].to(dtype)[heads, index].contiguous() for x in states]

        layer.prompts = gathered(start.slots[:, -width if shares else -1 :])
        if shares:
            layer.own = [x.new_zeros(rows, x.shape[1], size, x.shape[3]) for x in layer.prompts]
        else:
            behind = np.minimum((self.prompt_lengths[:, None] - 1 - np.arange(size)) % size, self._width - 1)
            layer.own = gathered(start.slots[start.of_row[self.names, None], -1 - behind])
        return layer

    def _workload(self, window: int | None, shares: bool) -> Workload:
        """No larger than stock's cache of all layers is already, because a timing allocates it."""
        width, layers = self._width * shares, len(self.layers) + len(self._start.layers)
        own = min(self._most_tokens + self._width - width, window or sys.maxsize, layers * self._width)
        return Workload(len(self.names), len(self._start.lengths), min(width, window or width), own)

    def _make_tables(self) -> None:
        # Own tokens and all tokens, both negative in a row that has ended, and all tokens again.
        self._table = torch.zeros(3, self.rows, dtype=torch.int64, device=self._device)
        of_row, lengths = self._start.of_row[self.names[: self.rows]], self._start.lengths
        self._groups = functools.cache(lambda shares, device: Groups.of(of_row, lengths * shares, device))
        for shares in {layer.shares for layer in self.layers if layer.shares or layer.has_kernel}:
            self._groups(shares, self._device)  # now, because a capture cannot upload

    def _offsets(self, layer: _Layer, lengths: np.ndarray) -> np.ndarray:
        """How many tokens each row has put in its own buffer."""
        return lengths if layer.shares else lengths + self.prompt_lengths

    def _size(self, layer: _Layer, capacity: int) -> int:
        tokens = capacity if layer.shares else capacity + self._width
        return -(-min(tokens, (layer.window or tokens) + _SLACK) // ALIGNMENT) * ALIGNMENT


def _stored(expansion: Expansion | None, states: States) -> States:
    return [torch.cat(list(states), -1)] if expansion else states
