"""PEFT's LoRA layers, fused: `W x + scale B A x`, with a hand-written backward pass.

Layers that are called on one tensor are computed together. One matmul serves all their A's, one copy casts
all their factors, and every sum is formed inside a matmul.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from regraft.core.changes import overriding_all
from regraft.engine.device import compute_dtype
from regraft.engine.kernels import Context, Function
from regraft.engine.kernels.selfcheck import agrees, recognise
from regraft.engine.model import structure
from regraft.engine.model.structure import is_plain_linear
from regraft.engine.model.wrappers import forward_name
from regraft.upstream.peft import LoraLayer

_CLASSES = {"peft.tuners.lora.layer": ["Linear"], "peft.tuners.lora.bnb": ["Linear4bit", "Linear8bitLt"]}


class Frozen(NamedTuple):
    """A base layer's weights, which get no gradient."""

    weight: Tensor
    bias: Tensor | None


class Adapter(NamedTuple):
    """The one adapter that is active in a layer."""

    base: nn.Module
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    dropout: nn.Module | None  # if it drops anything now
    frozen: Frozen | None  # if the base layer is a plain matrix that does not train


class Factors(NamedTuple):
    stacked_a: Tensor  # [sum of ranks, inputs]
    bs: Sequence[Tensor]


def fusable_layers(modules: Mapping[str, nn.Module]) -> dict[str, LoraLayer]:
    """Layers of a class that computes `base(x) + scale B A dropout(x)`, whose factors nobody watches."""
    classes = {getattr(sys.modules.get(home), name, None) for home in _CLASSES for name in _CLASSES[home]}
    own = {name: m for name, m in modules.items() if type(m) in classes and structure.runs_own_forward(m)}
    layers = {
        name: layer
        for name, layer in cast(dict[str, LoraLayer], own).items()
        if all(map(is_plain_linear, (*layer.lora_A.values(), *layer.lora_B.values())))
        and all(map(structure.can_be_bypassed, layer.lora_dropout.values()))
    }
    samples = {type(layer): layer for layer in layers.values()}
    plain = {cls for cls, layer in samples.items() if recognise(_matches_reference, layer)}
    return {name: layer for name, layer in layers.items() if type(layer) in plain}


def _matches_reference(layer: LoraLayer) -> bool:
    """With factors of its own: a new adapter's B is zero, and would hide whatever the class does with it."""
    hidden, base, a, b = torch.randn(1, 3, 8), nn.Linear(8, 6), nn.Linear(8, 2), nn.Linear(2, 6)
    parts = {"lora_A": {"trial": a}, "lora_B": {"trial": b}, "lora_dropout": {"trial": torch.sin}}
    state = {"scaling": {"trial": 0.7}, "use_dora": {"trial": False}, "_active_adapter": ["trial"]}
    changes = parts | state | {"base_layer": base, "_disable_adapters": False, "merged_adapters": []}
    with overriding_all([(layer, name, value) for name, value in changes.items()]):
        return agrees(type(layer).forward(layer, hidden), base(hidden) + 0.7 * b(a(hidden.sin())))


def active_adapter(layer: LoraLayer, base_is_plain: bool) -> Adapter | None:
    """Read at every call, as PEFT reads it. None unless exactly one plain adapter is at work."""
    parts = layer._modules  # past `Module.__getattr__`, which would cost more than the matmuls' launches
    all_a, active = parts["lora_A"]._modules, layer._active_adapter
    names = [name for name in ([active] if isinstance(active, str) else active) if name in all_a]
    if layer._disable_adapters or layer.merged_adapters or len(names) != 1:
        return None
    name, base = names[0], parts["base_layer"]
    a, b = all_a[name]._parameters, parts["lora_B"]._modules[name]._parameters
    is_variant = layer.use_dora.get(name) or name in vars(layer).get("lora_variant", ())
    if is_variant or b["bias"] is not None or b["weight"].dtype != a["weight"].dtype:
        return None
    dropout, frozen = parts["lora_dropout"]._modules[name], None
    if type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p)):
        dropout = None
    if base_is_plain:
        weight, bias = base._parameters["weight"], base._parameters["bias"]
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        frozen = None if trains else Frozen(weight, bias)
    return Adapter(base, a["weight"], b["weight"], layer.scaling[name], dropout, frozen)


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

    def __init__(self, layers: Sequence[LoraLayer]) -> None:
        self.layers = layers
        self.forwards = [functools.partial(self._forward, index) for index in range(len(layers))]
        self.pending: dict[int, tuple[Tensor, Tensor]] | None = None  # each later layer's input and output
        self.cast_factors: dict[object, Factors] | None = None  # kept while no weight changes
        self._has_plain_base = [is_plain_linear(layer.base_layer) for layer in layers]
        self._names = [forward_name(layer) for layer in layers]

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
        adapter = active_adapter(layer, self._has_plain_base[index])
        if adapter is None:
            return type(layer).forward(layer, hidden)
        others = self._joinable(adapter) if index == 0 and len(self.layers) > 1 else {}
        first, *rest = self._project(hidden, [adapter, *others.values()])
        if others:
            self.pending = {index: (hidden, output) for index, output in zip(others, rest, strict=True)}
        return first

    def _joinable(self, first: Adapter) -> dict[int, Adapter]:
        # With dropout each draws a mask of its own. A layer that was wrapped since may get another input.
        installed = (vars(layer).get(name) for layer, name in zip(self.layers, self._names, strict=True))
        if first.dropout is not None or list(installed) != self.forwards:
            return {}
        found = {i: active_adapter(x, self._has_plain_base[i]) for i, x in enumerate(self.layers) if i}
        return {i: other for i, other in found.items() if other and _kind(other) == _kind(first)}

    def _project(self, hidden: Tensor, adapters: list[Adapter]) -> list[Tensor]:
        first, bases = adapters[0], [adapter.frozen for adapter in adapters if adapter.frozen]
        base_dtype = compute_dtype(bases[0].weight if bases else hidden)
        # In a rollout a cast of each layer's input and output would be a quarter of all kernels.
        lora_dtype = compute_dtype(first.a) if self.cast_factors is None else base_dtype
        flat = hidden.reshape(-1, hidden.shape[-1])
        if flat.device != first.a.device:  # as a device hook would
            flat = flat.to(first.a.device)
        base_input = _as_type(flat, base_dtype) if bases else flat
        lora_input = base_input if lora_dtype == base_input.dtype else _as_type(flat, lora_dtype)
        lora_input = lora_input if first.dropout is None else first.dropout(lora_input)
        all_a, all_b = [adapter.a for adapter in adapters], [adapter.b for adapter in adapters]
        with torch._C._DisableAutocast():
            if torch.is_grad_enabled():
                apart = base_input if bases and base_input is not lora_input else None
                outputs = _Updates.apply(lora_input, apart, (first.scale, bases, base_dtype), *all_a, *all_b)
            else:
                kept = {} if self.cast_factors is None else self.cast_factors
                key = (lora_dtype, *map(id, all_a))
                if key not in kept:
                    kept[key] = _cast(all_a, all_b, lora_dtype)
                outputs, _ = _updates(lora_input, kept[key], first.scale, bases, base_dtype)
            # In place and unseen by autograd, which `_Updates.backward` accounts for. It comes after all is
            # saved, so that checkpointing can stop before a layer's largest matmul when it recomputes.
            detached = base_input.detach()
            for output, base in zip(outputs, bases, strict=False):
                output.detach().addmm_(detached, _as_type(base.weight, detached.dtype).T)
        leading = tuple(hidden.shape)[:-1]
        results = [output.view(*leading, output.shape[1]) for output in outputs]
        if bases:
            return results
        return [_add(adapter.base(hidden), update) for adapter, update in zip(adapters, results, strict=True)]


class _Updates(Function):
    """`base_input` is None where the base layers take `lora_input` too, or where there are none."""

    @staticmethod
    def forward(
        ctx: Context, lora_input: Tensor, base_input: Tensor | None, settings: tuple, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.scale, ctx.bases, dtype = settings
        ctx.all_a, ctx.all_b = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        factors = _cast(ctx.all_a, ctx.all_b, lora_input.dtype)
        outputs, low_rank = _updates(lora_input, factors, ctx.scale, ctx.bases, dtype)
        # Not the factors: under checkpointing, a saved tensor costs the host more than casting them again.
        ctx.save_for_backward(lora_input, low_rank)
        ctx.inputs_differ = base_input is not None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        lora_input, low_rank = ctx.saved_tensors
        stacked_a, all_b = _cast(ctx.all_a, ctx.all_b, lora_input.dtype)
        grads = [_as_type(grad, low_rank.dtype) for grad in grad_outputs]
        grad_low_rank, grad_lora_input, grad_base_input = torch.empty_like(low_rank), None, None
        grad_weights: Sequence[Tensor | None] = [None] * 2 * len(all_b)
        with torch._C._DisableAutocast():
            for part, grad, b in zip(_by_layer(grad_low_rank, all_b), grads, all_b, strict=True):
                part.addmm_(grad, b, beta=0, alpha=ctx.scale)
            if any(ctx.needs_input_grad[3:]):
                pairs = [(grad_low_rank, lora_input), *zip(grads, _by_layer(low_rank, all_b), strict=True)]
                grad_weights = _grad_factors(pairs, ctx.all_a)
            if ctx.needs_input_grad[0]:
                grad_lora_input = torch.mm(grad_low_rank, stacked_a)
            if ctx.needs_input_grad[1 if ctx.inputs_differ else 0]:
                total = None if ctx.inputs_differ else grad_lora_input
                for grad, base in zip(grad_outputs, ctx.bases, strict=False):
                    matrix = _as_type(base.weight, grad.dtype)
                    total = torch.mm(grad, matrix) if total is None else total.addmm_(grad, matrix)
                grad_base_input = total if ctx.inputs_differ else None
        return grad_lora_input, grad_base_input, None, *grad_weights


def _updates(
    inputs: Tensor, factors: Factors, scale: float, bases: Sequence[Frozen], dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """Each layer's `scale B A inputs + bias`, and the [tokens, sum of ranks] in between. No gradients."""
    low_rank = inputs.new_empty(inputs.shape[0], factors.stacked_a.shape[0])
    low_rank.addmm_(inputs, factors.stacked_a.T, beta=0, alpha=scale)
    biases = [base.bias for base in bases] or [None] * len(factors.bs)
    outputs = [
        torch.mm(part, b.T) if bias is None else torch.addmm(bias.to(b.dtype), part, b.T)
        for part, b, bias in zip(_by_layer(low_rank, factors.bs), factors.bs, biases, strict=True)
    ]
    return outputs if low_rank.dtype == dtype else [output.to(dtype) for output in outputs], low_rank


def _cast(all_a: Sequence[Tensor], all_b: Sequence[Tensor], dtype: torch.dtype) -> Factors:
    if all_a[0].dtype == dtype:
        return Factors(all_a[0] if len(all_a) == 1 else torch.cat(list(all_a)), all_b)
    weights = [*all_a, *all_b]
    buffer = all_a[0].new_empty(sum(weight.numel() for weight in weights), dtype=dtype)
    copies = _views(buffer, [weight.shape for weight in weights])
    torch.ops.aten._foreach_copy_(copies, weights)
    return Factors(buffer[: sum(a.numel() for a in all_a)].view(-1, all_a[0].shape[1]), copies[len(all_a) :])


def _grad_factors(pairs: list[tuple[Tensor, Tensor]], all_a: Sequence[Tensor]) -> list[Tensor]:
    """The A's and the B's gradients. The first pair multiplies to the stacked A's, each other to one B's."""
    dtype = all_a[0].dtype
    if pairs[0][0].dtype is dtype:
        grad_a, *grad_bs = [torch.mm(left.T, right) for left, right in pairs]
        parts = [grad_a] if len(all_a) == 1 else grad_a.split_with_sizes([a.shape[0] for a in all_a])
        return [*parts, *grad_bs]
    shapes = [torch.Size((left.shape[1], right.shape[1])) for left, right in pairs]
    buffer = pairs[0][0].new_empty(sum(shape.numel() for shape in shapes))  # so that one copy casts all
    for (left, right), out in zip(pairs, _views(buffer, shapes), strict=True):
        torch.mm(left.T, right, out=out)
    return _views(buffer.to(dtype), [*(a.shape for a in all_a), *shapes[1:]])


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes longer to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _views(buffer: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = buffer.split_with_sizes([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _by_layer(low_rank: Tensor, all_b: Sequence[Tensor]) -> Sequence[Tensor]:
    return (low_rank,) if len(all_b) == 1 else low_rank.split_with_sizes([b.shape[1] for b in all_b], 1)


def _kind(adapter: Adapter) -> tuple[object, ...]:
    base = adapter.frozen and adapter.frozen.weight.dtype
    return adapter.scale, adapter.dropout, adapter.a.dtype, adapter.a.device, base


def _add(base: Tensor, update: Tensor) -> Tensor:
    return (base + update).to(base.dtype)
