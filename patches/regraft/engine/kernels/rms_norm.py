"""An RMS norm as one kernel, where transformers' takes eight."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from regraft.core.changes import overriding_all
from regraft.engine.device import kernels_of
from regraft.engine.kernels.selfcheck import agrees, recognise


@dataclass(frozen=True)
class _Variant:
    epsilon_name: str  # of the module's attribute, which is read at every call
    adds_one: bool  # Gemma's weight is the distance from one
    promotes: bool  # the result has the wider of the input's and the weight's types, not the input's


def fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """A `forward` for this module, if it is an RMS norm."""
    if module._modules or module._buffers or list(module._parameters) != ["weight"]:
        return None
    variant = recognise(_variant_of, module)
    return None if variant is None else functools.partial(_forward, module, variant)


def _variant_of(module: nn.RMSNorm) -> _Variant | None:
    (size,) = module.weight.shape
    ((name, epsilon),) = ((key, x) for key, x in vars(module).items() if "eps" in key and type(x) is float)
    spreads = torch.tensor([[epsilon**0.5], [1.0], [100.0]])  # in the first row, epsilon is half the sum
    hidden, weight = (torch.randn(2, 3, size) + 0.5) * spreads, nn.Parameter(torch.randn(size))
    with overriding_all([(module, "_parameters", {"weight": weight}), (module, "training", True)]):
        own, of_half = (type(module).forward(module, x) for x in (hidden, hidden.bfloat16()))
    reference = hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    for adds_one in (False, True):
        if agrees(own, reference * (weight + adds_one)):
            return _Variant(name, adds_one, promotes=of_half.dtype == torch.float32)
    return None


def _forward(module: nn.Module, variant: _Variant, *inputs: Tensor, **more: object) -> Tensor:
    weight = module._parameters["weight"]
    if len(inputs) != 1 or more or weight is None or inputs[0].shape[-1] != weight.shape[0]:
        return type(module).forward(module, *inputs, **more)
    hidden, epsilon = inputs[0], vars(module)[variant.epsilon_name]
    if hidden.dtype == weight.dtype:
        return _rms_norm(hidden, weight, epsilon, variant)
    wider = torch.promote_types(hidden.dtype, weight.dtype)
    normed = _rms_norm(hidden.to(wider), weight.to(wider), epsilon, variant)
    return normed if variant.promotes else normed.to(hidden.dtype)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, variant: _Variant) -> Tensor:
    kernel = kernels_of(hidden.device).rms_norm
    if not variant.adds_one:
        return kernel(hidden, weight, epsilon)
    # In half precision, one plus the weight would round most of the weight away.
    normed = kernel(hidden, None, epsilon)
    return torch.addcmul(normed, normed, weight)
