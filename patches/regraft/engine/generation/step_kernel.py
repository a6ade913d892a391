"""The Triton kernel of `step_attention`: one program for each row and key head, with a running softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

STAGES = 2
_TILE_BYTES = 2**14  # keys and values then fit in the shared memory of any card
_SMALLEST_SIDE = 16  # of a matrix product


@triton.jit
def forward(  # type: ignore[no-untyped-def]
    queries, new_keys, new_values, keys, values, firsts, column, outputs, heads, room, scale,
    GROUP: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    first, newest = tl.load(firsts + program // heads).to(tl.int32), tl.load(column).to(tl.int32)
    dtype = keys.dtype.element_ty
    entries, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, QUERIES)[:, None]
    in_head = entries < SIZE
    of_group, in_group = (program * GROUP + members) * SIZE + entries, in_head & (members < GROUP)
    query = tl.load(queries + of_group, mask=in_group, other=0.0).to(dtype)
    key = tl.load(new_keys + program * SIZE + entries, mask=in_head, other=0.0).to(dtype)
    value = tl.load(new_values + program * SIZE + entries, mask=in_head, other=0.0).to(dtype)
    keys, values = keys + program * room * SIZE, values + program * room * SIZE
    tl.store(keys + newest % room * SIZE + entries, key, mask=in_head)
    tl.store(values + newest % room * SIZE + entries, value, mask=in_head)

    # The softmax starts from the new token, so nothing that was just written is read back.
    top = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
    total = tl.full((QUERIES,), 1.0, tl.float32)
    output = tl.zeros((QUERIES, WIDTH), tl.float32) + value.to(tl.float32)
    for start in range(first, newest, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        places, are_seen = (columns % room)[:, None] * SIZE + entries, (columns < newest)[:, None] & in_head
        some_keys = tl.load(keys + places, mask=are_seen, other=0.0)
        some_values = tl.load(values + places, mask=are_seen, other=0.0)
        scores = tl.dot(query, tl.trans(some_keys), input_precision="ieee") * scale
        scores = tl.where((columns < newest)[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * fading + tl.sum(weights, 1)
        output = output * fading[:, None] + tl.dot(weights.to(dtype), some_values, input_precision="ieee")
        top = higher
    tl.store(outputs + of_group, (output / total[:, None]).to(dtype), mask=in_group)


def constants(group: int, size: int, dtype: torch.dtype) -> dict[str, int]:
    queries, width = (max(_SMALLEST_SIDE, triton.next_power_of_2(side)) for side in (group, size))
    block = min(128, max(_SMALLEST_SIDE, _TILE_BYTES // (width * dtype.itemsize)))
    return {"GROUP": group, "SIZE": size, "QUERIES": queries, "WIDTH": width, "BLOCK": block}


def attend(
    new: list[Tensor], buffers: list[Tensor], firsts: Tensor, column: Tensor, output: Tensor, scale: float
) -> None:
    """All tensors here are contiguous."""
    rows, heads, room, size = buffers[0].shape
    with torch.cuda.device_of(output):
        forward[rows * heads,](
            *(*new, *buffers, firsts, column, output, heads, room, scale),
            **constants(output.shape[2], size, output.dtype),
            num_stages=STAGES,
        )
