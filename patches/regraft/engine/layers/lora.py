"""PEFT's LoRA layers, fused. Layers that are called on one tensor are computed together."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from regraft.core.changes import overriding_all
from regraft.engine import models, structure
from regraft.engine.attention import masks
from regraft.engine.layers import lora_products
from regraft.engine.layers.lora_products import Factors, Frozen, as_type
from regraft.engine.layers.recognising import agrees, attempt
from regraft.upstream.peft import LoraLayer

_CLASSES = {"peft.tuners.lora.layer": ["Linear"], "peft.tuners.lora.bnb": ["Linear4bit", "Linear8bitLt"]}


class Adapter(NamedTuple):
    """The one adapter that is active in a layer."""

    base: nn.Module
    down: Tensor
    up: Tensor
    scale: float
    dropout: nn.Module | None  # if it drops anything now
    frozen: Frozen | None  # if the base layer is a plain matrix that does not train


def is_matrix(module: Any) -> bool:
    plain = type(module) is nn.Linear and structure.can_be_bypassed(module)
    return plain and type(module.weight) is nn.Parameter and module.weight.is_floating_point()


def fusable(modules: Mapping[str, Any]) -> dict[str, LoraLayer]:
    """Layers of a class that computes `base(x) + scale B A dropout(x)`, whose factors nobody watches."""
    classes = {getattr(sys.modules.get(home), name, None) for home in _CLASSES for name in _CLASSES[home]}
    layers: dict[str, LoraLayer] = {
        name: layer
        for name, layer in modules.items()
        if type(layer) in classes
        and structure.runs_own_forward(layer)
        and all(is_matrix(part) for part in (*layer.lora_A.values(), *layer.lora_B.values()))
        and all(map(structure.can_be_bypassed, layer.lora_dropout.values()))
    }
    samples = {type(layer): layer for layer in layers.values()}
    adds_up = {cls for cls, layer in samples.items() if attempt(_adds_up, layer)}
    return {name: layer for name, layer in layers.items() if type(layer) in adds_up}


def _adds_up(layer: LoraLayer) -> bool:
    """With factors of its own: a new adapter's B is zero, and would hide whatever the class does with it."""
    hidden, base, down, up = torch.randn(1, 3, 8), nn.Linear(8, 6), nn.Linear(8, 2), nn.Linear(2, 6)
    parts = {"lora_A": {"trial": down}, "lora_B": {"trial": up}, "lora_dropout": {"trial": torch.sin}}
    state = {"scaling": {"trial": 0.7}, "use_dora": {"trial": False}, "_active_adapter": ["trial"]}
    changes = parts | state | {"base_layer": base, "_disable_adapters": False, "merged_adapters": []}
    with overriding_all([(layer, name, value) for name, value in changes.items()]):
        return agrees(type(layer).forward(layer, hidden), base(hidden) + 0.7 * up(down(hidden.sin())))


def active_adapter(layer: LoraLayer, base_is_matrix: bool) -> Adapter | None:
    """Read at every call, as PEFT reads it. None unless exactly one plain adapter is at work."""
    parts = layer._modules  # past `Module.__getattr__`, which would cost more than the products' launches
    downs = parts["lora_A"]._modules
    active = layer._active_adapter
    names = [name for name in ([active] if isinstance(active, str) else active) if name in downs]
    if layer._disable_adapters or layer.merged_adapters or len(names) != 1:
        return None
    name, base = names[0], parts["base_layer"]
    down, up = downs[name]._parameters, parts["lora_B"]._modules[name]._parameters
    is_variant = layer.use_dora.get(name) or name in vars(layer).get("lora_variant", ())
    if is_variant or up["bias"] is not None or up["weight"].dtype != down["weight"].dtype:
        return None
    dropout, frozen = parts["lora_dropout"]._modules[name], None
    if type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p)):
        dropout = None
    if base_is_matrix:
        weight, bias = base._parameters["weight"], base._parameters["bias"]
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        frozen = None if trains else Frozen(weight, bias)
    return Adapter(base, down["weight"], up["weight"], layer.scaling[name], dropout, frozen)


@contextmanager
def finding_groups(modules: Mapping[str, Any]) -> Iterator[list[tuple[str, ...]]]:
    """After a forward pass in the block: the layers that got the same tensor, in the order of their calls."""
    first_user = WeakIdKeyDictionary()  # weak, or every layer's input would outlive checkpointing
    inputs: dict[str, str] = {}  # each named after the first layer that got it

    def watched(name: str, layer: LoraLayer, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if name not in inputs:
            inputs[name] = first_user.setdefault(hidden, name)
        return type(layer).forward(layer, hidden, *args, **kwargs)

    groups: list[tuple[str, ...]] = []
    watching = [
        (layer, models.forward_name(layer), functools.partial(watched, name, layer))
        for name, layer in fusable(modules).items()
    ]
    with overriding_all(watching):
        yield groups
    by_input = defaultdict(list)
    for name, source in inputs.items():
        by_input[source, name.rpartition(".")[0]].append(name)
    groups += [tuple(names) for names in by_input.values() if len(names) > 1]


class Group:
    """The first layer's call computes them all, and the others collect their results."""

    def __init__(self, layers: Sequence[LoraLayer]) -> None:
        self.layers = layers
        self.forwards: list[Callable[..., Tensor]] = [
            functools.partial(self._forward, place) for place in range(len(layers))
        ]
        self.waiting: dict[int, tuple[Tensor, Tensor]] | None = None  # input and result, by place
        self.held: dict[Any, Factors] | None = None  # while no weight changes, the factors as last cast
        self._matrices = [is_matrix(layer.base_layer) for layer in layers]
        self._names = [models.forward_name(layer) for layer in layers]

    def _forward(self, place: int, *inputs: Tensor, **more: Any) -> Tensor:
        layer = self.layers[place]
        if len(inputs) != 1 or more:
            return type(layer).forward(layer, *inputs, **more)
        hidden = inputs[0]
        if self.waiting and place in self.waiting:
            given, result = self.waiting.pop(place)
            if given is hidden:
                return result
        if layer._disable_adapters and not layer.merged_adapters:
            return layer._modules["base_layer"](hidden)
        adapter = active_adapter(layer, self._matrices[place])
        if adapter is None:
            return type(layer).forward(layer, hidden)
        others = self._companions(adapter) if place == 0 and len(self.layers) > 1 else {}
        first, *rest = self._project(hidden, [adapter, *others.values()])
        if others:
            self.waiting = {place: (hidden, result) for place, result in zip(others, rest, strict=True)}
        return first

    def _companions(self, first: Adapter) -> dict[int, Adapter]:
        # With dropout each draws a mask of its own. A layer that was wrapped since may get another input.
        wrapped = (vars(layer).get(name) for layer, name in zip(self.layers, self._names, strict=True))
        if first.dropout is not None or list(wrapped) != self.forwards:
            return {}
        found = {p: active_adapter(self.layers[p], self._matrices[p]) for p in range(1, len(self.layers))}
        return {p: other for p, other in found.items() if other and _kind(other) == _kind(first)}

    def _project(self, hidden: Tensor, adapters: list[Adapter]) -> list[Tensor]:
        first = adapters[0]
        bases = [adapter.frozen for adapter in adapters if adapter.frozen]
        wide = masks.compute_dtype(bases[0].weight if bases else hidden)
        # In a rollout a cast of each layer's input and output would be a quarter of all kernels.
        narrow = masks.compute_dtype(first.down) if self.held is None else wide
        flat = hidden.reshape(-1, hidden.shape[-1])
        if flat.device != first.down.device:  # as a device hook would
            flat = flat.to(first.down.device)
        shared = as_type(flat, wide) if bases else flat
        source = shared if narrow == shared.dtype else as_type(flat, narrow)
        source = source if first.dropout is None else first.dropout(source)
        downs, ups = [adapter.down for adapter in adapters], [adapter.up for adapter in adapters]
        with torch._C._DisableAutocast():
            if torch.is_grad_enabled():
                apart = shared if bases and shared is not source else None
                outputs = lora_products.Updates.apply(source, apart, (first.scale, bases, wide), *downs, *ups)
            else:
                factors = self._factors(downs, ups, narrow)
                outputs, _ = lora_products.updates(source, factors, first.scale, bases, wide)
            lora_products.add_frozen(outputs, shared, bases)
        leading = tuple(hidden.shape)[:-1]
        results = [output.view(*leading, output.shape[1]) for output in outputs]
        if bases:
            return results
        return [
            _added(adapter.base(hidden), result) for adapter, result in zip(adapters, results, strict=True)
        ]

    def _factors(self, downs: list[Tensor], ups: list[Tensor], dtype: torch.dtype) -> Factors:
        held, key = {} if self.held is None else self.held, (dtype, *map(id, downs))
        if key not in held:
            held[key] = lora_products.cast(downs, ups, dtype)
        return held[key]


def _kind(adapter: Adapter) -> tuple[Any, ...]:
    base = adapter.frozen and adapter.frozen.weight.dtype
    return adapter.scale, adapter.dropout, adapter.down.dtype, adapter.down.device, base


def _added(base: Tensor, update: Tensor) -> Tensor:
    return (base + update).to(base.dtype)
