"""The LM head in tiles of tokens, so that the full logits never exist.

Targets are [tokens], or [tokens, 1 + K] for a truncating sampler: each token, followed by the candidates that
it was drawn from and -1 for padding. Its log-prob is then normalised over those; the other values are not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.engine.device import compute_dtype, kernels_of, without_autocast
from regraft.engine.kernels import Context, logprobs, selfcheck
from regraft.engine.kernels.logprobs import Grads, LogitTransform, Request, Values
from regraft.engine.model.structure import is_plain_linear

SLICE = 32768  # tokens of the vocabulary that TRL's own head casts at a time
TILE_TOKENS = 4096  # the most whose logits TRL's own head holds at a time
_BESIDE_TILE = 2048  # numbers for each token, left for the copies of its hidden state that TRL does not make
ROUNDED_ROWS = 8192  # of a matmul that must exist in half precision before it is added
# float16 cannot hold the probabilities of a large vocabulary, so they are scaled up for the matmul.
_FLOAT16_GAIN = 1024.0


class HeadOutput(NamedTuple):
    differentiable: Tensor  # [tokens, any number]
    values: dict[str, Tensor]  # each [tokens], without gradients


@dataclass(frozen=True)
class LogProbHead:
    """A `forward.Head`. Its differentiable output is [tokens, 2]: the log-probs and the entropy."""

    targets: Tensor
    request: Request
    transform: LogitTransform
    vocabulary: int  # less than the layer's width, if the model drops the logits that pad it
    is_sharded: bool = False

    def __call__(self, hidden: Tensor, layer: nn.Linear, project: Callable[[Tensor], Tensor]) -> HeadOutput:
        head = replace(self, targets=self.targets.to(hidden.device))
        is_matrix = type(layer).forward is nn.Linear.forward and (
            self.request.float32 or getattr(project, "__func__", None) is nn.Linear.forward
        )
        matrix = layer if is_matrix else None if self.is_sharded else _trained_copy(layer)
        if matrix is None:
            return head.through_module(hidden, project)
        if matrix.out_features <= self.vocabulary:
            return head.linear(hidden, matrix.weight, matrix.bias)
        bias = None if matrix.bias is None else matrix.bias[: self.vocabulary]
        return head.linear(hidden, matrix.weight[: self.vocabulary], bias)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> HeadOutput:
        """For a plain [vocabulary, hidden] matrix."""
        dtype = torch.float32 if self.request.float32 else compute_dtype(weight)
        with without_autocast(hidden.device):
            return HeadOutput(*_LinearHead.apply(hidden, weight, bias, self, dtype, torch.is_grad_enabled()))

    def through_module(self, hidden: Tensor, project: Callable[[Tensor], Tensor]) -> HeadOutput:
        """For a head that is more than a matrix: one with an adapter, or quantised."""

        def tile(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Values]:
            return _FromLogits.apply(project(hidden)[..., : self.vocabulary], replace(self, targets=targets))

        rows = tile_rows(self.vocabulary, hidden.device, self.request.stock_scored or len(hidden))
        # Sharded submodules gather at each call, and ranks would differ in their number of tiles.
        if self.is_sharded or len(hidden) <= rows:
            return HeadOutput(*tile(hidden, self.targets))
        tiles = zip(hidden.split(rows), self.targets.split(rows), strict=True)
        pairs, parts = zip(*(checkpoint(tile, *inputs, use_reentrant=False) for inputs in tiles), strict=True)
        return HeadOutput(torch.cat(pairs), join_values(list(parts)))

    def values(self, output: HeadOutput) -> Values:
        """All values by name, with a gradient for those that have one."""
        names = ("log_probs", "entropy") if self.request.entropy_gradient else ("log_probs",)
        return output.values | {name: output.differentiable[:, column] for column, name in enumerate(names)}

    def statistics(
        self, logits: Tensor, tile: slice, gain: float | None = None
    ) -> tuple[Values, Tensor | None]:
        """As `logprobs.statistics`, for these of the targets."""
        targets, settings = self.targets[tile], (self.transform, self.request)
        if targets.ndim == 1:
            return logprobs.statistics(logits, targets, *settings, gain)
        columns = targets.clamp(min=0)
        log_probs, grad = self._among_candidates(logits.gather(1, columns), targets, gain)
        values = logprobs.statistics(logits, targets[:, 0], *settings)[0] | {"log_probs": log_probs}
        if grad is not None:
            grad = logits.zero_().scatter_add_(1, columns, grad.to(logits.dtype))
        return values, grad

    def gradient(self, logits: Tensor, tile: slice, grads: Grads) -> Tensor:
        """As `logprobs.gradient`, for these of the targets."""
        targets, settings = self.targets[tile], (self.transform, self.request)
        if targets.ndim == 1:
            return logprobs.gradient(logits, targets, *settings, grads)
        columns, (grad_log_probs, grad_entropy) = targets.clamp(min=0), grads
        grad = self._among_candidates(logits.gather(1, columns), targets, grad_log_probs[:, None])[1]
        assert grad is not None
        if self.request.entropy_gradient:
            only_entropy = torch.zeros_like(grad_log_probs), grad_entropy
            rest = logprobs.gradient(logits, targets[:, 0], *settings, only_entropy)
        else:
            rest = logits.zero_()
        return rest.scatter_add_(1, columns, grad.to(rest.dtype))

    def _among_candidates(
        self, picked: Tensor, targets: Tensor, gain: Tensor | float | None
    ) -> tuple[Tensor, Tensor | None]:
        """As in TRL, a target outside its candidates joins them for its own value and gradient only."""
        temperature = self.request.temperature
        logits, derivative = logprobs.apply_transform(picked, self.transform, temperature, gain is not None)
        members = logits[:, 1:].masked_fill_(absent := targets[:, 1:] < 0, -torch.inf)
        not_other = absent | (targets[:, 1:] == targets[:, :1])
        # By the odds against the target, which keep their digits when its probability rounds to one.
        odds = members.masked_fill(not_other, -torch.inf).logsumexp(1) - logits[:, 0]
        log_probs = -nn.functional.softplus(odds)
        if gain is None:
            return log_probs, None
        shares = torch.cat([log_probs.expm1()[:, None], members.softmax(1).masked_fill_(not_other, 0)], dim=1)
        return log_probs, shares.mul_(gain * -derivative)


def with_candidates(targets: Tensor, ids: Tensor, vocabulary: int) -> Tensor:
    """[tokens, 1 + K]. A repeated candidate counts once, and one outside the vocabulary not at all."""
    ids = ids.sort(1).values
    void = ids >= vocabulary
    void[:, 1:] |= ids[:, 1:] == ids[:, :-1]
    return torch.cat([targets[:, None], ids.masked_fill_(void, -1)], dim=1)


def tile_rows(vocabulary: int, device: torch.device, tokens: int) -> int:
    """How many tokens' logits exist at a time."""
    if not kernels_of(device).is_launch_bound:  # near the cache's size, with rows enough to repay the weights
        return max(48, 2**21 // vocabulary)
    # Nearly as many logits as TRL's own fused head holds, in blocks of 128 rows. For a large batch that is
    # hundreds of rows, where an H100's matmuls are bound by arithmetic. A small batch takes few tiles.
    return max(128, min(tokens, TILE_TOKENS) * (SLICE - _BESIDE_TILE) // vocabulary // 128 * 128)


def cast_rows(vocabulary: int, row_bytes: int, device: torch.device, spare_bytes: float) -> int:
    """How much of a weight to cast at a time. Slices are cast again for each tile, so tiles must be few."""
    fits = (vocabulary - SLICE) * row_bytes <= max(spare_bytes, 0)
    return vocabulary if fits or not kernels_of(device).is_launch_bound else SLICE


def join_values(parts: list[Values]) -> Values:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _with_pair(values: Values) -> tuple[Tensor, Values]:
    return torch.stack([values["log_probs"], values.get("entropy", values["log_probs"])], dim=1), values


def _trained_copy(layer: nn.Linear) -> nn.Linear | None:
    """The matrix that PEFT's `modules_to_save` uses. Through the wrapper, each tile gets a whole gradient."""
    parts = layer.modules() if type(layer).__name__ == "ModulesToSaveWrapper" else ()
    linears = (part for part in parts if isinstance(part, nn.Linear) and is_plain_linear(part))
    return next((linear for linear in linears if linear.weight is layer.weight), None)


class _LinearHead(torch.autograd.Function):
    """With a frozen head, `d log_prob / d hidden` is formed in the forward pass: nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        head: LogProbHead,
        dtype: torch.dtype,
        grad: bool,
    ) -> tuple[Tensor, Values]:
        ctx.head, ctx.dtype = head, dtype
        ctx.recomputes = head.request.entropy_gradient or any(ctx.needs_input_grad[1:3])
        at_once = grad and ctx.needs_input_grad[0] and not ctx.recomputes
        ctx.gain = (_FLOAT16_GAIN if dtype == torch.float16 else 1.0) if at_once else None
        jacobian = hidden.new_empty(hidden.shape if at_once else 0, dtype=dtype)
        ctx.save_for_backward(*((hidden, weight, bias) if ctx.recomputes else (jacobian,)))
        blocked = kernels_of(hidden.device).blocked_lm_head
        if blocked and (values := blocked(head, hidden, weight, bias, dtype, jacobian if at_once else None)):
            return _with_pair(values)
        # Stock's peak holds a trained weight's float32 gradient, which does not exist yet.
        spare_bytes = head.request.spare_bytes + 4 * weight.numel() * (grad and ctx.needs_input_grad[1])
        projection, parts = _Projection(weight, bias, dtype, spare_bytes), []
        for tile, logits in projection.tiles(hidden.to(dtype), head.request):
            part, grad_logits = head.statistics(logits, tile, ctx.gain)
            parts.append(part)
            if grad_logits is not None:
                projection.backward(grad_logits.to(dtype), out=jacobian[tile])
            del grad_logits
        return _with_pair(join_values(parts))

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad, head, dtype = grad_outputs[0], ctx.head, ctx.dtype
        if not ctx.recomputes:
            return ctx.saved_tensors[0] * (grad[:, :1] / ctx.gain), None, None, None, None, None
        hidden, weight, bias = ctx.saved_tensors
        inputs, projection = hidden.to(dtype), _Projection(weight, bias, dtype, head.request.spare_bytes)
        grad_hidden = torch.empty_like(inputs)
        grad_weight = torch.zeros_like(weight, dtype=grad.dtype) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=grad.dtype) if ctx.needs_input_grad[2] else None
        with without_autocast(hidden.device):
            for tile, logits in projection.tiles(inputs, head.request):
                grad_logits = head.gradient(logits, tile, grad[tile].unbind(1))
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
                grad_logits = grad_logits.to(dtype)
                projection.backward(grad_logits, out=grad_hidden[tile])
                if grad_weight is not None:
                    _add_matmul(grad_weight, grad_logits.T, inputs[tile])
                del grad_logits
        return grad_hidden, grad_weight, grad_bias, None, None, None


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, logits: Tensor, head: LogProbHead) -> tuple[Tensor, Values]:
        ctx.save_for_backward(logits)
        ctx.head = head
        return _with_pair(head.statistics(logits.clone(), slice(None))[0])

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.head.gradient(ctx.saved_tensors[0].clone(), slice(None), grad_outputs[0].unbind(1)), None


class _Projection:
    """A weight and its bias as matmuls in `dtype` see them, with no temporary as large as the weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, spare_bytes: float) -> None:
        self._bias = None if bias is None else bias.to(dtype)
        rows = cast_rows(len(weight), weight.shape[1] * dtype.itemsize, weight.device, spare_bytes)
        is_whole = weight.dtype == dtype or rows == len(weight)
        self._weight = weight.to(dtype) if is_whole else weight
        self._buffer = None if is_whole else weight.new_empty(rows, weight.shape[1], dtype=dtype)

    def tiles(self, hidden: Tensor, request: Request) -> Iterator[tuple[slice, Tensor]]:
        """Each tile's rows and logits. The tiles share one buffer."""
        rows = tile_rows(len(self._weight), hidden.device, request.stock_scored or len(hidden))
        buffer = hidden.new_empty(min(rows, len(hidden)), len(self._weight))
        for start in range(0, len(hidden), rows):
            part = hidden[start : start + rows]
            for ids, matrix in self._slices():
                if self._bias is None:
                    torch.mm(part, matrix.T, out=buffer[: len(part), ids])
                else:
                    torch.addmm(self._bias[ids], part, matrix.T, out=buffer[: len(part), ids])
            yield slice(start, start + rows), buffer[: len(part)]

    def backward(self, grad_logits: Tensor, out: Tensor) -> None:
        if self._buffer is None:
            torch.mm(grad_logits, self._weight, out=out)
            return
        total = torch.zeros_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
        for ids, matrix in self._slices():
            _add_matmul(total, grad_logits[:, ids], matrix)
        out.copy_(total)

    def _slices(self) -> Iterator[tuple[slice, Tensor]]:
        if self._buffer is None:
            yield slice(None), self._weight
            return
        for start in range(0, len(self._weight), len(self._buffer)):
            part = self._weight[start : start + len(self._buffer)]
            yield slice(start, start + len(part)), self._buffer[: len(part)].copy_(part)


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have the wider type."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.dtype == torch.float32 and (kernel := _checked_addmm(left.device, left.dtype)):
        kernel(total, left, right)
    else:
        for rows, part in zip(total.split(ROUNDED_ROWS), left.split(ROUNDED_ROWS), strict=True):
            rows.add_(part @ right)


def _checked_addmm(device: torch.device, dtype: torch.dtype) -> Callable[..., object] | None:
    if (kernel := kernels_of(device).addmm_float32) is None:
        return None

    def check() -> None:
        numbers = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))
        start, left, right = numbers.to(device, dtype)
        kernel(total := start.float(), left.T, right)
        selfcheck.compare("the sum", total, start.float() + left.T.float() @ right.float(), 2e-3)

    otherwise = "the LM head adds up rounded matmuls"
    return kernel if selfcheck.passes("the matmul into float32", otherwise, (device, dtype), check) else None
