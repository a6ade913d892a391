"""An RMS norm as one kernel, where transformers' takes eight. In decoding it also adds the residual."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regraft.core.changes import overriding_all
from regraft.engine.device import kernels_of
from regraft.engine.kernels import selfcheck
from regraft.engine.kernels.selfcheck import agrees, recognise

_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_LARGEST_ROW = 2**14  # one program holds it


class Norm(NamedTuple):
    """What a kernel needs to know of a norm."""

    weight: Tensor
    epsilon: float
    offset: float  # is added to the weight

    def reference(self, hidden: Tensor) -> Tensor:
        """The normalised rows, in float32."""
        exact = hidden.float()
        factor = (exact.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return exact * factor * (self.weight.float() + self.offset)


@dataclass(frozen=True)
class Variant:
    epsilon_name: str  # of the module's attribute, which is read at every call
    adds_one: bool  # Gemma's weight is the distance from one
    promotes: bool  # the result has the wider of the input's and the weight's types, not the input's

    def norm_for(self, module: nn.Module, hidden: Tensor) -> tuple[Norm, torch.dtype] | None:
        """The module's numbers and its result's type, if a kernel can take them with this input."""
        weight = module._parameters["weight"]
        if weight is None or weight.shape != hidden.shape[-1:] or weight.device != hidden.device:
            return None
        if not (weight.is_contiguous() and weight.dtype in _TOLERANCE and hidden.dtype in _TOLERANCE):
            return None
        dtype = torch.promote_types(hidden.dtype, weight.dtype) if self.promotes else hidden.dtype
        return Norm(weight, vars(module)[self.epsilon_name], float(self.adds_one)), dtype


def fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """A `forward` for this module, if it is an RMS norm."""
    variant = variant_of(module)
    return None if variant is None else functools.partial(_forward, module, variant)


def variant_of(module: nn.Module) -> Variant | None:
    """Which kind of RMS norm this module is, if it is one."""
    if module._modules or module._buffers or list(module._parameters) != ["weight"]:
        return None
    return recognise(_try_variants, module)


def add_norm(left: Tensor, right: Tensor, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """`left + right` and its norm in `dtype`, from one kernel; None where torch's two are to run.

    The terms are [..., size]. There is no gradient.
    """
    kernel, size = kernels_of(left.device).add_norm, len(norm.weight)
    if kernel is None or size > _LARGEST_ROW or not {left.dtype, right.dtype} <= _TOLERANCE.keys():
        return None
    variant = left.device, size, left.dtype, right.dtype, norm.weight.dtype, dtype
    name, trial = (
        "the kernel for a residual addition and its norm",
        functools.partial(_Trial, kernel, *variant),
    )
    if not selfcheck.passes(name, "torch adds the residual", variant, lambda: trial().check()):
        return None
    if selfcheck.fastest(name, variant, left.device, lambda: trial().ways()) != 0:
        return None
    return kernel(left.contiguous(), right.contiguous(), *norm, dtype)


def add_norm_reference(
    left: Tensor, right: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = left + right
    return total, Norm(weight, epsilon, offset).reference(total).to(dtype)


class _Trial:
    """Four rows of numbers for `add_norm`. In the first, epsilon is much of the mean square."""

    def __init__(self, kernel: Callable, device: torch.device, size: int, *dtypes: torch.dtype) -> None:
        numbers = torch.randn(3, 4, size, generator=torch.Generator().manual_seed(0))
        numbers[:2, 0] /= 10
        parts = zip((numbers[0], numbers[1], numbers[2, 0]), dtypes, strict=False)
        self._left, self._right, self._weight = (part.to(device, dtype, copy=True) for part, dtype in parts)
        self._kernel, self._arguments = kernel, (self._left, self._right, self._weight, 0.02, 1.0, dtypes[3])

    def check(self) -> None:
        pairs = zip(self._kernel(*self._arguments), add_norm_reference(*self._arguments), strict=True)
        for name, (found, wanted) in zip(("the sum", "the norm"), pairs, strict=True):
            selfcheck.compare(name, found, wanted, _TOLERANCE[wanted.dtype])

    def ways(self) -> list[Callable[[], object]]:
        norm = kernels_of(self._left.device).rms_norm
        weight = self._weight.to(torch.result_type(self._left, self._right))
        return [lambda: self._kernel(*self._arguments), lambda: norm(self._left + self._right, weight, 0.02)]


def _try_variants(module: nn.RMSNorm) -> Variant | None:
    (size,) = getattr(module.weight, "ds_shape", module.weight.shape)  # ZeRO-3 leaves the weight itself empty
    ((name, epsilon),) = ((key, x) for key, x in vars(module).items() if "eps" in key and type(x) is float)
    spreads = torch.tensor([[epsilon**0.5], [1.0], [100.0]])  # in the first row, epsilon is half the sum
    hidden, weight = (torch.randn(2, 3, size) + 0.5) * spreads, nn.Parameter(torch.randn(size))
    with overriding_all([(module, "_parameters", {"weight": weight}), (module, "training", True)]):
        own, of_half = (type(module).forward(module, x) for x in (hidden, hidden.bfloat16()))
    reference = hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    for adds_one in (False, True):
        if agrees(own, reference * (weight + adds_one)):
            return Variant(name, adds_one, promotes=of_half.dtype == torch.float32)
    return None


def _forward(module: nn.Module, variant: Variant, *inputs: Tensor, **more: object) -> Tensor:
    weight = module._parameters["weight"]
    if len(inputs) != 1 or more or weight is None or inputs[0].shape[-1] != weight.shape[0]:
        return type(module).forward(module, *inputs, **more)
    hidden, epsilon = inputs[0], vars(module)[variant.epsilon_name]
    if hidden.dtype == weight.dtype:
        return _rms_norm(hidden, weight, epsilon, variant)
    wider = torch.promote_types(hidden.dtype, weight.dtype)
    normed = _rms_norm(hidden.to(wider), weight.to(wider), epsilon, variant)
    return normed if variant.promotes else normed.to(hidden.dtype)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, variant: Variant) -> Tensor:
    kernel = kernels_of(hidden.device).rms_norm
    if not variant.adds_one:
        return kernel(hidden, weight, epsilon)
    # In half precision, one plus the weight would round most of the weight away.
    normed = kernel(hidden, None, epsilon)
    return torch.addcmul(normed, normed, weight)
