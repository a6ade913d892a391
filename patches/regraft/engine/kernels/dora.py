"""What DoRA adds to LoRA: each output is scaled by `magnitude / |W + scale B A|`, row by row.

As in PEFT, the norm counts as a constant in the backward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from regraft.engine.device import kernels_of
from regraft.engine.kernels import Context, Function, selfcheck
from regraft.engine.kernels.lora_matmuls import Factors, Layers

_KERNEL = "the kernel for DoRA's norms"
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def norms_of(layers: Layers, factors: Factors) -> list[Tensor]:
    """For each layer, the [outputs] lengths of the rows of `W + scale B A`, in float32."""
    with torch.no_grad(), torch._C._DisableAutocast():
        all_a = factors.stacked_a.split_with_sizes([a.shape[0] for a in layers.all_a])
        parts = zip(layers.bases, all_a, factors.all_b, strict=True)
        return [_row_norms(base.weight, a, b, layers.scale) for base, a, b in parts]


def row_norms_reference(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    merged = torch.addmm(weight.to(a.dtype), b, a, alpha=scale)
    return torch.linalg.vector_norm(merged, dim=1, dtype=torch.promote_types(a.dtype, torch.float32))


def _row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    kernel, arguments = kernels_of(weight.device).row_norms, (weight, a, b, float(scale))
    is_dense = weight.is_contiguous() and a.is_contiguous() and b.is_contiguous()
    if kernel and is_dense and weight.dtype in _TOLERANCE and a.dtype in _TOLERANCE:
        variant = weight.device, weight.shape, weight.dtype, a.shape[0], a.dtype
        ways = [lambda: kernel(*arguments), lambda: row_norms_reference(*arguments)]
        is_right = selfcheck.passes(
            _KERNEL, "torch computes them", variant, lambda: _check(kernel, weight, a)
        )
        if is_right and selfcheck.fastest(_KERNEL, variant, weight.device, lambda: ways) == 0:
            return kernel(*arguments)
    return row_norms_reference(*arguments)


def _check(kernel: Callable[..., Tensor], like_weight: Tensor, like_a: Tensor) -> None:
    """On a few rows, with an update as large as the weight: a new adapter's B is zero."""
    generator, (rank, size) = torch.Generator().manual_seed(0), like_a.shape
    weight, a, b = (
        torch.randn(shape, generator=generator) for shape in ((48, size), (rank, size), (48, rank))
    )
    given = weight.to(like_weight), a.to(like_a), b.to(like_a)
    wanted = row_norms_reference(given[0].float(), given[1].float(), given[2].float(), 0.7 / rank**0.5)
    selfcheck.compare("the norms", kernel(*given, 0.7 / rank**0.5), wanted, _TOLERANCE[like_a.dtype])


def rescale(
    sums: Sequence[Tensor], magnitudes: Sequence[Tensor], norms: list[Tensor], biases: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Each `sum * magnitude / norm + bias`. The sums are [..., outputs], and the rest [outputs]."""
    return _Rescaled.apply((norms, biases), *sums, *magnitudes)


class _Rescaled(Function):
    """The gains stay in float32: they are so close to one that half precision would round them to it."""

    @staticmethod
    def forward(
        ctx: Context, constants: tuple[list[Tensor], Sequence[Tensor | None]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.norms, biases = constants
        sums, magnitudes = tensors[: len(biases)], tensors[len(biases) :]
        ctx.gains = torch.ops.aten._foreach_div.List(magnitudes, ctx.norms)
        ctx.save_for_backward(*sums)
        return tuple(map(_scaled, sums, ctx.gains, biases))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sums, grad_sums = ctx.saved_tensors, list(map(_scaled, grads, ctx.gains))
        if not any(ctx.needs_input_grad[1 + len(grads) :]):
            return None, *grad_sums, *[None] * len(grads)
        grad_magnitudes = list(map(_dot_by_column, grads, sums, ctx.norms))
        torch.ops.aten._foreach_div_.List(grad_magnitudes, ctx.norms)
        return None, *grad_sums, *grad_magnitudes


def _scaled(states: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    out = states.new_empty(states.shape)
    return torch.mul(states, gain, out=out) if bias is None else torch.addcmul(bias, states, gain, out=out)


def _dot_by_column(grad: Tensor, states: Tensor, like: Tensor) -> Tensor:
    wide = grad.float() if grad.dtype is torch.float16 else grad  # a scaled loss's products would overflow
    return (wide * states).reshape(-1, len(like)).sum(0, dtype=like.dtype)
