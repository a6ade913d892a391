"""Decode attention in two kernels, with the norms and the rotation of queries and keys.

A program of `attend_kernel` takes some tiles of one prompt for all its rows, or of one row's own tokens. It
only reads the cache. `merge_kernel` weighs those results against the new token, and only writes the cache.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

STAGES = 2
_TILE_BYTES = 2**14  # keys and values then fit in the shared memory of any GPU
_SMALLEST_SIDE = 16  # of a matmul
_ENOUGH_PROGRAMS = 1024  # several for each multiprocessor, because rows end at different times
_MOST_PARTS = 16  # of a prompt, and of a row's own tokens
_MERGED_ENTRIES = 4096  # in one program


@triton.jit
def _prepared(
    states, index, row, is_live, weight, epsilon, offset, cos, sin, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    """The heads with these numbers, normalised and rotated, in float32."""
    entries = tl.arange(0, WIDTH)[None, :]
    partners, in_head = (entries + SIZE // 2) % SIZE, entries < SIZE
    states, mask = states + index[:, None] * SIZE, is_live[:, None] & in_head
    head = tl.load(states + entries, mask=mask, other=0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(head * head, 1) / SIZE + epsilon)[:, None]
        head *= factor * (tl.load(weight + entries, mask=in_head, other=0.0).to(tl.float32) + offset)
    if cos is not None:
        turned = tl.load(states + partners, mask=mask, other=0.0).to(tl.float32)
        if weight is not None:
            turned *= factor * (tl.load(weight + partners).to(tl.float32) + offset)
        angles = row[:, None] * SIZE + entries
        head *= tl.load(cos + angles, mask=mask, other=0.0).to(tl.float32)
        turned *= tl.load(sin + angles, mask=mask, other=0.0).to(tl.float32)
        head += tl.where(entries < SIZE // 2, -turned, turned)
    return tl.where(mask, head, 0.0)


@triton.jit
def _capped(scores, softcap):
    if softcap is not None:
        scores = softcap * (2.0 * tl.sigmoid(2.0 * scores / softcap) - 1.0)
    return scores


# Neither kernel is compiled again for other sizes, so what runs is what passed the self-check.
@triton.jit(
    do_not_specialize=[
        *("group_rows", "prompt_lengths", "lengths", "heads", "most_rows", "width", "capacity", "window"),
        *("prompt_programs", "prompt_parts", "own_parts"),
    ]
)
def attend_kernel(
    queries, prompt_keys, prompt_values, own_keys, own_values, group_rows, prompt_lengths, lengths,
    results, log_weights, weight, epsilon, offset, cos, sin, scale, softcap,
    heads, most_rows, width, capacity, window, prompt_programs, prompt_parts, own_parts,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each query of a live row and each part: its output, and the log of its softmax's denominator."""
    program, head, members = tl.program_id(0), tl.program_id(1), tl.arange(0, QUERIES)
    # The program's tokens are numbered from `lowest` to `stop`, and the rows' own tokens from `shift`.
    if program < prompt_programs:
        tiles = tl.cdiv(most_rows * GROUP, QUERIES)
        owner, part, parts = program // prompt_parts // tiles, program % prompt_parts, prompt_parts
        members += program // prompt_parts % tiles * QUERIES
        places = members // GROUP
        row = tl.load(group_rows + owner * most_rows + places, mask=places < most_rows, other=-1).to(tl.int32)
        keys, values, slots, place = prompt_keys, prompt_values, width, part
        lowest, stop, shift = width - tl.load(prompt_lengths + owner).to(tl.int32), width, width
    else:
        program -= prompt_programs
        owner, part, parts = program // own_parts, program % own_parts, own_parts
        row = tl.where(members < GROUP, owner, -1)
        keys, values, slots, place = own_keys, own_values, capacity, prompt_parts + part
        stop, shift = tl.load(lengths + owner).to(tl.int32), 0
        lowest = stop - capacity + 1  # the new token takes the slot of the one before that
    length = tl.load(lengths + row, mask=row >= 0, other=-1).to(tl.int32)
    is_live, row = length >= 0, row.to(tl.int64)
    firsts = tl.where(is_live, tl.maximum(tl.maximum(lowest, 0), shift + length + 1 - window), stop)
    index = (row * heads + head) * GROUP + members % GROUP
    of_part, first = index * (prompt_parts + own_parts) + place, tl.min(firsts, 0) + part * BLOCK
    if first < stop:
        dtype: tl.constexpr = own_keys.dtype.element_ty
        query = _prepared(queries, index, row, is_live, weight, epsilon, offset, cos, sin, SIZE, WIDTH).to(
            dtype
        )
        entries, of_head = tl.arange(0, WIDTH)[None, :], (owner * heads + head).to(tl.int64) * slots
        top = tl.full((QUERIES,), -1e30, tl.float32)  # finite, for a query that sees nothing of a tile
        total, output = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, WIDTH), tl.float32)
        # Over `range(first, stop, step)`, Triton would load one number at a time and prefetch nothing.
        for turn in range(tl.cdiv(stop - first, parts * BLOCK)):
            tokens = first + turn * parts * BLOCK + tl.arange(0, BLOCK)
            at, exist = (
                (of_head + tokens % slots)[:, None] * SIZE + entries,
                (tokens < stop)[:, None] & (entries < SIZE),
            )
            some_keys = tl.load(keys + at, mask=exist, other=0.0)
            some_values = tl.load(values + at, mask=exist, other=0.0)
            scores = _capped(tl.dot(query, tl.trans(some_keys), input_precision="ieee") * scale, softcap)
            is_seen = (tokens < stop)[None, :] & (tokens[None, :] >= firsts[:, None])
            scores = tl.where(is_seen, scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            total = total * rescale + tl.sum(weights, 1)
            output = tl.dot(weights.to(dtype), some_values, output * rescale[:, None], input_precision="ieee")
            top = higher
        output /= tl.maximum(total, 1.0)[:, None]  # it is 0, or at least the top score's 1
        tl.store(
            results + of_part[:, None] * SIZE + entries, output, mask=is_live[:, None] & (entries < SIZE)
        )
        tl.store(log_weights + of_part, top + tl.log(total), mask=is_live)
    else:
        tl.store(log_weights + of_part, tl.full((QUERIES,), float("-inf"), tl.float32), mask=is_live)


@triton.jit(do_not_specialize=["lengths", "rows", "heads", "capacity", "parts"])
def merge_kernel(
    queries, new_keys, new_values, own_keys, own_values, lengths, results, log_weights, outputs,
    query_weight, query_epsilon, query_offset, key_weight, key_epsilon, key_offset, cos, sin,
    scale, softcap, sinks, rows, heads, capacity, parts,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """A program takes QUERIES query heads. The first of a key head's group writes the cache."""
    dtype: tl.constexpr = own_keys.dtype.element_ty
    index, entries = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)).to(tl.int64), tl.arange(0, WIDTH)
    key_head, row, in_head = index // GROUP, index // (GROUP * heads), (entries < SIZE)[None, :]
    length = tl.load(lengths + row, mask=row < rows, other=-1).to(tl.int32)
    is_live = length >= 0
    query = _prepared(
        queries, index, row, is_live, query_weight, query_epsilon, query_offset, cos, sin, SIZE, WIDTH
    )
    key = _prepared(
        new_keys, key_head, row, is_live, key_weight, key_epsilon, key_offset, cos, sin, SIZE, WIDTH
    )
    of_value = key_head[:, None] * SIZE + entries[None, :]
    value = tl.load(new_values + of_value, mask=is_live[:, None] & in_head, other=0.0)
    query, key, value = query.to(dtype), key.to(dtype), value.to(tl.float32).to(dtype)
    slot = (key_head * capacity + tl.maximum(length, 0) % capacity)[:, None] * SIZE + entries[None, :]
    writes = (is_live & (index % GROUP == 0))[:, None] & in_head
    tl.store(own_keys + slot, key, mask=writes)
    tl.store(own_values + slot, value, mask=writes)

    score = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale, softcap)
    each = tl.arange(0, PARTS)[None, :]
    of_part = index[:, None] * parts + each
    logs = tl.load(log_weights + of_part, mask=is_live[:, None] & (each < parts), other=float("-inf"))
    top = tl.maximum(score, tl.max(logs, 1))
    weights, own_weight = tl.exp(logs - top[:, None]), tl.exp(score - top)
    total = own_weight + tl.sum(weights, 1)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + index % (GROUP * heads)).to(tl.float32) - top)
    was_written = (logs > float("-inf"))[:, :, None] & in_head[:, None, :]
    found = tl.load(
        results + of_part[:, :, None] * SIZE + entries[None, None, :], mask=was_written, other=0.0
    )
    output = (tl.sum(weights[:, :, None] * found, 1) + own_weight[:, None] * value.to(tl.float32)) / total[
        :, None
    ]
    at = index[:, None] * SIZE + entries[None, :]
    tl.store(outputs + at, output.to(dtype), mask=(row < rows)[:, None] & in_head)


def attend(
    qkv: Sequence[Tensor],
    cache: Sequence[Tensor],
    groups: Sequence[Tensor],
    lengths: Tensor,
    scoring: tuple[float, int | None, float | None, Tensor | None],
    norms: Sequence[tuple[Tensor, float, float] | None],
    rotation: Sequence[Tensor] | None,
    has_mma: bool,
) -> Tensor:
    """All tensors here are contiguous. The grid follows from shapes alone, so it holds in a CUDA graph."""
    (rows, heads, capacity, size), (prompts, most_rows) = cache[2].shape, groups[0].shape
    (scale, window, softcap, sinks), dtype, width = scoring, cache[2].dtype, cache[0].shape[2]
    group, side = qkv[0].shape[1] // heads, max(_SMALLEST_SIDE, triton.next_power_of_2(size))
    if has_mma and dtype != torch.float32:
        queries, block, warps = 32 if side <= 128 else 16, min(128, _TILE_BYTES // (side * dtype.itemsize)), 4
    else:  # a thread then holds whole rows of both factors, in registers
        queries, block, warps = _SMALLEST_SIDE, max(_SMALLEST_SIDE, 2048 // side), 8
    queries = max(queries, triton.next_power_of_2(group))
    prompt_tiles = prompts * triton.cdiv(most_rows * group, queries)
    prompt_parts, own_parts = (
        _parts(prompt_tiles * heads, width, block),
        _parts(rows * heads, capacity, block),
    )
    count, parts, prompt_programs = (
        rows * heads * group,
        prompt_parts + own_parts,
        prompt_tiles * prompt_parts,
    )
    results, log_weights = (lengths.new_empty(count, parts, n, dtype=torch.float32) for n in (size, 1))
    output, merged = (
        cache[2].new_empty(rows, 1, heads * group, size),
        max(1, _MERGED_ENTRIES // (2 * _MOST_PARTS * side)),
    )
    of_query, of_key = (norm or (None, 0.0, 0.0) for norm in norms)
    shared = *(rotation or (None, None)), float(scale), float(softcap) if softcap else None
    with torch.cuda.device_of(output):
        attend_kernel[prompt_programs + rows * own_parts, heads](
            *(qkv[0], *cache, groups[0], groups[2], lengths, results, log_weights, *of_query, *shared),
            *(heads, most_rows, width, capacity, min(window or 2**30, 2**30)),
            *(prompt_programs, prompt_parts, own_parts, group, size, side, queries, block),
            num_stages=STAGES,
            num_warps=warps,
        )
        merge_kernel[triton.cdiv(count, merged),](
            *(*qkv, *cache[2:], lengths, results, log_weights, output, *of_query, *of_key, *shared, sinks),
            *(rows, heads, capacity, parts, group, size, side, merged, 2 * _MOST_PARTS),
        )
    return output


def _parts(programs: int, tokens: int, block: int) -> int:
    """How many programs take turns at one head's tiles."""
    return max(1, min(_ENOUGH_PROGRAMS // programs, triton.cdiv(tokens, 2 * block), _MOST_PARTS))
