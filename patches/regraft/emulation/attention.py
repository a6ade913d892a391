"""Reference kernels for variable-length flash attention and for decode attention."""

import functools
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from regraft.emulation.operators import Call, reference, replays
from regraft.engine.attention.padded import ALIGNMENT, additive_mask
from regraft.engine.kernels import Context


def varlen(
    qkv: list[Tensor],
    cu_seqlens: list[Tensor],
    max_seqlens: list[int],
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Causal attention within sequences, hung from each one's last query and key. [tokens, heads, size]."""
    return _Flash.apply(*qkv, (cu_seqlens, scale or qkv[0].shape[-1] ** -0.5, window))


def _sequences(qkv: list[Tensor], cu_seqlens: list[Tensor], scale: float, window: int | None) -> list[tuple]:
    """Each sequence's attention weights, queries, keys and values: [key heads, group, tokens, ...]."""
    heads, found = qkv[1].shape[1], []
    query, key, value = (x.float().unflatten(1, (heads, -1)).permute(1, 2, 0, 3) for x in qkv)
    for (a, b), (c, d) in zip(*(pairwise(x.tolist()) for x in cu_seqlens), strict=True):
        behind = torch.arange(d - c - b + a, d - c)[:, None] - torch.arange(d - c)
        hidden = (behind < 0) | (behind >= (window or d - c))
        scores = (query[:, :, a:b] @ key[:, :, c:d].mT).mul_(scale).masked_fill_(hidden, -torch.inf)
        found.append((scores.softmax(-1), query[:, :, a:b], key[:, :, c:d], value[:, :, c:d]))
    return found


def _by_token(parts: Iterable[Tensor], like: Tensor) -> Tensor:
    return torch.cat(list(parts), dim=2).permute(2, 0, 1, 3).flatten(1, 2).to(like.dtype).contiguous()


@reference("flash_attention(Tensor[] qkv, Tensor[] cu_seqlens, float scale, int? window) -> Tensor")
def _flash(qkv: list[Tensor], cu_seqlens: list[Tensor], scale: float, window: int | None) -> Tensor:
    return _by_token(
        (weights @ value for weights, _, _, value in _sequences(qkv, cu_seqlens, scale, window)), qkv[0]
    )


@reference(
    "flash_attention_backward(Tensor grad, Tensor[] qkv, Tensor[] cu_seqlens, float scale, int? window)"
    " -> Tensor[]"
)
def _flash_backward(
    grad: Tensor, qkv: list[Tensor], cu_seqlens: list[Tensor], scale: float, window: int | None
) -> list[Tensor]:
    grads = (
        grad.float()
        .unflatten(1, (qkv[1].shape[1], -1))
        .permute(1, 2, 0, 3)
        .split(cu_seqlens[0].diff().tolist(), 2)
    )
    parts = []
    for grad_output, (weights, query, key, value) in zip(
        grads, _sequences(qkv, cu_seqlens, scale, window), strict=True
    ):
        grad_weights = grad_output @ value.mT
        grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * scale
        shared = (x.sum(1, keepdim=True) for x in (grad_scores.mT @ query, weights.mT @ grad_output))
        parts.append((grad_scores @ key, *shared))
    return [_by_token(part, like) for part, like in zip(zip(*parts, strict=True), qkv, strict=True)]


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, query: Tensor, key: Tensor, value: Tensor, settings: tuple) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(query, key, value)
        return _flash([query, key, value], *settings)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_flash_backward(grads[0], list(ctx.saved_tensors), *ctx.settings), None


@reference(
    "decode_attention(Tensor[] qkv, Tensor(a!)[] cache, Tensor firsts, Tensor column, Tensor(b!) output,"
    " float scale) -> ()"
)
def decode(
    qkv: list[Tensor], cache: list[Tensor], firsts: Tensor, column: Tensor, output: Tensor, scale: float
) -> None:
    (query, key, value), (keys, values) = (states.to(output.dtype) for states in qkv), cache
    capacity = keys.shape[2]
    keys.index_copy_(2, column % capacity, key)
    values.index_copy_(2, column % capacity, value)
    mask = _mask(firsts.numpy(), int(column), capacity, capacity, output.dtype)[:, None]
    output.copy_(torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale))


@replays(decode)
def _replay_decode(
    qkv: list[Tensor], cache: list[Tensor], firsts: Tensor, column: Tensor, output: Tensor, scale: float
) -> list[Call]:
    """As the kernel does, it leaves out what no row sees."""
    query, (keys, values), (_, heads, capacity, _) = qkv[0], cache, cache[0].shape
    writes = [
        (buffer.numpy(), states.numpy()[:, :, 0]) for buffer, states in zip(cache, qkv[1:], strict=True)
    ]
    firsts_now, column_now = firsts.numpy(), column.numpy()

    @functools.lru_cache(1)  # the part changes only when a row ends, and at every sixteenth token
    def over(start: int, stop: int, length: int) -> Callable[[Tensor], None]:
        queries, outputs = query[start:stop].flatten(0, 1), output[start:stop].flatten(0, 1)
        seen_keys, seen_values = (buffer[start:stop, :, :length].flatten(0, 1) for buffer in (keys, values))
        seen_keys, scores = seen_keys.mT, query.new_empty(*queries.shape[:2], length)

        def compute(mask: Tensor) -> None:
            torch.baddbmm(mask, queries, seen_keys, alpha=scale, out=scores)
            torch.bmm(torch.softmax(scores, -1, out=scores), seen_values, out=outputs)

        return compute

    def step() -> None:
        newest = column_now.item()
        for buffer, states in writes:
            buffer[:, :, newest % capacity] = states
        part, mask = _seen(firsts_now.tobytes(), newest, capacity, heads)
        over(*part)(mask)

    return [step]


@functools.lru_cache(4)  # the layers of one step ask for the same
def _seen(firsts: bytes, column: int, capacity: int, heads: int) -> tuple[tuple[int, int, int], Tensor]:
    """The span of rows that go on, the slots in use, and the mask of that part."""
    starts = np.frombuffer(firsts, np.int64)
    going = np.flatnonzero(starts <= column).tolist() or [0]
    start, stop, length = going[0], going[-1] + 1, min(capacity, column - column % ALIGNMENT + ALIGNMENT)
    return (start, stop, length), _mask(
        starts[start:stop].repeat(heads), column, capacity, length, torch.float32
    )


def _mask(firsts: np.ndarray, column: int, capacity: int, length: int, dtype: torch.dtype) -> Tensor:
    is_seen = column - (column - np.arange(length)) % capacity >= firsts[:, None, None]
    return additive_mask(torch.from_numpy(is_seen), dtype)
