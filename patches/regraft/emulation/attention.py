"""Reference kernels for variable-length flash attention and for decode attention."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from regraft.emulation.operators import reference
from regraft.engine.kernels import Context, decode_attention
from regraft.engine.kernels.decode_attention import Groups, LayerCache, Scoring, prepared
from regraft.engine.kernels.rms_norm import Norm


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


def decode(
    qkv: list[Tensor],
    cache: LayerCache,
    groups: Groups,
    lengths: Tensor,
    scoring: Scoring,
    norms: Sequence[Norm | None],
    rotation: Sequence[Tensor] | None,
) -> Tensor:
    """Two operators, as a GPU has two kernels. The first does the work of both."""
    output = cache.keys.new_empty(qkv[0].transpose(1, 2).shape)
    of_query, of_key = (norm or (None, 0.0, 0.0) for norm in norms)
    tables = rotation or (None, None)
    decode_into(output, qkv, list(cache), list(groups), lengths, *scoring, *of_query, *of_key, *tables)
    return output.clone()


@reference(
    "decode_attention(Tensor(a!) output, Tensor[] qkv, Tensor(b!)[] cache, Tensor[] groups, Tensor lengths,"
    " float scale, int? window, float? softcap, Tensor? sinks, Tensor? query_weight, float query_epsilon,"
    " float query_offset, Tensor? key_weight, float key_epsilon, float key_offset, Tensor? cos, Tensor? sin)"
    " -> ()"
)
def decode_into(
    output: Tensor, qkv: list[Tensor], cache: list[Tensor], groups: list[Tensor], lengths: Tensor, *rest: Any
) -> None:
    """As the kernel does, it leaves out the slots that no row has reached."""
    scoring, norms, rotation = (
        Scoring(*rest[:4]),
        (rest[4:7], rest[7:10]),
        None if rest[10] is None else rest[10:],
    )
    query, key = (
        prepared(states, None if norm[0] is None else Norm(*norm), rotation)
        for states, norm in zip(qkv, norms, strict=False)
    )
    reached = LayerCache(
        *cache[:2], *(buffer[:, :, : max(0, int(lengths.max())) + 1] for buffer in cache[2:])
    )
    output.copy_(decode_attention.reference([query, key, qkv[2]], reached, Groups(*groups), lengths, scoring))
