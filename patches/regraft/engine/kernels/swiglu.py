"""A gated MLP's activation and multiplication as one kernel each way, with no activation kept."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from regraft.core.changes import overriding, overriding_all
from regraft.engine.device import kernels_of
from regraft.engine.kernels import Context, Function, selfcheck
from regraft.engine.kernels.selfcheck import agrees, recognise
from regraft.engine.model import structure
from regraft.engine.model.wrappers import forward_name

Activation = tuple[float, float]  # a and b in x * sigmoid(a x + b x^3)

_TANH_GELU = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    (1.0, 0.0): nn.functional.silu,
    (_TANH_GELU, 0.044715 * _TANH_GELU): functools.partial(nn.functional.gelu, approximate="tanh"),
}
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def swiglu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, for two tensors of any one shape."""
    device, dtype, kernel = gate.device, gate.dtype, kernels_of(gate.device).swiglu
    if kernel and dtype in _TOLERANCE and (up.shape, up.dtype) == (gate.shape, dtype) and gate.numel() > 0:
        variant = (device, dtype, activation)
        check = functools.partial(_self_check, device, dtype, activation)
        if selfcheck.passes("the gated MLP's kernel", "the activation runs in torch", variant, check):
            if torch.is_grad_enabled():
                return _Swiglu.apply(gate, up, activation)
            return kernel(gate.contiguous(), up.contiguous(), *activation)
    return reference(gate, up, activation)


def reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """A `forward` for this module, if it is a gated MLP."""
    found = wiring_of(module)
    if found is None:
        return None
    others = (child for child in module.children() if child not in found[1])
    traced = next((child for child in others if not structure.can_be_bypassed(child)), None)
    return functools.partial(_forward, module, *found, traced)


def wiring_of(module: nn.Module) -> tuple[Activation, list[nn.Module]] | None:
    """The activation and [gate, up, down], if this module computes `down(activation(gate(x)) * up(x))`."""
    projections = [child for child in module.children() if hasattr(child, "in_features")]
    others = [child for child in module.children() if child not in projections]
    if len(projections) != 3 or module._parameters or module._buffers or len(others) > 1:
        return None
    if any(other._parameters or other._modules or not structure.only_zero_watches(other) for other in others):
        return None
    return recognise(_wiring, module, projections)


def _wiring(module: nn.Module, projections: list[nn.Module]) -> tuple[Activation, list[nn.Module]] | None:
    """Replace the three projections by known outputs, and see what the module does between them."""
    hidden, inputs = torch.randn(1, 2, 64), {}
    spreads = torch.tensor([[1.0], [50.0]])  # some families clamp
    outputs = {projection: torch.randn(1, 2, 64) * spreads for projection in projections}

    def planted(projection: nn.Module, given: Tensor) -> Tensor:
        inputs[projection] = given
        return outputs[projection].clone()

    children = {
        name: functools.partial(planted, child) if child in outputs else child.forward
        for name, child in module.named_children()
    }
    with overriding_all([(module, "_modules", children), (module, "training", True)]):
        result = type(module).forward(module, hidden)
    for (gate, up, down), activation in itertools.product(itertools.permutations(projections), ACTIVATIONS):
        is_wired = inputs[gate] is inputs[up] is hidden and agrees(result, outputs[down])
        if is_wired and agrees(inputs[down], reference(outputs[gate], outputs[up], activation)):
            return activation, [gate, up, down]
    return None


def _forward(
    module: nn.Module,
    activation: Activation,
    projections: list[nn.Module],
    traced: nn.Module | None,
    *inputs: Tensor,
    **more: object,
) -> Tensor:
    if len(inputs) != 1 or more:
        return type(module).forward(module, *inputs, **more)
    gate, up, down = projections
    if traced is None:
        return down(swiglu(gate(*inputs), up(*inputs), activation))
    # ZeRO-3 prefetches by the order of all modules' calls, and another rank may be fusing nothing.
    with overriding(traced, forward_name(traced), lambda gates: gates):
        return down(swiglu(traced(gate(*inputs)), up(*inputs), activation))


def _self_check(device: torch.device, dtype: torch.dtype, activation: Activation) -> None:
    numbers = torch.randn(3, 5, 1008, generator=torch.Generator().manual_seed(0)).mul_(3).to(device, dtype)

    def results(compute: Callable[..., Tensor], numbers: Tensor) -> tuple[Tensor, ...]:
        gate, up = (x.clone().requires_grad_() for x in numbers[:2])
        output = compute(gate, up, activation)
        return output, *torch.autograd.grad(output, (gate, up), numbers[2])

    names = "the output", "the gate's gradient", "the up projection's gradient"
    pairs = zip(names, results(_Swiglu.apply, numbers), results(reference, numbers.float()), strict=True)
    for name, found, wanted in pairs:
        selfcheck.compare(name, found, wanted, _TOLERANCE[dtype])


class _Swiglu(Function):
    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        gate, up, ctx.activation = gate.contiguous(), up.contiguous(), activation
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels_of(gate.device)
        return ctx.kernels.swiglu(gate, up, *activation)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.swiglu_backward(grads[0].contiguous(), *ctx.saved_tensors, *ctx.activation), None
