"""The states that state-space and convolution layers keep in the model's own cache, as static buffers.

Caches differ by family and release. A state is any tensor in the cache that has an entry for each row.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.device import backup_copies, upload
from regraft.engine.model.protocols import Inputs


class _Slot(NamedTuple):
    table: Any  # a list or a dictionary
    key: object

    def get(self) -> Tensor:
        return self.table[self.key]


class RecurrentState:
    def __init__(self, name: str, step: Inputs, prompts: int, prompt_of_row: np.ndarray, width: int) -> None:
        """`step` is what `generate` would give the model, with the cache of so many prompts under `name`."""
        self._name, self._cache = name, step[name]
        self._column = width if step.get("cache_position") is not None else None
        self._slots = [slot for slot in _slots(self._cache) if slot.get().shape[self._axis(slot)] == prompts]
        self._parked: dict[int, list[Tensor]] = {}  # by the row's name
        self.keep_rows(prompt_of_row)
        self._cache.update = lambda keys, values, *_, **__: (keys, values)  # the KV cache has those

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for states in chain(self._buffers, *self._parked.values()))

    def inputs(self, positions: Tensor) -> Inputs:
        """For a pass over tokens at these `positions`, [rows, tokens]."""
        inputs = {self._name: self._cache, "use_cache": True}
        # A model reads its `cache_position` only to see that this is no prefill.
        return inputs if self._column is None else inputs | {"cache_position": positions[0] + self._column}

    def after_step(self) -> None:
        """A layer may have put a new tensor in the cache, which a replay would not see."""
        for number, (table, key) in enumerate(self._slots):
            buffer, state = self._buffers[number], table[key]
            if (state.shape, state.dtype) != (buffer.shape, buffer.dtype):  # only before a capture
                self._buffers[number] = state
            elif state is not buffer:
                table[key] = buffer.copy_(state)

    def keep_rows(self, rows: np.ndarray) -> None:
        index = functools.cache(lambda device: upload(rows, device))
        self._buffers: list[Tensor] = []  # first, so that each old state goes as its copy comes
        for slot in self._slots:
            slot.table[slot.key] = slot.get().index_select(self._axis(slot), index(slot.get().device))
            self._buffers.append(slot.get())

    def park(self, rows: np.ndarray, names: np.ndarray) -> None:
        """Copy these rows' states for a later turn: a step goes on computing rows that have ended."""
        index = functools.cache(lambda device: upload(rows, device))
        parts = [(slot.get(), self._axis(slot)) for slot in self._slots]
        copies = [states.index_select(axis, index(states.device)).split(1, axis) for states, axis in parts]
        self._parked |= zip(names.tolist(), map(list, zip(*copies, strict=True)), strict=True)

    def is_parked(self, name: int) -> bool:
        return name in self._parked

    def load(self, names: np.ndarray) -> None:
        """Put the parked states of these rows in the model's cache, for a pass outside the step."""
        for number, slot in enumerate(self._slots):
            states = [self._parked[name][number] for name in names.tolist()]
            slot.table[slot.key] = torch.cat(states, self._axis(slot))

    def unpark(self, names: np.ndarray) -> None:
        """Make these the step's rows. If they are as many as before, its buffers stay where they are."""
        self.load(names)
        self._parked.clear()
        self.after_step()

    def save(self) -> Callable[[], None]:
        """Return a function that puts the states back to what they are now."""
        copies = backup_copies(self._buffers)

        def restore() -> None:
            for (table, key), buffer, copy in zip(self._slots, self._buffers, copies, strict=True):
                table[key] = buffer.copy_(copy, non_blocking=True)

        return restore

    def _axis(self, slot: _Slot) -> int:
        """That of the rows. A tensor that the cache holds directly has the layers' states stacked."""
        return int(slot.table is vars(self._cache))


def take_keys_and_values(cache: object, convert: Callable[[Tensor], Tensor]) -> list[Sequence[Tensor]]:
    """Each attention layer's, converted one at a time. The model's cache is left only their length."""
    own, with_keys = vars(cache), [vars(x) for x in getattr(cache, "layers", ()) if hasattr(x, "keys")]
    layers = [(_Slot(layer, "keys"), _Slot(layer, "values")) for layer in with_keys]
    if "key_cache" in own:
        layers = [
            (_Slot(own["key_cache"], i), _Slot(own["value_cache"], i)) for i in range(len(own["key_cache"]))
        ]

    def is_filled(states: object) -> bool:
        return isinstance(states, Tensor) and states.ndim == 4 and states.numel() > 0

    def take(slot: _Slot) -> Tensor:
        states = slot.get()
        slot.table[slot.key] = states.new_empty(()).expand(1, 1, states.shape[2], 1)
        return convert(states)

    return [(take(keys), take(values)) for keys, values in layers if is_filled(keys.get())]


def _slots(owner: object) -> Iterator[_Slot]:
    """Those that hold states, in a cache, in its layers and in their lists and dictionaries."""
    table = owner if isinstance(owner, list | dict) else vars(owner)
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if isinstance(value, Tensor):
            if value.ndim > 1 and value.untyped_storage().nbytes() > value.itemsize:  # more than a length
                yield _Slot(table, key)
        elif isinstance(value, list | dict) or (isinstance(owner, list) and hasattr(value, "__dict__")):
            yield from _slots(value)
