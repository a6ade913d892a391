"""Write a token's key and value to the KV cache and attend, in one kernel.

SDPA would read the whole cache. The kernel reads a row's own tokens, and nothing of a row that has ended.
It learns on the device which those are, so one CUDA graph serves every step.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.device import kernels_of, upload_all
from regraft.engine.kernels import selfcheck

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LARGEST_HEAD = 256
_CHECKED_CAPACITIES = 320, 1024  # the kernel splits the second among several programs


class LayerCache(NamedTuple):
    """One layer's keys and values, each contiguous. Unused slots must hold finite numbers."""

    prompt_keys: Tensor  # [prompts, key heads, width, size]; each prompt ends in the last column
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, capacity, size]; a row's own token number n is in slot n % capacity
    values: Tensor


class Groups(NamedTuple):
    """Which rows share which prompt. It serves every layer."""

    rows: Tensor  # [prompts, most rows]: the rows of each prompt, and then -1
    places: Tensor  # [rows]: where each row stands in that table, counted through it
    prompt_lengths: Tensor  # [prompts]; one beyond a layer's width counts as that width

    @classmethod
    def of(cls, prompt_of_row: np.ndarray, prompt_lengths: np.ndarray, device: torch.device) -> "Groups":
        """Rows may be in any order, and a prompt may have none."""
        earlier = np.tril(prompt_of_row[:, None] == prompt_of_row, -1).sum(1)
        rows = np.full((len(prompt_lengths), earlier.max() + 1), -1)
        rows[prompt_of_row, earlier] = np.arange(len(earlier))
        return cls(*upload_all(device, rows, prompt_of_row * rows.shape[1] + earlier, prompt_lengths))


class Scoring(NamedTuple):
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None  # the tokens that a row sees, with the new one; at most the capacity
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]


def decode_attention(
    qkv: list[Tensor], cache: LayerCache, groups: Groups, lengths: Tensor, scoring: Scoring
) -> Tensor:
    """Write each row's new key and value, and attend over its prompt, its own tokens and the new one.

    `qkv` are each [rows, heads, 1, size], and the result is [rows, 1, heads, size] in the cache's type.
    `lengths` [rows] counts each row's own tokens before this one. It is negative for a row that has ended,
    which writes nothing and gets zeros.
    """
    return reference(qkv, cache, groups, lengths, scoring)


def reference(
    qkv: list[Tensor], cache: LayerCache, groups: Groups, lengths: Tensor, scoring: Scoring
) -> Tensor:
    """The same in torch, with no host sync and no copy of the cache. It reads every slot."""
    query, key, value = (states.to(cache.keys.dtype) for states in qkv)
    (rows, heads, capacity, _), most = cache.keys.shape, groups.rows.shape[1]
    width, lengths = cache.prompt_keys.shape[2], lengths.view(rows, 1, 1, 1)
    has_ended = lengths < 0
    for buffer, new in (cache.keys, key), (cache.values, value):
        slots = (lengths % capacity).expand_as(new)
        buffer.scatter_(2, slots, torch.where(has_ended, buffer.gather(2, slots), new))

    def times_prompt(left: Tensor, right: Tensor) -> Tensor:
        together = left[groups.rows].transpose(1, 2).flatten(2, 3) @ right
        return together.unflatten(2, (most, -1)).transpose(1, 2).flatten(0, 1)[groups.places]

    grouped = query.reshape(rows, heads, -1, query.shape[-1]) * scoring.scale
    scores = torch.cat([times_prompt(grouped, cache.prompt_keys.mT), grouped @ cache.keys.mT], -1).float()
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh_() * scoring.softcap
    # How many tokens each slot lies behind the new one, and how far back the row sees.
    in_prompt = lengths + torch.arange(width, 0, -1, device=lengths.device)
    in_own = (lengths - torch.arange(capacity, device=lengths.device)) % capacity
    reach = lengths + groups.prompt_lengths[groups.places // most].view_as(lengths)
    reaches = [x if scoring.window is None else x.clamp(max=scoring.window - 1) for x in (reach, lengths)]
    scores.masked_fill_(torch.cat([in_prompt > reaches[0], in_own > reaches[1]], -1), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().view(1, heads, -1, 1).expand(rows, -1, -1, -1)], -1)
    weights = scores.softmax(-1).masked_fill_(has_ended, 0).to(value.dtype)
    output = times_prompt(weights[..., :width], cache.prompt_values)
    output += weights[..., width : width + capacity] @ cache.values
    return output.reshape(rows, 1, -1, value.shape[-1])


def supports(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether the device has the kernel, and it has passed its self-check for these heads."""
    device, dtype, size = keys.device, keys.dtype, keys.shape[-1]
    fits = keys.shape == values.shape and size <= _LARGEST_HEAD and dtype in _TOLERANCE
    if not (fits and kernels_of(device).decode_attention):
        return False
    variant = device, dtype, query.shape[1] // keys.shape[1], size
    check = functools.partial(_self_check, *variant)
    return selfcheck.passes("the decode attention kernel", "decoding attends through SDPA", variant, check)


def attend(
    qkv: list[Tensor], cache: list[Tensor], firsts: Tensor, column: Tensor, scale: float | None
) -> Tensor:
    """`qkv` are each [rows, heads, 1, size], and the result is [rows, 1, heads, size].

    `cache` holds keys and values, [rows, key heads, capacity, size]. A row sees the columns from its entry in
    `firsts` to `column`. If that is none, its result is only finite.
    """
    query, key, value = (states.contiguous() for states in qkv)
    (rows, heads, _, size), kernel = cache[0].shape, kernels_of(query.device).decode_attention
    assert kernel is not None
    grouped = query.view(rows, heads, -1, size)
    output = torch.empty_like(grouped, dtype=cache[0].dtype)
    kernel([grouped, key, value], cache, firsts, column, output, size**-0.5 if scale is None else scale)
    return output.view(rows, 1, -1, size)


def _self_check(device: torch.device, dtype: torch.dtype, group: int, size: int) -> None:
    """Rows that see one token, a few, and several tiles around the end of the ring."""
    generator = torch.Generator().manual_seed(0)

    def numbers(heads: int, tokens: int) -> Tensor:
        return torch.randn(4, heads, tokens, size, generator=generator).to(device, dtype)

    for capacity in _CHECKED_CAPACITIES:
        column = capacity + 80
        columns = torch.arange(column - 300, column + 1)
        query, key, value = numbers(2 * group, 1), numbers(2, 1), numbers(2, 1)
        cache = [numbers(2, capacity), numbers(2, capacity)]
        firsts = column - torch.tensor([0, 3, 299, 128], device=device)
        keys, values = (
            torch.cat([buffer[:, :, columns[:-1] % capacity], new], 2).float().repeat_interleave(group, 1)
            for buffer, new in zip(cache, (key, value), strict=True)
        )
        scores = (query.float() * keys).sum(-1)[:, :, None] * size**-0.5  # no matmul: TF32 would round it
        weights = scores.masked_fill(columns.to(device) < firsts[:, None, None, None], -torch.inf).softmax(-1)
        found = attend([query, key, value], cache, firsts, firsts[:1], None)
        selfcheck.compare("the output", found, (weights.mT * values).sum(2)[:, None], _TOLERANCE[dtype])
        for buffer, new in zip(cache, (key, value), strict=True):
            selfcheck.compare("the cache", buffer[:, :, column % capacity], new[:, :, 0], 0)
