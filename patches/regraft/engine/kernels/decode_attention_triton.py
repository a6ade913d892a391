"""Decode attention: one program for each row and key head, with a running softmax.

Few rows with a long cache would leave most of a GPU idle. Several programs then take turns at one head's
tiles, and a second kernel merges their results.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

STAGES = 2
_TILE_BYTES = 2**14  # keys and values then fit in the shared memory of any GPU
_SMALLEST_SIDE = 16  # of a matmul
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of an H100
_MOST_PARTS = 32
_LEAST_PART, _LEAST_SPLIT = 256, 1024  # columns; fewer do not repay the second kernel


# Not compiled again for each number of heads, so what runs is what passed the self-check.
@triton.jit(do_not_specialize=["heads"])
def attend_kernel(
    queries, new_keys, new_values, keys, values, firsts, column, outputs, heads, capacity, scale,
    GROUP: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
):  # fmt: skip
    """With SPLIT, `outputs` gets each part's weighted sum, and after it its top score and total weight."""
    program, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first, newest = tl.load(firsts + program // heads).to(tl.int32), tl.load(column).to(tl.int32)
    dtype = keys.dtype.element_ty
    entries, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, QUERIES)[:, None]
    in_head = entries < SIZE
    of_group, in_group = (program * GROUP + members) * SIZE + entries, in_head & (members < GROUP)
    query = tl.load(queries + of_group, mask=in_group, other=0.0).to(dtype)
    key = tl.load(new_keys + program * SIZE + entries, mask=in_head, other=0.0).to(dtype)
    value = tl.load(new_values + program * SIZE + entries, mask=in_head, other=0.0).to(dtype)
    keys, values = keys + program * capacity * SIZE, values + program * capacity * SIZE
    tl.store(keys + newest % capacity * SIZE + entries, key, mask=in_head & (part == 0))
    tl.store(values + newest % capacity * SIZE + entries, value, mask=in_head & (part == 0))

    # The softmax starts from the new token, so nothing that was just written is read back.
    top = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
    total = tl.zeros((QUERIES,), tl.float32) + (part == 0).to(tl.float32)
    output = total[:, None] * value.to(tl.float32)
    for start in range(first + part * BLOCK, newest, parts * BLOCK):
        columns = start + tl.arange(0, BLOCK)
        offsets = (columns % capacity)[:, None] * SIZE + entries
        are_seen = (columns < newest)[:, None] & in_head
        some_keys = tl.load(keys + offsets, mask=are_seen, other=0.0)
        some_values = tl.load(values + offsets, mask=are_seen, other=0.0)
        scores = tl.dot(query, tl.trans(some_keys), input_precision="ieee") * scale
        scores = tl.where((columns < newest)[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * rescale + tl.sum(weights, 1)
        output = output * rescale[:, None] + tl.dot(weights.to(dtype), some_values, input_precision="ieee")
        top = higher
    if SPLIT:
        sums = outputs + ((program * GROUP + members) * parts + part) * (SIZE + 2)
        tl.store(sums + entries, output, mask=in_group)
        tl.store(sums + SIZE, top[:, None], mask=members < GROUP)
        tl.store(sums + SIZE + 1, total[:, None], mask=members < GROUP)
    else:
        tl.store(outputs + of_group, (output / total[:, None]).to(dtype), mask=in_group)


@triton.jit(do_not_specialize=["parts"])
def merge_kernel(sums, outputs, parts, SIZE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    """One program for each row and query head."""
    program, each, entries = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, WIDTH)
    sums, is_part, in_head = sums + (program * parts + each) * (SIZE + 2), each < parts, entries < SIZE
    tops = tl.load(sums + SIZE, mask=is_part, other=float("-inf"))
    rescale = tl.exp(tops - tl.max(tops, 0))
    total = tl.sum(rescale * tl.load(sums + SIZE + 1, mask=is_part, other=0.0), 0)
    found = tl.load(sums[:, None] + entries[None, :], mask=is_part[:, None] & in_head[None, :], other=0.0)
    output = tl.sum(rescale[:, None] * found, 0) / total
    tl.store(outputs + program * SIZE + entries, output.to(outputs.dtype.element_ty), mask=in_head)


def constants(group: int, size: int, dtype: torch.dtype) -> dict[str, int]:
    queries, width = (max(_SMALLEST_SIDE, triton.next_power_of_2(side)) for side in (group, size))
    block = min(128, max(_SMALLEST_SIDE, _TILE_BYTES // (width * dtype.itemsize)))
    return {"GROUP": group, "SIZE": size, "QUERIES": queries, "WIDTH": width, "BLOCK": block}


def parts_for(programs: int, capacity: int) -> int:
    """From shapes alone, so that it holds for as long as a CUDA graph does."""
    if capacity < _LEAST_SPLIT:
        return 1
    return max(1, min(_ENOUGH_PROGRAMS // programs, capacity // _LEAST_PART, _MOST_PARTS))


def attend(
    qkv: list[Tensor], cache: list[Tensor], firsts: Tensor, column: Tensor, output: Tensor, scale: float
) -> None:
    """All tensors here are contiguous."""
    rows, heads, capacity, size = cache[0].shape
    group, parts = output.shape[2], parts_for(rows * heads, capacity)
    shapes = constants(group, size, output.dtype)
    sums = (
        output.new_empty(rows * heads * group, parts, size + 2, dtype=torch.float32) if parts > 1 else output
    )
    with torch.cuda.device_of(output):
        attend_kernel[rows * heads, parts](
            *(*qkv, *cache, firsts, column, sums, heads, capacity, scale),
            **shapes,
            SPLIT=parts > 1,
            num_stages=STAGES,
        )
        if parts > 1:
            merge_kernel[len(sums),](sums, output, parts, size, shapes["WIDTH"], _MOST_PARTS)
