"""A residual addition and the RMS norm of its sum: one program for each row."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_norm_kernel(
    lefts, rights, weights, sums, outputs, epsilon, offset, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    entries = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + entries, entries < SIZE
    left = tl.load(lefts + at, mask=inside, other=0.0).to(tl.float32)
    right = tl.load(rights + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weights + entries, mask=inside, other=0.0).to(tl.float32) + offset
    rounded = (left + right).to(sums.dtype.element_ty)
    tl.store(sums + at, rounded, mask=inside)
    total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * weight
    tl.store(outputs + at, normed.to(outputs.dtype.element_ty), mask=inside)


def add_norm(
    left: Tensor, right: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """All tensors here are contiguous."""
    total = torch.empty_like(left, dtype=torch.result_type(left, right))
    output, size = torch.empty_like(left, dtype=dtype), len(weight)
    width = triton.next_power_of_2(size)
    with torch.cuda.device_of(left):
        add_norm_kernel[left.numel() // size,](
            left,
            right,
            weight,
            total,
            output,
            epsilon,
            offset,
            size,
            width,
            num_warps=4 if width <= 2048 else 8,
        )
    return total, output
