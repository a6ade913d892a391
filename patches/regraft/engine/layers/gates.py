"""A gated MLP's activation and product as one Triton kernel each way, with no activation kept."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core.changes import overriding_all
from regraft.engine import devices, structure
from regraft.engine.devices import selfcheck
from regraft.engine.devices.kernels import Call, Function, replays, stand_in
from regraft.engine.layers.recognising import agrees, attempt

Curve = tuple[float, float]  # a and b of the activation x * sigmoid(a x + b x^3)

_TANH_GELU = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS: dict[Curve, Callable[[Tensor], Tensor]] = {
    (1.0, 0.0): nn.functional.silu,
    (_TANH_GELU, 0.044715 * _TANH_GELU): functools.partial(nn.functional.gelu, approximate="tanh"),
}
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    projections = [child for child in module.children() if hasattr(child, "in_features")]
    others = [child for child in module.children() if child not in projections]
    if len(projections) != 3 or module._parameters or module._buffers or len(others) > 1:
        return None
    if any(other._parameters or other._modules or not structure.can_be_bypassed(other) for other in others):
        return None
    found = attempt(_recognise, module, projections)
    return None if found is None else functools.partial(_forward, module, *found)


def _recognise(module: nn.Module, projections: list[nn.Module]) -> tuple[Curve, list[nn.Module]] | None:
    """Stand in for the three projections, and see what the module does between them."""
    hidden, inputs = torch.randn(1, 2, 64), {}
    spreads = torch.tensor([[1.0], [50.0]])  # some families clamp
    outputs = {projection: torch.randn(1, 2, 64) * spreads for projection in projections}

    def planted(projection: nn.Module, given: Tensor) -> Tensor:
        inputs[projection] = given
        return outputs[projection].clone()

    children = {
        name: functools.partial(planted, child) if child in outputs else child
        for name, child in module._modules.items()
    }
    with overriding_all([(module, "_modules", children), (module, "training", True)]):
        result = type(module).forward(module, hidden)
    for (gate, up, down), (curve, activate) in itertools.product(
        itertools.permutations(projections), ACTIVATIONS.items()
    ):
        is_wired = inputs[gate] is inputs[up] is hidden and agrees(result, outputs[down])
        if is_wired and agrees(inputs[down], activate(outputs[gate]) * outputs[up]):
            return curve, [gate, up, down]
    return None


def _forward(
    module: nn.Module, curve: Curve, projections: list[nn.Module], *inputs: Tensor, **more: Any
) -> Tensor:
    if len(inputs) != 1 or more:
        return type(module).forward(module, *inputs, **more)
    gate, up, down = projections
    return down(gated(gate(*inputs), up(*inputs), curve))


def gated(gate: Tensor, up: Tensor, curve: Curve) -> Tensor:
    device, dtype = gate.device, gate.dtype
    fits = dtype in _TOLERANCE and (up.shape, up.dtype) == (gate.shape, dtype) and gate.numel() > 0
    if fits and devices.has_triton(device):
        variant, trial = (device, dtype, curve), functools.partial(_self_check, device, dtype, curve)
        if selfcheck.holds("the gated MLP's kernel", "the activation runs in torch", variant, trial):
            if torch.is_grad_enabled():
                return _Gated.apply(gate, up, curve)
            return _launchers(device)[0](gate.contiguous(), up.contiguous(), *curve)
    return ACTIVATIONS[curve](gate) * up


def _self_check(device: torch.device, dtype: torch.dtype, curve: Curve) -> None:
    numbers = torch.randn(3, 5, 1008, generator=torch.Generator().manual_seed(0)).mul_(3).to(device, dtype)

    def results(compute: Callable[[Tensor, Tensor], Tensor], numbers: Tensor) -> tuple[Tensor, ...]:
        gate, up = (x.clone().requires_grad_() for x in numbers[:2])
        product = compute(gate, up)
        return product, *torch.autograd.grad(product, (gate, up), numbers[2])

    found = results(lambda gate, up: _Gated.apply(gate, up, curve), numbers)
    wanted = results(lambda gate, up: ACTIVATIONS[curve](gate) * up, numbers.float())
    for name, *pair in zip(
        ("the product", "the gate's gradient", "the gradient"), found, wanted, strict=True
    ):
        selfcheck.compare(name, pair[0], pair[1], _TOLERANCE[dtype])


def _launchers(device: torch.device) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if devices.stands_in(device):
        return _product, _gradients
    from regraft.engine.layers import gate_kernel

    return gate_kernel.product, gate_kernel.gradients


@stand_in("gated(Tensor gate, Tensor up, float a, float b) -> Tensor")
def _product(gate: Tensor, up: Tensor, a: float, b: float) -> Tensor:
    return ACTIVATIONS[a, b](gate.float()).mul_(up).to(gate.dtype)


@replays(_product)
def _replay(gate: Tensor, up: Tensor, a: float, b: float, out: Tensor) -> list[Call]:
    activate = ACTIVATIONS[a, b]
    return [lambda: torch.mul(activate(gate), up, out=out)]


@stand_in("gated_backward(Tensor grad, Tensor gate, Tensor up, float a, float b) -> (Tensor, Tensor)")
def _gradients(grad: Tensor, gate: Tensor, up: Tensor, a: float, b: float) -> tuple[Tensor, Tensor]:
    exact, pull = gate.float(), grad.float() * up
    if b:
        of_gate = torch.ops.aten.gelu_backward(pull, exact, approximate="tanh")
    else:
        of_gate = torch.ops.aten.silu_backward(pull, exact)
    del pull  # the kernel has no such tensor, and this is often a layer's peak
    return of_gate.to(gate.dtype), ACTIVATIONS[a, b](exact).mul_(grad).to(gate.dtype)


class _Gated(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, curve: Curve) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        ctx.curve, (product, ctx.gradients) = curve, _launchers(gate.device)
        return product(gate, up, *curve)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *ctx.gradients(grad.contiguous(), *ctx.saved_tensors, *ctx.curve), None
