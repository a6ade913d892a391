"""PEFT's `disable_adapter`, replayed.

PEFT walks through every module a dozen times to turn adapters off and on, which for a small model takes
longer than a GPU needs for the reference pass. So what it does to the model is recorded, and is replayed
whenever the adapters are in the state in which it was recorded.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass
from typing import cast

from torch import nn

from regraft.core import notices
from regraft.engine.model import structure
from regraft.engine.model.distributed import gathers_weights
from regraft.features.reference.effects import Attributes, Effect, Snapshot, is_scalar
from regraft.upstream import peft
from regraft.upstream.peft import PeftModel

PATCH = "reference-switch"

_MOST_ATTEMPTS = 8  # each is slower than PEFT alone, so adapters that keep changing are left to PEFT


class _State:
    """What PEFT's switch may depend on: its layers' flags and adapter names, and which weights train."""

    def __init__(self, modules: list[Attributes], layers: set[int], weights: list[nn.Parameter]) -> None:
        places = [
            (index, name)
            for index in layers
            for name, value in modules[index].items()
            if name != "training" and all(map(is_scalar, value if isinstance(value, list) else [value]))
        ]
        self._indices, self._names = [index for index, _ in places], [name for _, name in places]
        self._layers = layers
        self._values = list(map(copy, self._read(modules, weights)))

    def holds(self, modules: list[Attributes], weights: list[nn.Parameter]) -> bool:
        return self._read(modules, weights) == self._values

    def _read(self, modules: list[Attributes], weights: list[nn.Parameter]) -> list[object]:
        return [
            *map(dict.get, map(modules.__getitem__, self._indices), self._names),
            *(len(modules[index]) for index in self._layers),  # a flag may start as its class's default
            *(weight.requires_grad for weight in weights),
        ]


@dataclass(frozen=True)
class _SavedSwitch:
    before: _State
    entering: Effect
    inside: _State
    leaving: Effect


class _Switch:
    def __init__(self, submodules: list[nn.Module]) -> None:
        self.is_running_peft = False
        self._attributes = list(map(vars, submodules))
        self._weight_tables = [module._parameters for module in submodules if module._parameters]
        # The model itself comes first. It is not kept here, or it could never be freed.
        self._layers = {0} | {index for index, m in enumerate(submodules, 1) if hasattr(m, peft.OFF)}
        self._saved: _SavedSwitch | None = None
        self._attempts_left = _MOST_ATTEMPTS

    def turned_off(self, model: PeftModel) -> AbstractContextManager[None] | None:
        modules = [vars(model), *self._attributes]
        if self._saved and self._saved.before.holds(modules, self._weights()):
            return self._replayed(model, modules, self._saved)
        if not self._attempts_left or any(own.get(peft.OFF) for own in modules):  # as in a nested block
            return None
        self._attempts_left -= 1
        return self._recorded(model, modules)

    @contextmanager
    def _replayed(self, model: PeftModel, modules: list[Attributes], saved: _SavedSwitch) -> Iterator[None]:
        notices.count(PATCH, "adapters switched from memory")
        weights = self._weights()
        saved.entering.apply(modules, weights)
        try:
            yield
        finally:
            is_as_recorded = saved.inside.holds(modules, self._weights())
            saved.leaving.apply(modules, weights)
            if not is_as_recorded:  # the block changed the adapters, so PEFT decides how they are left
                with self._by_peft(model):
                    pass

    @contextmanager
    def _recorded(self, model: PeftModel, modules: list[Attributes]) -> Iterator[None]:
        before, earlier = _State(modules, self._layers, self._weights()), self._snapshot(modules)
        with self._by_peft(model):
            entering = self._snapshot(modules).effect_since(earlier)
            inside = _State(modules, self._layers, self._weights())
            yield
            is_undisturbed, earlier = inside.holds(modules, self._weights()), self._snapshot(modules)
        leaving = self._snapshot(modules).effect_since(earlier)
        is_restored = before.holds(modules, self._weights())
        if (
            entering
            and leaving
            and is_undisturbed
            and is_restored
            and self._stay_in_layers(entering, leaving)
        ):
            self._saved = _SavedSwitch(before, entering, inside, leaving)
        elif not self._attempts_left:
            notices.note(PATCH, "PEFT switches these adapters itself, because that does more than set flags")

    def _stay_in_layers(self, entering: Effect, leaving: Effect) -> bool:
        """Whether the same attributes are set both ways, and only where a `_State` sees them."""
        places = entering.assignments.keys()
        return places == leaving.assignments.keys() and {index for index, _ in places} <= self._layers

    @contextmanager
    def _by_peft(self, model: PeftModel) -> Iterator[None]:
        self.is_running_peft = True
        try:
            with model.disable_adapter():
                yield
        finally:
            self.is_running_peft = False

    def _snapshot(self, modules: list[Attributes]) -> Snapshot:
        return Snapshot(modules, self._weights())

    def _weights(self) -> list[nn.Parameter]:
        return [weight for table in self._weight_tables for weight in table.values() if weight is not None]


def without_adapters(model: PeftModel) -> AbstractContextManager[None] | None:
    """A block with the model's adapters off, or None where PEFT's own code has to run."""
    if any(config.peft_type != "LORA" for config in model.peft_config.values()):
        return None
    known = structure.of(cast(nn.Module, model))
    if known.derived(gathers_weights, lambda: gathers_weights(cast(nn.Module, model))):
        return None
    switch = known.derived(_Switch, lambda: _Switch(list(known.modules.values())))
    return None if switch.is_running_peft else switch.turned_off(model)
