"""The length of each row of `W + scale B A`, in float32. W is read once, and the sum is never written."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_SIDE = 16  # the least that `dot` takes; so few rows make enough programs of a small matrix


@triton.jit
def row_norms_kernel(
    weights, all_a, all_b, norms, scale, rows,
    SIZE: tl.constexpr, RANK: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    is_row, squares = row[:, None] < rows, tl.zeros((SIDE, STEP), tl.float32)
    for start in range(0, SIZE, STEP):
        entries = start + tl.arange(0, STEP)[None, :]
        update = tl.zeros((SIDE, STEP), tl.float32)
        for first_rank in range(0, RANK, SIDE):
            ranks = first_rank + tl.arange(0, SIDE)
            down, across = ranks[:, None], ranks[None, :]
            a = tl.load(all_a + down * SIZE + entries, mask=(down < RANK) & (entries < SIZE), other=0.0)
            b = tl.load(all_b + row[:, None] * RANK + across, mask=is_row & (across < RANK), other=0.0)
            update = tl.dot(b, a, update, input_precision="ieee")
        weight = tl.load(weights + row[:, None] * SIZE + entries, mask=is_row & (entries < SIZE), other=0.0)
        merged = weight.to(tl.float32) + scale * update
        squares += merged * merged
    tl.store(norms + row, tl.sqrt(tl.sum(squares, 1)), mask=row < rows)


def row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """All tensors here are contiguous, and the factors have one type."""
    (rows, size), norms = weight.shape, weight.new_empty(len(weight), dtype=torch.float32)
    with torch.cuda.device_of(weight):
        row_norms_kernel[triton.cdiv(rows, _SIDE),](
            weight, a, b, norms, scale, rows, size, len(a), _SIDE, 128
        )
    return norms
