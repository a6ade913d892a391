"""`W x + bias + scale B A dropout(x)` for several layers on one input, with a hand-written backward pass.

One matmul serves all their A's, one copy casts all their factors, one kernel draws all their dropout masks,
and every sum is formed inside a matmul. Autograd sees one node, and none for a view or a cast.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.engine.device import kernels_of
from regraft.engine.kernels import Context, Function

# Views of a flat tensor in the shapes of others, from one call. In Python each costs a launch's time.
_views = torch._C._nn.unflatten_dense_tensors


class Frozen(NamedTuple):
    """A base layer's weights, which get no gradient."""

    weight: Tensor
    bias: Tensor | None


class Layers(NamedTuple):
    """With dropout, all have the same rank."""

    all_a: Sequence[Tensor]  # each [rank, inputs]
    all_b: Sequence[Tensor]  # each [outputs, rank]
    bases: Sequence[Frozen]  # one for each layer, or none if only the updates are wanted
    scale: float
    dropout: float
    lora_dtype: torch.dtype
    dtype: torch.dtype  # of the base layers' matmuls and of the results


class Factors(NamedTuple):
    """The A's and the B's in the type of their matmuls."""

    stacked_a: Tensor  # [sum of ranks, inputs]
    all_b: Sequence[Tensor]
    buffer: Tensor | None  # holds them all, if they were cast


class _Call:
    """What the forward pass hands to its caller beside the results."""

    __slots__ = ("factors", "matrices")
    factors: Factors
    matrices: list[Tensor]  # the results as [tokens, outputs], unknown to autograd


def project(
    hidden: Tensor, layers: Layers, factors: Factors | None = None
) -> tuple[Sequence[Tensor], Factors]:
    """Each layer's [..., outputs] from [..., inputs]. `factors` are an earlier call's, without gradients."""
    flat, call = hidden.detach().reshape(-1, hidden.shape[-1]), _Call()
    base_input = _as_type(flat, layers.dtype) if layers.bases else flat
    lora_input = base_input if base_input.dtype is layers.lora_dtype else _as_type(flat, layers.lora_dtype)
    with torch._C._DisableAutocast():
        if torch.is_grad_enabled():
            outputs = _Updates.apply(hidden, (lora_input, layers, call), *layers.all_a, *layers.all_b)
        else:
            call.factors = factors or _cast(layers)
            call.matrices = _updates(lora_input, call.factors, layers)[0]
            outputs = _shaped(call.matrices, hidden)
        # In place and unseen by autograd, which `_Updates.backward` accounts for. It comes after all is
        # saved, so that checkpointing can stop before a layer's largest matmul when it recomputes.
        for matrix, base in zip(call.matrices, layers.bases, strict=False):
            matrix.addmm_(base_input, _as_type(base.weight, layers.dtype).t())
    return outputs, call.factors


class _Updates(Function):
    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, given: tuple[Tensor, Layers, _Call], *_: Tensor
    ) -> tuple[Tensor, ...]:
        lora_input, layers, call = given
        call.factors = _cast(layers)
        call.matrices, saved = _updates(lora_input, call.factors, layers)
        ctx.save_for_backward(call.factors.buffer, *saved)
        ctx.layers, ctx.shape = layers, hidden.shape
        return _shaped(call.matrices, hidden)

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        buffer, inputs, low_rank, masks = ctx.saved_tensors
        layers, needs_grad = ctx.layers, ctx.needs_input_grad
        factors = _cast(layers) if buffer is None else _in_buffer(buffer, layers)[0]
        flat = [grad.reshape(-1, grad.shape[-1]) for grad in grad_outputs]
        grads = flat if flat[0].dtype is low_rank.dtype else [grad.to(low_rank.dtype) for grad in flat]
        grad_low_rank, grad_input = torch.empty_like(low_rank), None
        grad_weights: Sequence[Tensor | None] = [None] * 2 * len(grads)
        with torch._C._DisableAutocast():
            for part, grad, b in zip(_by_layer(grad_low_rank, layers), grads, factors.all_b, strict=True):
                part.addmm_(grad, b, beta=0, alpha=layers.scale)
            if any(needs_grad[2:]):
                pairs = zip(grads, _by_layer(low_rank, layers), strict=True)
                views = _grad_factors(grad_low_rank, inputs, pairs, factors, layers)
                grad_weights = [view.data for view in views]  # each `.grad` must count its own changes
            if needs_grad[0]:
                grad_input = _grad_lora_input(grad_low_rank, factors.stacked_a, masks, layers.dropout)
                for grad, base in zip(flat, layers.bases, strict=False):
                    grad_input = _as_type(grad_input, grad.dtype)
                    grad_input.addmm_(grad, _as_type(base.weight, grad.dtype))
                grad_input = grad_input.view(ctx.shape)
        return grad_input, None, *grad_weights


def _updates(
    inputs: Tensor, factors: Factors, layers: Layers
) -> tuple[list[Tensor], tuple[Tensor, Tensor, Tensor | None]]:
    """Each layer's `scale B A dropout(inputs) + bias`, and the inputs, their low-rank form and the masks.

    Those are [tokens, inputs] and [tokens, sum of ranks], or with dropout [layers, tokens, inputs or rank].
    """
    stacked_a, masks = factors.stacked_a, None
    if layers.dropout:
        count, (tokens, width) = len(layers.all_a), inputs.shape
        inputs, masks = kernels_of(inputs.device).dropout(inputs, layers.dropout, count)
        low_rank = inputs.new_empty(count, tokens, stacked_a.shape[0] // count)
        low_rank.baddbmm_(inputs, stacked_a.view(count, -1, width).mT, beta=0, alpha=layers.scale)
    else:
        low_rank = inputs.new_empty(inputs.shape[0], stacked_a.shape[0])
        low_rank.addmm_(inputs, stacked_a.t(), beta=0, alpha=layers.scale)
    biases = [base.bias for base in layers.bases] or [None] * len(factors.all_b)
    outputs = [
        torch._C._nn.linear(part, b, None if bias is None else _as_type(bias, b.dtype))
        for part, b, bias in zip(_by_layer(low_rank, layers), factors.all_b, biases, strict=True)
    ]
    if low_rank.dtype is not layers.dtype:
        outputs = [output.to(layers.dtype) for output in outputs]
    return outputs, (inputs, low_rank, masks)


def _grad_lora_input(
    grad_low_rank: Tensor, stacked_a: Tensor, masks: Tensor | None, dropout: float
) -> Tensor:
    if masks is None:
        return torch.mm(grad_low_rank, stacked_a)
    count, _, width = masks.shape
    each = grad_low_rank.new_empty(masks.shape)
    each.baddbmm_(grad_low_rank, stacked_a.view(count, -1, width), beta=0, alpha=1 / (1 - dropout)).mul_(
        masks
    )
    return each.sum(0) if count > 1 else each[0]


def _grad_factors(
    grad_low_rank: Tensor,
    inputs: Tensor,
    pairs: Iterable[tuple[Tensor, Tensor]],
    factors: Factors,
    layers: Layers,
) -> Sequence[Tensor]:
    """The A's and the B's gradients. Each pair is a layer's output gradient and its low-rank input."""
    all_a = layers.all_a
    if factors.buffer is None:
        if layers.dropout:
            grad_as = torch.bmm(grad_low_rank.mT, inputs).unbind()
        else:
            grad_as = _by_rank(torch.mm(grad_low_rank.t(), inputs), all_a, 0)
        return [*grad_as, *[torch.mm(grad.t(), low_rank) for grad, low_rank in pairs]]
    buffer = torch.empty_like(factors.buffer)  # so that one copy casts all
    grad_a, *grad_bs = _views(buffer, [factors.stacked_a, *factors.all_b])
    if layers.dropout:
        torch.bmm(grad_low_rank.mT, inputs, out=grad_a.view(len(all_a), *all_a[0].shape))
    else:
        torch.mm(grad_low_rank.t(), inputs, out=grad_a)
    for (grad, low_rank), out in zip(pairs, grad_bs, strict=True):
        torch.mm(grad.t(), low_rank, out=out)
    return _views(buffer.to(all_a[0].dtype), [*all_a, *layers.all_b])


def _cast(layers: Layers) -> Factors:
    all_a, weights = layers.all_a, [*layers.all_a, *layers.all_b]
    if all_a[0].dtype is layers.lora_dtype:
        return Factors(all_a[0] if len(all_a) == 1 else torch.cat(weights[: len(all_a)]), layers.all_b, None)
    buffer = all_a[0].new_empty(sum(map(Tensor.numel, weights)), dtype=layers.lora_dtype)
    factors, copies = _in_buffer(buffer, layers)
    torch._C._VariableFunctions._foreach_copy_(copies, weights)  # `torch.ops` takes longer to read lists
    return factors


def _in_buffer(buffer: Tensor, layers: Layers) -> tuple[Factors, list[Tensor]]:
    """The factors as views of the buffer, and the place of each weight in it."""
    all_a, count = layers.all_a, len(layers.all_a)
    copies = list(_views(buffer, [*all_a, *layers.all_b]))
    if count == 1:
        return Factors(copies[0], copies[1:], buffer), copies
    ranks, width = sum([a.shape[0] for a in all_a]), all_a[0].shape[1]
    return Factors(buffer.as_strided((ranks, width), (width, 1)), copies[count:], buffer), copies


def _by_layer(low_rank: Tensor, layers: Layers) -> tuple[Tensor, ...]:
    return low_rank.unbind() if layers.dropout else _by_rank(low_rank, layers.all_a, 1)


def _by_rank(joined: Tensor, all_a: Sequence[Tensor], axis: int) -> tuple[Tensor, ...]:
    return (joined,) if len(all_a) == 1 else joined.split_with_sizes([a.shape[0] for a in all_a], axis)


def _shaped(matrices: list[Tensor], like: Tensor) -> tuple[Tensor, ...]:
    """Autograd must not know them as views, or a model could not change them in place."""
    *leading, _ = like.shape
    return tuple([matrix.view(*leading, matrix.shape[1]).detach() for matrix in matrices])


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes longer to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
