"""Copy packed tokens to where a kernel wants them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.scoring.packing import Layout, Segment


def own_segments(layout: Layout) -> list[Segment]:
    """Those with queries, in the order of the packed tokens."""
    return [segment for segment in layout.segments if not segment.borrowed]


def by_token(states: Tensor) -> Tensor:
    """[1, heads, N, size] as [N, heads, size]."""
    return states.squeeze(0).transpose(0, 1)


def gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, N, size] and [rows, width] to [rows, heads, width, size]."""
    return _Gather.apply(by_token(states), index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def padded(rows: list[np.ndarray], left: bool) -> tuple[np.ndarray, np.ndarray]:
    """[rows, width], padded with each row's nearest entry, and which entries are real."""
    lengths = np.array([len(row) for row in rows])[:, None]
    columns = np.arange(lengths.max()) - (lengths.max() - lengths if left else 0)
    starts = np.cumsum(lengths)[:, None] - lengths
    return np.concatenate(rows)[starts + columns.clip(0, lengths - 1)], (columns >= 0) & (columns < lengths)


class _Gather(torch.autograd.Function):
    """`index_select`, but a shared key's gradients add up in float32: bfloat16 loses most of 64 terms."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        exact = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return exact.new_zeros(ctx.shape).index_add_(0, ctx.saved_tensors[0], exact).to(grad.dtype), None
