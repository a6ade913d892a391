"""A model's layers for a step of one token a row, in which the number of kernels decides the time.

The model's own Python runs. Linear layers that share an input are joined, a residual addition waits for the
norm that follows it, and the norms and the rotation of queries and keys wait for attention.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from regraft.core import notices
from regraft.core.changes import Override, overriding_all
from regraft.engine.kernels import decode_linear, fusion, lora, rms_norm, rope, swiglu
from regraft.engine.kernels.deferred import Deferred, Heads, Sum, computed, recipe_of
from regraft.engine.kernels.lora_matmuls import Frozen
from regraft.engine.model import structure
from regraft.engine.model.wrappers import forward_name
from regraft.upstream.peft import LoraLayer

Forward = Callable[..., Tensor]


class _Parts:
    """What can be fused in a model. It is found while the modules run their own `forward`."""

    def __init__(self, modules: dict[str, nn.Module], plan: fusion.FusionPlan) -> None:
        own = [module for module in modules.values() if structure.runs_own_forward(module)]
        self.norms = {module: variant for module in own if (variant := rms_norm.variant_of(module))}
        self.rope_homes = rope.homes(modules.values())
        self.plain = {module for module in own if structure.is_plain_linear(module)}
        adapted = lora.fusable_layers(modules) if fusion.LORA in plan.kinds else {}
        self.adapted = {modules[name] for name in adapted}
        joinable = set(filter(structure.can_be_bypassed, self.plain | self.adapted))
        wirings = {module: wiring for module in own if (wiring := swiglu.wiring_of(module))}
        self.mlps = {mlp: wiring for mlp, wiring in wirings.items() if joinable.issuperset(wiring[1][:2])}
        joinable -= {layer for _, layers in self.mlps.values() for layer in layers[:2]}
        self.groups: list[list[nn.Module]] = []
        for names in (*plan.groups, *([name] for name in adapted)):
            layers = [layer for name in names if (layer := modules.get(name)) in joinable]
            joinable.difference_update(layers)
            for start in range(0, len(layers), decode_linear.MOST_LAYERS):
                group = layers[start : start + decode_linear.MOST_LAYERS]
                if len(group) > 1 or group[0] in self.adapted:  # one plain layer is one kernel already
                    self.groups.append(group)


class DecodeLayers:
    """Make it before `fusion.fused` is entered, and take its steps inside, while no weight changes.

    The first step must be eager, and should have the most rows: kernels are checked and timed in it.
    """

    def __init__(self, model: nn.Module, plan: fusion.FusionPlan) -> None:
        known = structure.of(model)
        self._parts = known.derived((_Parts, plan), lambda: _Parts(known.modules, plan))
        self._embeddings, self._seeds = known.embeddings, _Seeds()
        self._rotations = rope.overrides(self._parts.rope_homes)
        # Dynamo would trace the deferred tensors, and compile again for each layer.
        self._is_compiled = any(
            m._compiled_call_impl or "_orig_mod" in m._modules for m in known.modules.values()
        )
        if self._is_compiled:
            notices.note(fusion.TOPIC, "decoding does not join its kernels, because some layers are compiled")

    @contextmanager
    def step(self) -> Iterator[None]:
        """One forward pass without gradients, on [rows, 1] tokens."""
        try:
            with overriding_all([] if self._is_compiled else self._overrides):
                yield
        finally:
            self._seeds.forget()

    @functools.cached_property
    def _overrides(self) -> list[Override]:
        parts = self._parts
        found: list[Override] = [(home, name, fused.deferred) for home, name, fused in self._rotations]

        def around(module: nn.Module, function: Callable[..., Tensor], *arguments: object) -> None:
            name = forward_name(module)
            found.append(
                (module, name, functools.partial(_forward, function, arguments, getattr(module, name)))
            )

        if self._embeddings is not None:
            around(self._embeddings, _embed)
        for module, variant in parts.norms.items():
            around(module, _norm, module, variant)
        for mlp, (activation, (gate, up, down)) in parts.mlps.items():
            around(mlp, _mlp, _Group([gate, up], activation, parts, self._seeds), down)
        for layers in parts.groups:
            group = _Group(layers, None, parts, self._seeds)
            found.append((group, "pending", {}))  # so that nothing outlasts an interrupted step
            for index, layer in enumerate(layers):
                around(layer, _linear, group, index)
        return found


class _Seeds:
    """Dropout's random numbers: one draw from torch's generator in a step, and a salt for each use."""

    def __init__(self) -> None:
        self.forget()

    def __call__(self, device: torch.device) -> tuple[Tensor, int]:
        if device not in self._seeds:
            self._seeds[device] = torch.randint(2**62, (1,), device=device)
        return self._seeds[device], next(self._salts)

    def forget(self) -> None:
        self._seeds: dict[torch.device, Tensor] = {}
        self._salts = itertools.count()


class _Group:
    """Linear layers that share their input. With an activation they are a gated MLP's first two."""

    def __init__(
        self, layers: Sequence[nn.Module], activation: swiglu.Activation | None, parts: _Parts, seeds: _Seeds
    ) -> None:
        self.pending: dict[int, tuple[Tensor, Tensor]] = {}  # each later layer's input and output
        self._layers, self._activation, self._parts, self._seeds = layers, activation, parts, seeds
        self._own: list[Override] = [(x, forward_name(x), getattr(x, forward_name(x))) for x in layers]
        self._chosen: tuple[object, decode_linear.Way] | None = None

    def __call__(self, hidden: Tensor) -> list[Tensor]:
        # Read at every call, as PEFT reads it: a model may switch its adapters in its own `forward`.
        adapters = [self._adapter(layer) for layer in self._layers]
        state = (
            hidden.dtype,
            [adapter and (id(adapter.a), adapter.scale, adapter.dropout) for adapter in adapters],
        )
        if self._chosen is None or self._chosen[0] != state:
            self._chosen = state, self._choose(hidden, adapters)
        return self._chosen[1](hidden)

    def _adapter(self, layer: nn.Module) -> lora.Adapter | None:
        return (
            lora.active_adapter(lora.Fusable(cast(LoraLayer, layer)))
            if layer in self._parts.adapted
            else None
        )

    def _choose(self, hidden: Tensor, adapters: list[lora.Adapter | None]) -> decode_linear.Way:
        # Not a method, or the group would hold itself, and its packed factors until a garbage collection.
        in_torch = functools.partial(_in_torch, self._layers, self._own, self._activation)
        described = []
        for layer, (*_, forward), adapter in zip(self._layers, self._own, adapters, strict=True):
            if adapter is None and layer in self._parts.adapted:  # DoRA, say, or several adapters
                return in_torch
            base = cast(nn.Linear, adapter.base if adapter else layer)
            matrix = Frozen(base.weight, base.bias) if base in self._parts.plain else None
            if isinstance(forward, fusion.CastLinear):
                matrix = forward.weights()
            described.append(
                decode_linear.Layer(base if adapter else forward, matrix, adapter, base.out_features)
            )
        return decode_linear.Joined(described, self._activation, hidden, self._seeds).fastest_way(
            hidden, in_torch
        )


def _in_torch(
    layers: Sequence[nn.Module], own: list[Override], activation: swiglu.Activation | None, hidden: Tensor
) -> list[Tensor]:
    with overriding_all(own):
        outputs = [layer(hidden) for layer in layers]
    return [swiglu.swiglu(outputs[0], outputs[1], activation)] if activation else outputs


def _forward(function: Forward, arguments: tuple, own: Forward, *inputs: Tensor, **more: object) -> Tensor:
    is_usual = len(inputs) == 1 and not more and type(inputs[0]) in (Tensor, Deferred)
    return function(own, *arguments, *inputs) if is_usual else own(*inputs, **more)


def _embed(own: Forward, tokens: Tensor) -> Tensor:
    hidden = own(tokens)
    return Deferred.residual(hidden) if type(hidden) is Tensor else hidden


def _norm(own: Forward, module: nn.Module, variant: rms_norm.Variant, hidden: Tensor) -> Tensor:
    found, recipe = variant.norm_for(module, hidden), recipe_of(hidden)
    if found and isinstance(recipe, Sum) and (both := rms_norm.add_norm(*recipe, *found)):
        cast(Deferred, hidden).settle(both[0])
        return both[1]
    if found and hidden.ndim == 4:  # [rows, 1, heads, size], or transposed
        return Deferred.of(Heads(computed(hidden), found[0]), found[1], lambda: own(computed(hidden)))
    return own(computed(hidden))


def _mlp(own: Forward, group: _Group, down: nn.Module, hidden: Tensor) -> Tensor:
    return down(group(computed(hidden))[0]) if _is_one_token(hidden) else own(computed(hidden))


def _linear(own: Forward, group: _Group, index: int, hidden: Tensor) -> Tensor:
    given, output = group.pending.pop(index, (None, hidden))
    if given is hidden:
        return output
    if index or not _is_one_token(hidden):
        return own(computed(hidden))
    first, *rest = group(computed(hidden))
    group.pending = {number: (hidden, output) for number, output in enumerate(rest, 1)}
    return first


def _is_one_token(hidden: Tensor) -> bool:
    return hidden.ndim == 3 and hidden.shape[1] == 1 and hidden.shape[0] > 0
