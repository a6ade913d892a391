"""The states that convolution and state-space layers keep in the model's own cache, as fixed buffers.

Caches differ by family and release. A state is any tensor in the cache that has an entry for each row.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from regraft.engine import devices

_Slot = tuple[Any, Any]  # a list or a dictionary, and a key in it


class MixerStates:
    def __init__(self, name: str, step: dict[str, Any], prompts: int, of_row: Tensor, starts: Tensor) -> None:
        """`step` is what `generate` would give the model, with the cache of so many prompts under `name`."""
        self._name, self._cache = name, step[name]
        self._starts = starts if step.get("cache_position") is not None else None
        self._slots = [slot for slot in _slots(self._cache) if _read(slot).shape[self._axis(slot)] == prompts]
        self._buffers = [_read(slot) for slot in self._slots]
        self._gather(of_row)
        self._cache.update = _keeps_nothing  # attention's keys and values have buffers of their own

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        inputs = {self._name: self._cache, "use_cache": True}
        if self._starts is not None:
            inputs["cache_position"] = (positions + self._starts)[0]
        return inputs

    def settle(self) -> None:
        """After a step. A layer may have put a new tensor in the cache, which a replay would not see."""
        for place, (table, key) in enumerate(self._slots):
            buffer, state = self._buffers[place], table[key]
            if (state.shape, state.dtype) != (buffer.shape, buffer.dtype):  # only in the first step
                self._buffers[place] = state
            elif state is not buffer:
                table[key] = buffer.copy_(state)

    def keep(self, rows: Tensor) -> None:
        self._gather(rows)
        if self._starts is not None:
            self._starts = self._starts[rows]

    def saved(self) -> Callable[[], None]:
        """A function that puts the states back to what they are now."""
        copies = devices.spare_copies(self._buffers)

        def restore() -> None:
            for (table, key), buffer, copy in zip(self._slots, self._buffers, copies, strict=True):
                table[key] = buffer.copy_(copy, non_blocking=True)

        return restore

    def _gather(self, rows: Tensor) -> None:
        for place, (table, key) in enumerate(self._slots):
            state = table[key].index_select(self._axis((table, key)), rows.to(table[key].device))
            table[key] = self._buffers[place] = state

    def _axis(self, slot: _Slot) -> int:
        """That of the rows. A tensor that the cache holds directly has the layers' states stacked."""
        return int(slot[0] is vars(self._cache))


def take_keys_and_values(cache: Any, convert: Callable[[Tensor], Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each attention layer's, converted one at a time. The cache is left only their length."""
    layers: list[tuple[_Slot, _Slot]]
    if "key_cache" in vars(cache):
        layers = [((cache.key_cache, i), (cache.value_cache, i)) for i in range(len(cache.key_cache))]
    else:
        layers = [
            ((vars(x), "keys"), (vars(x), "values"))
            for x in getattr(cache, "layers", ())
            if hasattr(x, "keys")
        ]

    def take(slot: _Slot) -> Tensor:
        (table, key), states = slot, _read(slot)
        table[key] = states.new_empty(()).expand(1, 1, states.shape[2], 1)
        return convert(states)

    return [(take(keys), take(values)) for keys, values in layers if _is_filled(_read(keys))]


def _is_filled(states: Any) -> bool:
    return isinstance(states, Tensor) and states.ndim == 4 and states.numel() > 0


def _slots(owner: Any) -> Iterator[_Slot]:
    """Those that hold states, in a cache, in its layers and in their lists and dictionaries."""
    table = owner if isinstance(owner, list | dict) else vars(owner)
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if isinstance(value, Tensor):
            if value.ndim > 1 and value.untyped_storage().nbytes() > value.itemsize:  # more than a length
                yield table, key
        elif isinstance(value, list | dict) or (isinstance(owner, list) and hasattr(value, "__dict__")):
            yield from _slots(value)


def _read(slot: _Slot) -> Any:
    return slot[0][slot[1]]


def _keeps_nothing(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return keys, values
