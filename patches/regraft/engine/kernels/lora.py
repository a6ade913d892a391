"""PEFT's LoRA and DoRA layers, fused. Layers that are called on one tensor are computed together."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from regraft.core.changes import Override, overriding_all
from regraft.engine.device import compute_dtype
from regraft.engine.kernels import dora
from regraft.engine.kernels.lora_matmuls import Factors, Frozen, Layers, project
from regraft.engine.kernels.selfcheck import agrees, recognise
from regraft.engine.model import structure
from regraft.engine.model.structure import is_plain_linear
from regraft.engine.model.wrappers import forward_name
from regraft.upstream.peft import LoraLayer

_CLASSES = {"peft.tuners.lora.layer": ["Linear"], "peft.tuners.lora.bnb": ["Linear4bit", "Linear8bitLt"]}


class Adapter(NamedTuple):
    """The one adapter that is active in a layer."""

    base: nn.Module
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    dropout: float  # the probability, or zero if nothing is dropped now
    frozen: Frozen | None  # if the base layer is a plain matrix that does not train
    magnitude: Tensor | None  # DoRA's [outputs]


class Fusable(NamedTuple):
    """A layer, and what may be done in place of its parts."""

    layer: LoraLayer
    has_plain_base: bool = False
    dora_names: frozenset[str] = frozenset()  # its adapters that compute what `dora.py` does


def fusable_layers(modules: Mapping[str, nn.Module]) -> dict[str, Fusable]:
    """Layers of a class that computes `base(x) + scale B A dropout(x)`, whose factors nobody watches."""
    classes = {getattr(sys.modules.get(home), name, None) for home in _CLASSES for name in _CLASSES[home]}
    own = {name: m for name, m in modules.items() if type(m) in classes and structure.runs_own_forward(m)}
    layers = {
        name: layer
        for name, layer in cast(dict[str, LoraLayer], own).items()
        if all(map(structure.is_plain_when_called, (*layer.lora_A.values(), *layer.lora_B.values())))
        and all(map(structure.can_be_bypassed, layer.lora_dropout.values()))
    }
    samples = {type(layer): layer for layer in layers.values()}
    plain = {cls for cls, layer in samples.items() if recognise(_matches_reference, layer)}
    verdicts: dict[object, bool | None] = {}

    def is_dora(layer: LoraLayer, name: str) -> bool:
        magnitude = layer.lora_magnitude_vector[name]
        kind = type(layer), type(magnitude), type(vars(layer).get("lora_variant", {}).get(name))
        if not structure.can_be_bypassed(magnitude):
            return False
        if kind not in verdicts:
            verdicts[kind] = recognise(_matches_dora, layer, name)
        return bool(verdicts[kind])

    def described(layer: LoraLayer) -> Fusable:
        if not structure.is_plain_when_called(layer.base_layer):
            return Fusable(layer)
        return Fusable(
            layer, True, frozenset(x for x, on in layer.use_dora.items() if on and is_dora(layer, x))
        )

    return {name: described(layer) for name, layer in layers.items() if type(layer) in plain}


def _on_trial(layer: LoraLayer, name: str, parts: Sequence[nn.Module], dropout: object) -> list[Override]:
    """Give it parts of our own: a new adapter's B is zero, and would hide whatever the class does with it."""
    base, a, b = parts
    changes = {"base_layer": base, "lora_A": {name: a}, "lora_B": {name: b}, "lora_dropout": {name: dropout}}
    state = {"scaling": {name: 0.7}, "_active_adapter": [name], "_disable_adapters": False}
    return [(layer, *change) for change in (*changes.items(), *state.items(), ("merged_adapters", []))]


def _matches_reference(layer: LoraLayer) -> bool:
    hidden, (base, a, b) = torch.randn(1, 3, 8), (nn.Linear(8, 6), nn.Linear(8, 2), nn.Linear(2, 6))
    changes = _on_trial(layer, "trial", (base, a, b), torch.sin)
    with overriding_all([*changes, (layer, "use_dora", {"trial": False})]):
        return agrees(type(layer).forward(layer, hidden), base(hidden) + 0.7 * b(a(hidden.sin())))


def _matches_dora(layer: LoraLayer, name: str) -> bool:
    """Releases of PEFT differ in what DoRA does with dropout and with a bias."""
    parts = base, a, b = nn.Linear(8, 6), nn.Linear(8, 2, bias=False), nn.Linear(2, 6, bias=False)
    hidden, magnitude = torch.randn(1, 3, 8), nn.Parameter(torch.randn(6))
    merged = base.weight + 0.7 * b.weight @ a.weight
    change = (magnitude / merged.norm(dim=1))[:, None] * merged - base.weight
    planted = (layer.lora_magnitude_vector[name], "_parameters", {"weight": magnitude})
    for dropout in (nn.Identity(), nn.Tanh()):
        with overriding_all([*_on_trial(layer, name, parts, dropout), planted, (layer, "training", True)]):
            if not agrees(type(layer).forward(layer, hidden), base(hidden) + dropout(hidden) @ change.T):
                return False
    return True


def active_adapter(fusable: Fusable) -> Adapter | None:
    """Read at every call, as PEFT reads it. None unless exactly one adapter is at work, of a known kind."""
    layer, has_plain_base, dora_names = fusable
    parts = layer._modules  # past `Module.__getattr__`, which would cost more than the matmuls' launches
    all_a, active = parts["lora_A"]._modules, layer._active_adapter
    names = [name for name in ([active] if isinstance(active, str) else active) if name in all_a]
    if layer._disable_adapters or layer.merged_adapters or len(names) != 1:
        return None
    name, base = names[0], parts["base_layer"]
    a, b = all_a[name]._parameters["weight"], parts["lora_B"]._modules[name]._parameters
    if b["bias"] is not None or b["weight"].dtype is not a.dtype:
        return None
    dropout, probability, frozen, magnitude = parts["lora_dropout"]._modules[name], 0.0, None, None
    if type(dropout) is nn.Dropout and dropout.p < 1:
        probability = dropout.p * dropout.training
    elif type(dropout) is not nn.Identity:
        return None
    if has_plain_base:
        weight, bias = base._parameters["weight"], base._parameters["bias"]
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        frozen = None if trains else Frozen(weight, bias)
    if frozen and name in dora_names:
        magnitude = parts["lora_magnitude_vector"]._modules[name]._parameters["weight"]
        probability *= layer.training
        if probability and compute_dtype(a) is not compute_dtype(frozen.weight):
            return None  # PEFT then multiplies by the base layer's weight in float32
    elif layer.use_dora.get(name) or name in vars(layer).get("lora_variant", ()):
        return None
    return Adapter(base, a, b["weight"], layer.scaling[name], probability, frozen, magnitude)


def find_groups(modules: Mapping[str, nn.Module], run: Callable[[], object]) -> list[tuple[str, ...]]:
    """The sibling layers that get the same tensor in the forward pass `run`, in the order of their calls.

    Plain linear layers count too, because decoding joins those as well.
    """
    first_user = WeakIdKeyDictionary()  # weak, or every layer's input would outlive checkpointing
    inputs: dict[str, str] = {}  # each named after the first layer that got it

    def watched(name: str, layer: nn.Module, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        if name not in inputs:
            inputs[name] = first_user.setdefault(hidden, name)
        return type(layer).forward(layer, hidden, *args, **kwargs)

    adapted = fusable_layers(modules)
    layers = [(name, x) for name, x in modules.items() if name in adapted or is_plain_linear(x)]
    with overriding_all([(x, forward_name(x), functools.partial(watched, name, x)) for name, x in layers]):
        run()
    by_input = defaultdict(list)
    for name, source in inputs.items():
        by_input[source, name.rpartition(".")[0]].append(name)
    return [tuple(names) for names in by_input.values() if len(names) > 1]


class Group:
    """Layers that share their input. The first one's call computes them all, and the others collect."""

    def __init__(self, members: Sequence[Fusable]) -> None:
        self.layers = [member.layer for member in members]
        self.forwards = [functools.partial(self._forward, index) for index in range(len(members))]
        self.pending: dict[int, tuple[Tensor, Tensor]] | None = None  # each later layer's input and output
        # These two are kept only while no weight changes.
        self.cast_factors: dict[Hashable, Factors] | None = None
        self.norms: dict[Hashable, list[Tensor]] | None = None  # DoRA's
        self._members = members
        self._places = [(vars(layer), forward_name(layer)) for layer in self.layers]

    def _forward(self, index: int, *inputs: Tensor, **more: object) -> Tensor:
        layer = self.layers[index]
        if len(inputs) != 1 or more:
            return type(layer).forward(layer, *inputs, **more)
        hidden = inputs[0]
        if self.pending and index in self.pending:
            given, output = self.pending.pop(index)
            if given is hidden:
                return output
        if layer._disable_adapters and not layer.merged_adapters:
            return layer._modules["base_layer"](hidden)
        adapter = active_adapter(self._members[index])
        if adapter is None:
            return type(layer).forward(layer, hidden)
        if index or len(self.layers) == 1:
            return self._project(hidden, [adapter])[0]
        others = self._joinable(adapter)
        first, *rest = self._project(hidden, [adapter, *others.values()])
        self.pending = {index: (hidden, output) for index, output in zip(others, rest, strict=True)}
        return first

    def _joinable(self, first: Adapter) -> dict[int, Adapter]:
        # A layer that was wrapped since may get another input. DoRA's dropout reaches the base layer too.
        is_wrapped = [own.get(name) for own, name in self._places] != self.forwards
        if is_wrapped or (first.dropout and first.magnitude is not None):
            return {}
        kind, found = _kind(first), enumerate(map(active_adapter, self._members[1:]), 1)
        return {index: other for index, other in found if other and _kind(other) == kind}

    def _project(self, hidden: Tensor, adapters: list[Adapter]) -> Sequence[Tensor]:
        first = adapters[0]
        _, all_a, all_b, _, _, bases, _ = zip(*adapters, strict=True)
        dtype = compute_dtype(first.frozen.weight if first.frozen else hidden)
        # In a rollout a cast of each layer's input and output would be a quarter of all kernels.
        lora_dtype = compute_dtype(first.a) if self.cast_factors is None else dtype
        layers = Layers(
            all_a, all_b, bases if first.frozen else (), first.scale, first.dropout, lora_dtype, dtype
        )
        moved = (
            hidden if hidden.device == first.a.device else hidden.to(first.a.device)
        )  # as a device hook would
        if first.magnitude is not None:
            return self._with_magnitudes(moved, layers, [cast(Tensor, x.magnitude) for x in adapters])
        outputs = self._sums(moved, layers)[0]
        if first.frozen:
            return outputs
        return [_add(adapter.base(hidden), update) for adapter, update in zip(adapters, outputs, strict=True)]

    def _sums(self, hidden: Tensor, layers: Layers) -> tuple[Sequence[Tensor], Factors]:
        if self.cast_factors is None:
            return project(hidden, layers)
        key = _key(layers)
        outputs, self.cast_factors[key] = project(hidden, layers, self.cast_factors.get(key))
        return outputs, self.cast_factors[key]

    def _with_magnitudes(self, hidden: Tensor, layers: Layers, magnitudes: list[Tensor]) -> Sequence[Tensor]:
        """`W (x - d) + bias + gain (W + scale B A) d`, where `d` is `x` after dropout."""
        dropped = nn.functional.dropout(hidden, layers.dropout) if layers.dropout else hidden
        unbiased = layers._replace(bases=[Frozen(base.weight, None) for base in layers.bases], dropout=0.0)
        (sums, factors), key = self._sums(dropped, unbiased), _key(layers)
        kept = {} if self.norms is None else self.norms
        if key not in kept:
            kept[key] = dora.norms_of(layers, factors)
        if not layers.dropout:
            return dora.rescale(sums, magnitudes, kept[key], [base.bias for base in layers.bases])
        (scaled,) = dora.rescale(sums, magnitudes, kept[key], [None])
        return [scaled.add_(nn.functional.linear(hidden - dropped, *layers.bases[0]))]


def _key(layers: Layers) -> Hashable:
    return layers.lora_dtype, *map(id, layers.all_a)


def _kind(adapter: Adapter) -> tuple[object, ...]:
    _, a, _, scale, dropout, frozen, magnitude = adapter
    rank = dropout and a.shape[0]  # with dropout, their A's are one batch of matmuls
    return scale, dropout, rank, a.dtype, a.device, frozen and frozen.weight.dtype, magnitude is None


def _add(base: Tensor, update: Tensor) -> Tensor:
    return (base + update).to(base.dtype)
