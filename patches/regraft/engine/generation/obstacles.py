"""What a replayed step would leave out, or not see."""

from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from regraft.engine import devices, structure
from regraft.upstream import peft


def to_replaying(model: nn.Module, device: torch.device) -> str | None:
    if devices.has_pluggable_allocator(device):
        return "a pluggable allocator does not keep a CUDA graph's memory apart"
    modules = structure.of(model).modules
    places = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    hooks = (vars(module).get("_hf_hook") for module in modules.values())
    if torch.device("meta") in places or any(getattr(hook, "offload", False) for hook in hooks):
        return "some weights are offloaded"
    return None if places == {device} else "the model is on several devices"


class Watch:
    """Sees a change to a weight, an adapter, a mode or a hook. Little Python runs for each module."""

    def __init__(self, known: structure.Structure) -> None:
        self._structure, self._modules = known.look(), known.modules.values()
        self._adapted = list(map(vars, peft.adapted(self._modules)))
        self._tables = known.weight_tables
        self._hooks = [vars(module)[name] for module in self._modules for name in structure.HOOK_TABLES[:2]]
        # Offloading makes new weights at each call.
        self._tables = [
            table for table in self._tables if not any(w is not None and w.is_meta for w in table.values())
        ]
        self._weights = [
            w for table in self._tables for w in table.values() if w is not None and not w.is_inference()
        ]
        self._seen = self._look()

    def sees_a_change(self) -> bool:
        return not self._structure.holds() or self._look() != self._seen

    def _look(self) -> list[Any]:
        return [
            list(map(id, chain.from_iterable(map(dict.values, self._tables)))),
            list(map(attrgetter("_version"), self._weights)),
            list(map(torch.Tensor.data_ptr, self._weights)),
            list(map(attrgetter("training"), self._modules)),
            sum(map(len, self._hooks)),
            list(map(itemgetter(peft.OFF), self._adapted)),
            peft.choices(self._adapted),
            [tuple(own["scaling"].values()) for own in self._adapted if isinstance(own.get("scaling"), dict)],
        ]
