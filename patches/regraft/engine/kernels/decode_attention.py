"""Write a token's key and value to the KV cache, and attend over a shared prompt and a row's own tokens.

SDPA would read the whole cache, and a prompt once for each row. The kernels read a prompt once for its group,
and nothing of a row that has ended. They learn on the device which those are, so one CUDA graph serves every
step. They also apply the norms and the rotation that deferred queries and keys are waiting for.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.device import compute_dtype, kernels_of, upload_all, without_cudnn_attention
from regraft.engine.kernels import selfcheck
from regraft.engine.kernels.deferred import Heads, computed, recipe_of
from regraft.engine.kernels.rms_norm import Norm

_NAME = "the decode attention kernel"
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LARGEST_HEAD, _LARGEST_GROUP = 256, 32
_FEWEST_TIMED_TOKENS, _MOST_TIMED_TOKENS = 16, 1024  # of a row's own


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
    window: int | None = None  # the tokens that a row sees, with the new one
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]


class Workload(NamedTuple):
    """The size of one layer's attention in a generation."""

    rows: int
    prompts: int
    width: int  # of the prompts that the rows share
    capacity: int  # the most tokens that a row keeps for itself


def decode_attention(
    qkv: list[Tensor], cache: LayerCache, groups: Groups, lengths: Tensor, scoring: Scoring
) -> Tensor:
    """Write each row's new key and value, and attend over its prompt, its own tokens and the new one.

    `qkv` are each [rows, heads, 1, size], and the result is [rows, 1, heads, size] in the cache's type.
    `lengths` [rows] counts each row's own tokens before this one. It is negative for a row that has ended,
    which writes nothing and gets zeros.
    """
    kernel = kernels_of(lengths.device).decode_attention
    if not (kernel and all(map(Tensor.is_contiguous, cache)) and _is_supported(qkv, cache.keys.dtype)):
        return reference(list(map(computed, qkv)), cache, groups, lengths, scoring)
    query, key = map(recipe_of, qkv[:2])
    if isinstance(query, Heads) and isinstance(key, Heads) and query.rotation is key.rotation:
        states, norms = [query.states, key.states, computed(qkv[2])], (query.norm, key.norm)
        call = _Call(states, cache, groups, lengths, scoring, norms, query.rotation)
        if _passes(call, "queries and keys are normalised and rotated apart"):
            return kernel(*call.contiguous())
    call = _Call(list(map(computed, qkv)), cache, groups, lengths, scoring)
    return kernel(*call.contiguous()) if _passes(call, "decoding attends in torch") else reference(*call[:5])


def supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel serves these heads. The first call for them checks it."""
    return _is_supported([query, key, value], compute_dtype(value))


def beats_sdpa(query: Tensor, value: Tensor, work: Workload) -> bool:
    """For heads that the kernel supports. Sizes from one power of two to the next are timed once."""
    if work.capacity < _FEWEST_TIMED_TOKENS:  # no timing pays, and the model's probe must see the kernel
        return True
    work = work._replace(
        width=max(work.width, _FEWEST_TIMED_TOKENS), capacity=min(work.capacity, _MOST_TIMED_TOKENS)
    )
    work = Workload(*(2 ** (size.bit_length() - 1) for size in work))
    timed = _plain_variant(query, value, compute_dtype(value)), value.shape[1], work
    return selfcheck.fastest(_NAME, timed, value.device, functools.partial(_ways, *timed)) == 0


def reference(
    qkv: list[Tensor], cache: LayerCache, groups: Groups, lengths: Tensor, scoring: Scoring
) -> Tensor:
    """`decode_attention` in torch, with no host sync and no copy of the cache. It reads every slot."""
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


def prepared(states: Tensor, norm: Norm | None, rotation: Sequence[Tensor] | None) -> Tensor:
    """The reference for what the kernel first does to queries and keys, [rows, heads, 1, size]."""
    states = norm.reference(states) if norm else states
    if rotation is None:
        return states
    (cos, sin), (first, second) = (table[:, None].float() for table in rotation), states.chunk(2, -1)
    return states * cos + torch.cat([-second, first], -1) * sin


class _Call(NamedTuple):
    """The kernel's arguments."""

    qkv: list[Tensor]
    cache: LayerCache
    groups: Groups
    lengths: Tensor
    scoring: Scoring
    norms: tuple[Norm | None, ...] = None, None  # of queries and of keys
    rotation: tuple[Tensor, ...] | None = None

    def contiguous(self) -> "_Call":
        rotation = self.rotation and tuple(table.contiguous() for table in self.rotation)
        qkv, lengths = [states.contiguous() for states in self.qkv], self.lengths.contiguous()
        return self._replace(qkv=qkv, lengths=lengths, rotation=rotation)


class _Variant(NamedTuple):
    """All that the kernel is compiled for."""

    device: torch.device
    dtype: torch.dtype  # of the cache
    group: int
    size: int
    states: tuple[torch.dtype, ...]
    is_capped: bool = False
    sinks: torch.dtype | None = None
    norms: tuple[torch.dtype | None, ...] = None, None
    rotation: tuple[torch.dtype, ...] = ()


def _plain_variant(query: Tensor, key: Tensor, dtype: torch.dtype) -> _Variant:
    return _Variant(key.device, dtype, query.shape[1] // key.shape[1], key.shape[3], (dtype,) * 3)


def _is_supported(qkv: list[Tensor], dtype: torch.dtype) -> bool:
    query, key, value = qkv
    variant = _plain_variant(query, key, dtype)
    fits = key.shape == value.shape and variant.size <= _LARGEST_HEAD and variant.group <= _LARGEST_GROUP
    if not (fits and dtype in _TOLERANCE and kernels_of(key.device).decode_attention):
        return False
    return selfcheck.passes(_NAME, "decoding attends through SDPA", variant, lambda: _self_check(variant))


def _passes(call: _Call, otherwise: str) -> bool:
    keys, (_, _, softcap, sinks) = call.cache.keys, call.scoring
    variant = _Variant(
        *(keys.device, keys.dtype, call.qkv[0].shape[1] // keys.shape[1], keys.shape[3]),
        states=tuple(states.dtype for states in call.qkv),
        is_capped=bool(softcap),
        sinks=None if sinks is None else sinks.dtype,
        norms=tuple(norm.weight.dtype if norm else None for norm in call.norms),
        rotation=tuple(table.dtype for table in call.rotation or ()),
    )
    return selfcheck.passes(_NAME, otherwise, variant, lambda: _self_check(variant))


def _self_check(variant: _Variant) -> None:
    """Rows that have just begun, have ended, see a part of their prompt, and have gone around the ring."""
    kernel, cpu = kernels_of(variant.device).decode_attention, torch.device("cpu")
    assert kernel is not None
    call = _checked_call(variant, variant.device)
    found = kernel(*call)
    # On the host and in float32, where neither TF32 nor autocast rounds.
    qkv, cache, groups, lengths, scoring, norms, rotation = _checked_call(variant, cpu)
    cache = LayerCache(*(buffer.float() for buffer in cache))
    qkv[:2] = (prepared(states, norm, rotation) for states, norm in zip(qkv, norms, strict=False))
    with torch._C._DisableAutocast():
        wanted = reference(qkv, cache, groups, lengths, scoring)
    selfcheck.compare("the output", found.cpu(), wanted, _TOLERANCE[variant.dtype])
    for ours, right in zip(call.cache[2:], cache[2:], strict=True):
        by_slot = ours.cpu().flatten(0, 2), right.flatten(0, 2)
        selfcheck.compare("the cache", *by_slot, _TOLERANCE[variant.dtype])


def _checked_call(variant: _Variant, device: torch.device) -> _Call:
    generator, size, heads = torch.Generator().manual_seed(0), variant.size, (2 * variant.group, 2, 2)

    def numbers(dtype: torch.dtype, *shape: int) -> Tensor:
        return (0.7 * torch.randn(shape, generator=generator)).to(device, dtype)

    qkv = [numbers(dtype, 4, count, 1, size) for dtype, count in zip(variant.states, heads, strict=True)]
    cache = LayerCache(
        *(numbers(variant.dtype, n, 2, slots, size) for n, slots in [(2, 150)] * 2 + [(4, 272)] * 2)
    )
    groups = Groups.of(np.array([1, 0, 1, 1]), np.array([3, 140]), device)
    (lengths,) = upload_all(device, np.array([200, 0, -1, 350]))
    sinks = None if variant.sinks is None else numbers(variant.sinks, heads[0])
    scoring = Scoring(2 * size**-0.5, 270, 1.5 if variant.is_capped else None, sinks)
    norms = tuple(None if dtype is None else Norm(numbers(dtype, size), 0.1, 1.0) for dtype in variant.norms)
    rotation = tuple(numbers(dtype, 4, 1, size) for dtype in variant.rotation) or None
    return _Call(qkv, cache, groups, lengths, scoring, norms, rotation)


def _ways(variant: _Variant, heads: int, work: Workload) -> list[Callable[[], object]]:
    """The kernel and SDPA half way through a generation. They read one buffer, each in its own layout."""
    (rows, prompts, width, capacity), size, device = work, variant.size, variant.device
    zeros = functools.partial(torch.zeros, dtype=variant.dtype, device=device)
    query, new = zeros(rows, heads * variant.group, 1, size), zeros(rows, heads, 1, size)
    whole, mask = zeros(2, rows, heads, width + capacity, size), zeros(rows, 1, 1, width + capacity)
    shapes = [(prompts, heads, width, size)] * 2 + [(rows, heads, capacity, size)] * 2
    counts = [math.prod(shape) for shape in shapes]
    cache = LayerCache(*map(Tensor.view, whole.flatten()[: sum(counts)].split(counts), shapes))
    groups = Groups.of(np.arange(rows) * prompts // rows, np.full(prompts, width), device)
    lengths, kernel = torch.full((rows,), capacity // 2, device=device), kernels_of(device).decode_attention
    assert kernel is not None

    def with_sdpa() -> Tensor:
        keys, values = (buffer.index_copy_(2, lengths[:1], new) for buffer in whole)
        with without_cudnn_attention():
            grouped = query.view(rows, heads, -1, size)
            return torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, mask)

    call = _Call([query, new, new], cache, groups, lengths, Scoring(1.0))
    return [functools.partial(kernel, *call), with_sdpa]
