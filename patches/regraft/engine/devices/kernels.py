"""The last call into a fused kernel, and what a CPU that acts as a GPU runs in its place.

A stand-in is one operator in the `regraft` namespace for each kernel, so that a recording or a count of
launches sees what it would see on a GPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from regraft.engine.devices.abilities import is_host, stands_in

_library = torch.library.Library("regraft", "FRAGMENT")

Call = Callable[[], Any]


@dataclass
class StandIn:
    operator: Any
    function: Callable[..., Any]
    replay: Callable[..., list[Call]] | None = None

    def __call__(self, *arguments: Any) -> Any:
        # The way through torch's dispatcher and back to Python costs as much as a small kernel.
        if torch._C._len_torch_dispatch_stack() or torch.is_grad_enabled():
            return self.operator(*arguments)
        return _without_autocast(self.function, *arguments)


STAND_INS: dict[Any, StandIn] = {}  # by operator


def stand_in(schema: str) -> Callable[[Callable[..., Any]], StandIn]:
    """Make a function of CPU tensors one operator, without a gradient."""

    def define(function: Callable[..., Any]) -> StandIn:
        name = _library.define(schema)
        _library.impl(name, functools.partial(_without_autocast, function), "CPU")
        operator = getattr(torch.ops.regraft, name).default
        return STAND_INS.setdefault(operator, StandIn(operator, function))

    return define


def replays(stand_in: StandIn) -> Callable[[Callable[..., list[Call]]], None]:
    """For a function from a recorded call's float32 arguments and results to the calls that redo it.

    A replay's tensors stay where they are, so views and temporaries can be made once.
    """
    return functools.partial(setattr, stand_in, "replay")


class Function(torch.autograd.Function):
    """Without the Python that `apply` runs for functorch, which costs the host as much as a launch."""

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]


def _without_autocast(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._DisableAutocast():
        return function(*arguments)


def rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """One kernel each way on CUDA from torch 2.9. The arithmetic is float32, whatever the tensors' type."""
    if torch.is_inference_mode_enabled() and is_host(hidden.device):
        # On a decoded token, the stand-in's four operations start faster than those of torch's CPU norm.
        return _rms_norm(hidden.contiguous(), weight, epsilon)
    with torch._C._DisableAutocast():  # it would make a float32 copy first
        if not stands_in(hidden.device):
            return torch.rms_norm(hidden, hidden.shape[-1:], weight, epsilon)
        hidden = hidden.contiguous()  # as CUDA's operator does, with a kernel of its own
        if torch.is_grad_enabled():
            return _RmsNorm.apply(hidden, weight, epsilon)
        return _rms_norm(hidden, weight, epsilon)


@stand_in("rms_norm(Tensor hidden, Tensor? weight, float epsilon) -> Tensor")
def _rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(hidden, 2, -1, True, dtype=_exact(hidden.dtype))
    zero, least_length, root = _terms(hidden.shape[-1], epsilon, length.dtype)
    normed = torch.addcdiv(zero, hidden, length.hypot_(least_length), value=root)
    normed = normed if weight is None else normed.mul_(weight)
    return normed if normed.dtype is hidden.dtype else normed.to(hidden.dtype)


@replays(_rms_norm)
def _rms_norm_replay(hidden: Tensor, weight: Tensor | None, epsilon: float, out: Tensor) -> list[Call]:
    size = hidden.shape[-1]
    rows, out = hidden.view(-1, 1, size), out.view(-1, 1, size)
    factor, least = rows.new_empty(len(rows), 1, 1), rows.new_full((), epsilon)
    calls: list[Call] = [
        functools.partial(torch.baddbmm, least, rows, rows.mT, alpha=1 / size, out=factor),
        factor.rsqrt_,
        functools.partial(torch.mul, rows, factor, out=out),
    ]
    return calls if weight is None else [*calls, functools.partial(out.mul_, weight)]


@functools.cache
def _terms(size: int, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    """In the input's type, because on a small tensor a cast costs as much as the arithmetic."""
    zero, least_length = torch.tensor([0, (size * epsilon) ** 0.5], dtype=dtype, device="cpu")
    return zero, least_length, size**0.5


def _factor(hidden: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(hidden, 2, -1, True, dtype=_exact(hidden.dtype))
    zero, least_length, root = _terms(hidden.shape[-1], epsilon, length.dtype)
    return torch.add(zero, length.hypot_(least_length).reciprocal_(), alpha=root)


_exact = functools.cache(functools.partial(torch.promote_types, torch.float32))


@stand_in("rms_norm_backward(Tensor grad, Tensor hidden, Tensor? weight, float epsilon) -> Tensor")
def _rms_norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    factor = _factor(hidden, epsilon)
    normed, pull = hidden * factor, grad.to(factor.dtype)
    pull = pull if weight is None else pull * weight
    along = (pull * normed).sum(-1, keepdim=True)
    return torch.addcmul(pull, normed, along, value=-1 / hidden.shape[-1]).mul_(factor).to(hidden.dtype)


@stand_in("rms_norm_weight_backward(Tensor grad, Tensor hidden, float epsilon) -> Tensor")
def _rms_norm_weight_backward(grad: Tensor, hidden: Tensor, epsilon: float) -> Tensor:
    return (hidden * _factor(hidden, epsilon) * grad).reshape(-1, hidden.shape[-1]).sum(0).to(hidden.dtype)


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.weight, ctx.epsilon = weight, epsilon
        return _rms_norm(hidden, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (hidden,), weight, epsilon = ctx.saved_tensors, ctx.weight, ctx.epsilon
        grad = grad.contiguous()
        of_weight = _rms_norm_weight_backward(grad, hidden, epsilon) if ctx.needs_input_grad[1] else None
        return _rms_norm_backward(grad, hidden, weight, epsilon), of_weight, None


def flash_attention(
    states: list[Tensor], ends: list[Tensor], longest: list[int], scale: float | None, window: int | None
) -> Tensor:
    """Causal attention within sequences of any lengths, hung from each one's last query and key.

    `states` are queries, keys and values, [tokens, heads, size]. `ends` and `longest` are the queries' and
    the keys'. This is the operator behind `torch.nn.attention.varlen`, which older torch has too.
    """
    if stands_in(states[0].device):
        return _Flash.apply(*states, ends, scale, window)
    return torch.ops.aten._flash_attention_forward(
        *(*states, *ends, *longest),
        dropout_p=0.0,
        is_causal=window is None,
        return_debug_mask=False,
        scale=scale,
        window_size_left=-1 if window is None else window - 1,
        window_size_right=0,
    )[0]


def _sequences(
    states: list[Tensor], ends: list[Tensor], scale: float, window: int | None
) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Each sequence's attention weights, queries, keys and values: [key heads, group, tokens, ...]."""
    heads, found = states[1].shape[1], []
    query, key, value = (x.float().unflatten(1, (heads, -1)).permute(1, 2, 0, 3) for x in states)
    for (a, b), (c, d) in zip(*(pairwise(x.tolist()) for x in ends), strict=True):
        behind = torch.arange(d - c - b + a, d - c)[:, None] - torch.arange(d - c)
        hidden = (behind < 0) | (behind >= (window or d - c))
        scores = (query[:, :, a:b] @ key[:, :, c:d].mT).mul_(scale).masked_fill_(hidden, -torch.inf)
        found.append((scores.softmax(-1), query[:, :, a:b], key[:, :, c:d], value[:, :, c:d]))
    return found


def _by_token(parts: Any, like: Tensor) -> Tensor:
    return torch.cat(list(parts), dim=2).permute(2, 0, 1, 3).flatten(1, 2).to(like.dtype).contiguous()


@stand_in("flash_attention(Tensor[] states, Tensor[] ends, float scale, int? window) -> Tensor")
def _flash(states: list[Tensor], *settings: Any) -> Tensor:
    return _by_token((weights @ value for weights, _, _, value in _sequences(states, *settings)), states[0])


@stand_in(
    "flash_attention_backward(Tensor grad, Tensor[] states, Tensor[] ends, float scale, int? window)"
    " -> Tensor[]"
)
def _flash_backward(
    grad: Tensor, states: list[Tensor], ends: list[Tensor], scale: float, window: int | None
) -> list[Tensor]:
    pulls = grad.float().unflatten(1, (states[1].shape[1], -1)).permute(1, 2, 0, 3)
    sequences, parts = _sequences(states, ends, scale, window), []
    for pull, (weights, query, key, value) in zip(
        pulls.split(ends[0].diff().tolist(), 2), sequences, strict=True
    ):
        of_weights = pull @ value.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
        shared = (x.sum(1, keepdim=True) for x in (of_scores.mT @ query, weights.mT @ pull))
        parts.append((of_scores @ key, *shared))
    return [_by_token(part, like) for part, like in zip(zip(*parts, strict=True), states, strict=True)]


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, ends: Any, scale: Any, window: Any
    ) -> Tensor:
        ctx.settings = ends, scale or query.shape[-1] ** -0.5, window
        ctx.save_for_backward(query, key, value)
        return _flash([query, key, value], *ctx.settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *_flash_backward(grad, list(ctx.saved_tensors), *ctx.settings), None, None, None
