"""The language-model head in tiles of tokens, so that the full logits never exist."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.engine import devices
from regraft.engine.attention import masks
from regraft.engine.head import cpu_blocks, support
from regraft.engine.head.projection import SLICE, Projection, add_product
from regraft.engine.head.softmax import LogitTransform, Request, Values

# float16 cannot hold the probabilities of a large vocabulary, so they are scaled up for the product.
_FLOAT16_GAIN = 1024.0


def tile_rows(vocabulary: int, device: torch.device, tokens: int) -> int:
    if not devices.acts_as_gpu(device):  # near the cache's size, with rows enough to repay reading weights
        return max(48, 2**21 // vocabulary)
    # As many logits as TRL's own fused head holds, in blocks of 128 rows. For a large batch that is hundreds
    # of rows, where an H100's products are bound by arithmetic. A small batch takes under a dozen tiles.
    return max(128, min(tokens, 4096) * SLICE // vocabulary // 128 * 128)


def linear_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    request: Request,
) -> tuple[Tensor, Values]:
    """Log-probs and entropy as one differentiable [tokens, 2] tensor, and every value without gradient.

    `targets` are [tokens], or come from `support.attach`.
    """
    values: Values = {}
    dtype = torch.float32 if request.float32 else masks.compute_dtype(weight)
    settings = targets, transform, request, dtype, torch.is_grad_enabled()
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearHead.apply(hidden, weight, bias, settings, values), values


def opaque_head(
    hidden: Tensor,
    project: Callable[[Tensor], Tensor],
    rows: int,
    targets: Tensor,
    transform: LogitTransform,
    request: Request,
) -> tuple[Tensor, Values]:
    """The same for a head that is more than a matrix: one with an adapter, or quantised."""

    def tile(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Values]:
        raw, values = project(hidden), Values()
        return _Softmax.apply(raw, (targets, transform, request), values), values

    if len(hidden) <= rows:
        return tile(hidden, targets)
    tiles = zip(hidden.split(rows), targets.split(rows), strict=True)
    pairs, parts = zip(*(checkpoint(tile, *inputs, use_reentrant=False) for inputs in tiles), strict=True)
    return torch.cat(pairs), _joined(list(parts))


def _joined(parts: list[Values]) -> Values:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _pair(values: Values) -> Tensor:
    return torch.stack([values["log_probs"], values.get("entropy", values["log_probs"])], dim=1)


def _tiles(hidden: Tensor, projection: Projection, request: Request) -> Iterator[tuple[slice, Tensor]]:
    """Each tile's rows and raw logits. The tiles share one buffer."""
    rows = tile_rows(len(projection), hidden.device, request.stock_scored or len(hidden))
    buffer = hidden.new_empty(min(rows, len(hidden)), len(projection))
    for start in range(0, len(hidden), rows):
        tile = slice(start, start + rows)
        yield tile, projection.forward(hidden[tile], out=buffer[: len(hidden[tile])])


class _LinearHead(torch.autograd.Function):
    """With a frozen head, `d log_prob / d hidden` is formed in the forward pass: nothing is recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, settings: Any, values: Values) -> Tensor:
        targets, transform, request, dtype, differentiable = ctx.settings = settings
        ctx.recomputes = request.entropy_gradient or any(ctx.needs_input_grad[1:3])
        at_once = differentiable and ctx.needs_input_grad[0] and not ctx.recomputes
        gain = (_FLOAT16_GAIN if dtype == torch.float16 else 1.0) if at_once else None
        jacobian, parts = hidden.new_empty(hidden.shape if at_once else 0, dtype=dtype), []
        if targets.ndim == 1 and cpu_blocks.serves(len(weight), hidden.device, dtype.itemsize):
            for start in range(0, len(hidden), cpu_blocks.ROWS):
                tile = slice(start, start + cpu_blocks.ROWS)
                inputs = hidden[tile].to(dtype), weight, bias, targets[tile], transform, request
                parts.append(cpu_blocks.statistics(*inputs, jacobian[tile] if at_once else None))
        else:
            # Stock's peak holds a trained weight's float32 gradient, which does not exist yet.
            room = request.room + (4 * weight.numel() if differentiable and ctx.needs_input_grad[1] else 0)
            projection = Projection(weight, bias, dtype, room)
            for tile, raw in _tiles(hidden.to(dtype), projection, request):
                part, slope = support.statistics(raw, targets[tile], transform, request, gain)
                parts.append(part)
                if slope is not None:
                    projection.backward(slope.to(dtype), out=jacobian[tile])
                del slope
        ctx.save_for_backward(*((hidden, weight, bias) if ctx.recomputes else (jacobian,)))
        ctx.gain = gain
        values.update(_joined(parts))
        return _pair(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not ctx.recomputes:
            return ctx.saved_tensors[0] * (grad[:, :1] / ctx.gain), None, None, None, None
        hidden, weight, bias = ctx.saved_tensors
        targets, transform, request, dtype, _ = ctx.settings
        inputs, projection = hidden.to(dtype), Projection(weight, bias, dtype, request.room)
        grad_hidden = torch.empty_like(inputs)
        grad_weight = torch.zeros_like(weight, dtype=grad.dtype) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=grad.dtype) if ctx.needs_input_grad[2] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for tile, raw in _tiles(inputs, projection, request):
                slope = support.gradient(raw, targets[tile], transform, request, grad[tile].unbind(1))
                if grad_bias is not None:
                    grad_bias += slope.sum(0, dtype=grad_bias.dtype)
                slope = slope.to(dtype)
                projection.backward(slope, out=grad_hidden[tile])
                if grad_weight is not None:
                    add_product(grad_weight, slope.T, inputs[tile])
                del slope
        return grad_hidden, grad_weight, grad_bias, None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, settings: Any, values: Values) -> Tensor:
        ctx.save_for_backward(raw)
        ctx.settings = settings
        values.update(support.statistics(raw.clone(), *settings)[0])
        return _pair(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        raw, (targets, transform, request) = ctx.saved_tensors[0].clone(), ctx.settings
        return support.gradient(raw, targets, transform, request, grad.unbind(1)), None, None
