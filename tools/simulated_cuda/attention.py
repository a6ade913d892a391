"""CUDA's fused attention operators, with their demands on the arguments, as plain float32 arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .library import native


@dataclass
class _Attention:
    """The states are [..., heads, tokens, size], and `bias` is added to the scores."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float | None

    def __post_init__(self) -> None:
        self.dtype, self.group = self.query.dtype, self.query.shape[-3] // self.key.shape[-3]
        self.factor = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        self.query = self.query.float()
        self.key, self.value = (x.float().repeat_interleave(self.group, -3) for x in (self.key, self.value))
        self.scores = self.query @ self.key.mT * self.factor
        if self.bias is not None:
            self.scores += self.bias
        self.weights = torch.ops.aten._safe_softmax(self.scores, -1)  # zero for a query that sees no key

    def forward(self) -> tuple[Tensor, Tensor]:
        return _token_major((self.weights @ self.value).to(self.dtype)), self.scores.logsumexp(-1)

    def backward(self, grad: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the query, the key, the value and the scores."""
        grad_weights = grad.float() @ self.value.mT
        grad_scores = self.weights * (grad_weights - (grad_weights * self.weights).sum(-1, keepdim=True))
        shared = grad_scores.mT @ self.query * self.factor, self.weights.mT @ grad.float()
        grads = (
            grad_scores @ self.key * self.factor,
            *(x.unflatten(-3, (-1, self.group)).sum(-3) for x in shared),
        )
        return *(_token_major(x.to(self.dtype)) for x in grads), grad_scores.to(self.dtype)


def _token_major(states: Tensor) -> Tensor:
    return states.transpose(-3, -2).contiguous().transpose(-3, -2)


def _band(queries: int, keys: int, left: int | None, right: int | None, shift: int = 0) -> Tensor:
    """A bias that lets query i see keys i + shift - left to i + shift + right. None or -1 is no limit."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    bias = torch.zeros(queries, keys, dtype=torch.float32)
    for limit, distance in ((left, -ahead), (right, ahead)):
        if limit is not None and limit >= 0:
            bias.masked_fill_(distance > limit, -torch.inf)
    return bias


def _unused(count: int) -> list[Tensor]:
    return [torch.empty(0) for _ in range(count)]


def _demand(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _check_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> None:
    states = query, key, value
    _demand(native.settings.major >= 8, "FlashAttention only supports Ampere GPUs or newer.")
    _demand(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16")
    _demand(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _demand(all(x.stride(-1) == 1 for x in states), "Input tensor must have contiguous last dimension")
    _demand(
        query.shape[-1] == key.shape[-1] == value.shape[-1], "query, key and value must have one head size"
    )
    _demand(
        query.shape[-1] <= 256 and query.shape[-1] % 8 == 0, "head_size must be a multiple of 8, up to 256"
    )
    _demand(not dropout, "The simulated device has no dropout in fused attention.")


def _sequences(
    states: tuple[Tensor, Tensor, Tensor],
    settings: tuple[Any, ...],
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: object,
) -> Iterator[tuple[slice, _Attention]]:
    """The states are [tokens, heads, size]. A sequence's last query is aligned with its last key."""
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout, is_causal = settings
    _check_flash(*states, dropout)
    is_simulated = cu_seqlens_q is not None and all(value is None for value in others.values())
    _demand(is_simulated, f"The simulated device needs cu_seqlens, and has none of {sorted(others)}.")
    _demand(cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    for ends, longest, tokens in (
        (cu_seqlens_q, max_seqlen_q, states[0]),
        (cu_seqlens_k, max_seqlen_k, states[1]),
    ):
        # CUDA would leave the result partly unwritten, or read past the end.
        fits = (
            ends[0] == 0
            and ends[-1] == len(tokens)
            and 0 <= ends.diff().min() <= ends.diff().max() <= longest
        )
        _demand(fits, f"cu_seqlens {ends.tolist()} do not fit {len(tokens)} tokens and max_seqlen {longest}")
    query, key, value = (x.transpose(0, 1) for x in states)
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        bias = _band(b - a, d - c, window_size_left, 0 if is_causal else window_size_right, d - c - (b - a))
        yield slice(a, b), _Attention(query[:, a:b], key[:, c:d], value[:, c:d], bias, scale)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.transpose(0, 1) for part in parts])


def varlen(query: Tensor, key: Tensor, value: Tensor, *settings: Any, **options: Any) -> tuple[Tensor, ...]:
    results = [each.forward() for _, each in _sequences((query, key, value), settings[:6], **options)]
    outputs, logsumexps = zip(*results, strict=True)
    return _joined(outputs), torch.cat(logsumexps, -1), *_unused(3)


def varlen_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, ...]:
    _demand(grad.dtype == query.dtype, "query and dout must have the same dtype")
    sequences = _sequences((query, key, value), rest[2:8], **options)
    grads = [each.backward(grad[tokens].transpose(0, 1))[:3] for tokens, each in sequences]
    return tuple(map(_joined, zip(*grads, strict=True)))


def _dense(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> _Attention:
    if is_causal:
        causal = _band(query.shape[-2], key.shape[-2], None, 0)
        bias = causal if bias is None else causal + bias
    return _Attention(query, key, value, bias, scale)


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _check_flash(query, key, value, dropout)
    results = _dense(query, key, value, None, is_causal, scale).forward()
    return *results, None, None, query.shape[-2], key.shape[-2], *_unused(3)


def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    *_, is_causal, _seed, _offset = rest
    return _dense(query, key, value, None, is_causal, scale).backward(grad)[:3]


def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_logsumexp: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    _demand(not dropout, "The simulated device has no dropout in fused attention.")
    _demand(bias is None or bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
    output, logsumexp = _dense(query, key, value, bias, is_causal, scale).forward()
    return output, logsumexp if keeps_logsumexp else logsumexp.new_empty(*query.shape[:2], 0), *_unused(2)


def efficient_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    *grads, grad_bias = _dense(query, key, value, bias, is_causal, scale).backward(grad)
    return *grads, grad_bias if wanted[3] else None
