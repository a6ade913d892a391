"""`W x + scale B A x` for several LoRA layers that share `x`, with a hand-written backward pass.

One product serves all the A's, one copy casts all the factors, and every sum is formed inside a product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.engine.devices.kernels import Function


class Factors(NamedTuple):
    down: Tensor  # [sum of ranks, inputs]: the A's, stacked
    ups: Sequence[Tensor]  # each [outputs, rank]


class Frozen(NamedTuple):
    """A base layer's weights, which get no gradient."""

    weight: Tensor
    bias: Tensor | None


def cast(downs: Sequence[Tensor], ups: Sequence[Tensor], dtype: torch.dtype) -> Factors:
    """Call it without gradients."""
    if downs[0].dtype == dtype:
        return Factors(downs[0] if len(downs) == 1 else torch.cat(list(downs)), ups)
    weights = [*downs, *ups]
    buffer = downs[0].new_empty(sum(weight.numel() for weight in weights), dtype=dtype)
    copies = _carved(buffer, [weight.shape for weight in weights])
    torch.ops.aten._foreach_copy_(copies, weights)
    stacked = buffer[: sum(down.numel() for down in downs)].view(-1, downs[0].shape[1])
    return Factors(stacked, copies[len(downs) :])


def updates(
    source: Tensor, factors: Factors, scale: float, bases: Sequence[Frozen], dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """Each layer's `scale B A source + bias`, and the [tokens, sum of ranks] in between. No gradients."""
    narrow = source.new_empty(source.shape[0], factors.down.shape[0])
    narrow.addmm_(source, factors.down.T, beta=0, alpha=scale)
    biases = [base.bias for base in bases] or [None] * len(factors.ups)
    outputs = [
        torch.mm(part, up.T) if bias is None else torch.addmm(bias.to(up.dtype), part, up.T)
        for part, up, bias in zip(_by_layer(narrow, factors.ups), factors.ups, biases, strict=True)
    ]
    return outputs if narrow.dtype == dtype else [output.to(dtype) for output in outputs], narrow


def add_frozen(outputs: Sequence[Tensor], hidden: Tensor, bases: Sequence[Frozen]) -> None:
    """In place and unseen by autograd: `Updates.backward` accounts for it.

    It comes after all that the backward pass needs has been saved, so that checkpointing can stop before
    the largest product of a layer when it recomputes.
    """
    hidden = hidden.detach()
    for output, base in zip(outputs, bases, strict=False):
        output.detach().addmm_(hidden, as_type(base.weight, hidden.dtype).T)


class Updates(Function):
    """`hidden` is what `add_frozen` will get. It is None where that is `source`, or there are no bases."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, hidden: Tensor | None, settings: Any, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.scale, ctx.bases, dtype = settings
        ctx.downs, ctx.ups = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        outputs, narrow = updates(source, cast(ctx.downs, ctx.ups, source.dtype), ctx.scale, ctx.bases, dtype)
        # Not the factors: under checkpointing, a saved tensor costs the host more than casting them again.
        ctx.save_for_backward(source, narrow)
        ctx.apart = hidden is not None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        source, narrow = ctx.saved_tensors
        down, ups = cast(ctx.downs, ctx.ups, source.dtype)
        narrowed = [as_type(grad, narrow.dtype) for grad in grads]
        pull, of_source, of_hidden = torch.empty_like(narrow), None, None
        of_weights: Sequence[Tensor | None] = [None] * 2 * len(ups)
        with torch._C._DisableAutocast():
            for part, grad, up in zip(_by_layer(pull, ups), narrowed, ups, strict=True):
                part.addmm_(grad, up, beta=0, alpha=ctx.scale)
            if any(ctx.needs_input_grad[3:]):
                products = [(pull, source), *zip(narrowed, _by_layer(narrow, ups), strict=True)]
                of_weights = _of_factors(products, ctx.downs)
            if ctx.needs_input_grad[0]:
                of_source = torch.mm(pull, down)
            if ctx.needs_input_grad[1 if ctx.apart else 0]:
                total = None if ctx.apart else of_source
                for grad, base in zip(grads, ctx.bases, strict=False):
                    matrix = as_type(base.weight, grad.dtype)
                    total = torch.mm(grad, matrix) if total is None else total.addmm_(grad, matrix)
                of_hidden = total if ctx.apart else None
        return of_source, of_hidden, None, *of_weights


def _of_factors(products: list[tuple[Tensor, Tensor]], downs: Sequence[Tensor]) -> list[Tensor]:
    """The A's and the B's gradients, from the pair whose product is the stacked A's, and then each B's."""
    dtype = downs[0].dtype
    if products[0][0].dtype is dtype:
        of_down, *of_ups = [torch.mm(left.T, right) for left, right in products]
        parts = [of_down] if len(downs) == 1 else of_down.split_with_sizes([x.shape[0] for x in downs])
        return [*parts, *of_ups]
    shapes = [torch.Size((left.shape[1], right.shape[1])) for left, right in products]
    buffer = products[0][0].new_empty(sum(shape.numel() for shape in shapes))  # so that one copy casts all
    for (left, right), out in zip(products, _carved(buffer, shapes), strict=True):
        torch.mm(left.T, right, out=out)
    return _carved(buffer.to(dtype), [*(down.shape for down in downs), *shapes[1:]])


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes longer to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _carved(buffer: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = buffer.split_with_sizes([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _by_layer(narrow: Tensor, ups: Sequence[Tensor]) -> Sequence[Tensor]:
    return (narrow,) if len(ups) == 1 else narrow.split_with_sizes([up.shape[1] for up in ups], 1)
