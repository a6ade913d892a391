"""Up to three linear layers of one input, for a few rows: one kernel, and one more for LoRA.

`shrink_kernel` multiplies by the A's. So few outputs would leave a GPU idle, so it splits the inputs among
programs, and `linear_kernel` adds their results up. No program reads what another of its kernel writes.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.engine.kernels.swiglu_triton import gate_sigmoid

STAGES = 4
_SMALLEST_SIDE, _LARGEST_SIDE = 16, 64  # of a tile of results
_TILE_BYTES = 24 * 1024  # both factors of one step; all stages then fit in 99 KiB of shared memory
_SCALAR_STEP = 16  # without tensor cores a thread holds whole rows of both factors, in registers
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor of an H100
_MOST_PARTS, _LEAST_PART = 8, 128


# Not compiled again as rows end, so what runs is what passed the self-check.
@triton.jit(do_not_specialize=["salt", "rows"])
def shrink_kernel(
    inputs, all_a, low_ranks, seed, salt, dropout, rows,
    SIZE: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`all_a` is [layers, RANK, SIZE], and `low_ranks` is [layers, PARTS, rows, RANK]."""
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    layer, first_rank = tl.program_id(2) // (RANK // RANKS), tl.program_id(2) % (RANK // RANKS) * RANKS
    ranks = first_rank + tl.arange(0, RANKS)
    inputs += row.to(tl.int64) * SIZE
    all_a += (layer * RANK + ranks[:, None]).to(tl.int64) * SIZE
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(part * STEP, SIZE, PARTS * STEP):
        entries = start + tl.arange(0, STEP)[None, :]
        hidden = tl.load(inputs + entries, mask=(row < rows) & (entries < SIZE), other=0.0)
        a = tl.load(all_a + entries, mask=entries < SIZE, other=0.0)
        if seed is not None:
            # One counter gives four numbers. Each layer, row and entry has its own, whatever the rank.
            counters = (
                (layer * rows + row) * ((SIZE + STEP) // 4) + start // 4 + tl.arange(0, STEP // 4)[None, :]
            )
            one, two, three, four = tl.rand4x(tl.load(seed) + salt, counters)
            draws = tl.interleave(tl.interleave(one, two), tl.interleave(three, four))
            hidden = tl.where(draws >= dropout, hidden.to(tl.float32), 0.0)
        total = tl.dot(hidden.to(a.dtype), tl.trans(a), total, input_precision="ieee")
    at = ((layer * PARTS + part) * rows + row).to(tl.int64) * RANK + ranks[None, :]
    tl.store(low_ranks + at, total, mask=row < rows)


@triton.jit
def _layer(
    inputs, source, biases, low_ranks, all_b, layer, before, width, row, rows, columns, dtype: tl.constexpr,
    SIZE: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tile of one layer's output, in float32. The layers before it have `before` outputs together."""
    is_row, is_column = row < rows, columns < width
    if inputs is None:
        at = row * width + columns[None, :]
        total = tl.load(source + at, mask=is_row & is_column[None, :], other=0.0).to(tl.float32)
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        weights = source + columns[:, None].to(tl.int64) * SIZE
        for start in range(0, SIZE, STEP):
            entries = start + tl.arange(0, STEP)[None, :]
            hidden = tl.load(inputs + row * SIZE + entries, mask=is_row & (entries < SIZE), other=0.0)
            weight = tl.load(weights + entries, mask=is_column[:, None] & (entries < SIZE), other=0.0)
            total = tl.dot(hidden.to(dtype), tl.trans(weight.to(dtype)), total, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + before + columns, mask=is_column, other=0.0).to(tl.float32)[None, :]
    if all_b is not None:
        for first_rank in tl.range(0, RANK, RANKS, num_stages=1):  # stages would overflow shared memory
            ranks = first_rank + tl.arange(0, RANKS)[None, :]
            low_rank = tl.zeros((ROWS, RANKS), tl.float32)
            for part in tl.static_range(PARTS):
                of_part = ((layer * PARTS + part) * rows + row) * RANK + ranks
                low_rank += tl.load(low_ranks + of_part, mask=is_row, other=0.0)
            b = tl.load(
                all_b + (before + columns[:, None]) * RANK + ranks, mask=is_column[:, None], other=0.0
            )
            total = tl.dot(low_rank.to(b.dtype), tl.trans(b), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    inputs, first, second, third, biases, low_ranks, all_b, outputs, rows, a, b,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, GATED: tl.constexpr,
    SIZE: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`first`, `second` and `third` are weights, or without `inputs` the base layers' outputs."""
    row, tile = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64), tl.program_id(1)
    dtype: tl.constexpr = outputs.dtype.element_ty
    FIRST_TILES: tl.constexpr = (FIRST + COLUMNS - 1) // COLUMNS
    SECOND_TILES: tl.constexpr = (SECOND + COLUMNS - 1) // COLUMNS
    source, layer, before, width = first, 0, 0, FIRST
    if tile >= FIRST_TILES + SECOND_TILES:
        source, layer, before, width = third, 2, FIRST + SECOND, THIRD
        tile -= FIRST_TILES + SECOND_TILES
    elif tile >= FIRST_TILES:
        source, layer, before, width = second, 1, FIRST, SECOND
        tile -= FIRST_TILES
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    result = _layer(
        inputs, source, biases, low_ranks, all_b, layer, before, width, row, rows, columns, dtype,
        SIZE, RANK, PARTS, ROWS, COLUMNS, RANKS, STEP,
    )  # fmt: skip
    if GATED:
        up = _layer(
            inputs, second, biases, low_ranks, all_b, 1, FIRST, SECOND, row, rows, columns, dtype,
            SIZE, RANK, PARTS, ROWS, COLUMNS, RANKS, STEP,
        )  # fmt: skip
        result = result * gate_sigmoid(result, a, b) * up
    at = rows.to(tl.int64) * before + row * width + columns[None, :]
    tl.store(outputs + at, result.to(dtype), mask=(row < rows) & (columns < width)[None, :])


def shrink(
    hidden: Tensor, all_a: Tensor, dropout: float, seed: Tensor | None, salt: int, has_mma: bool
) -> Tensor:
    """All tensors here are contiguous. `has_mma` says whether Triton uses this GPU's tensor cores."""
    (layers, rank, size), rows = all_a.shape, len(hidden)
    parts, side = min(_MOST_PARTS, triton.cdiv(size, _LEAST_PART)), _SMALLEST_SIDE
    step = min(_LEAST_PART, _step(side * (hidden.itemsize + all_a.itemsize), all_a.dtype, has_mma))
    low_ranks = hidden.new_empty(layers, parts, rows, rank, dtype=torch.float32)
    with torch.cuda.device_of(hidden):
        shrink_kernel[triton.cdiv(rows, side), parts, layers * rank // side](
            *(hidden, all_a, low_ranks, seed, salt, dropout, rows),
            *(size, rank, parts, side, side, step),
            num_stages=STAGES,
        )
    return low_ranks


def linear(
    hidden: Tensor | None,
    sources: list[Tensor],
    biases: Tensor | None,
    low_ranks: Tensor | None,
    all_b: Tensor | None,
    activation: tuple[float, float] | None,
    dtype: torch.dtype,
    most_rows: int,
    has_mma: bool,
) -> Tensor:
    """All tensors here are contiguous. The tiles are chosen for `most_rows`."""
    rows, size = (len(sources[0]), 0) if hidden is None else hidden.shape
    widths = [source.shape[1 if hidden is None else 0] for source in sources]
    written, missing = widths[:1] if activation else widths, 3 - len(sources)
    _, parts, _, rank = (0, 0, 0, 0) if low_ranks is None else low_ranks.shape
    tile_rows, columns = _side(most_rows), _side(sum(written) // _ENOUGH_PROGRAMS // 2 + 1)
    entry_bytes = columns * sources[0].itemsize + (0 if hidden is None else tile_rows * hidden.itemsize)
    outputs = sources[0].new_empty(rows * sum(written), dtype=dtype)
    with torch.cuda.device_of(outputs):
        # The programs that read the same weights are neighbours, so the later ones find them in the cache.
        linear_kernel[triton.cdiv(rows, tile_rows), sum(triton.cdiv(width, columns) for width in written)](
            *(hidden, *sources, *sources[:1] * missing, biases, low_ranks, all_b, outputs, rows),
            *(activation or (0.0, 0.0)),
            *(*widths, *[0] * missing, bool(activation), size, rank, parts),
            *(tile_rows, columns, _SMALLEST_SIDE, _step(entry_bytes, dtype, has_mma)),
            num_stages=STAGES,
        )
    return outputs


def _side(wanted: int) -> int:
    return min(max(_SMALLEST_SIDE, triton.next_power_of_2(wanted)), _LARGEST_SIDE)


def _step(entry_bytes: int, dtype: torch.dtype, has_mma: bool) -> int:
    """How many of the inputs one step of a matmul takes, if each needs this many bytes."""
    if not has_mma or dtype == torch.float32:
        return _SCALAR_STEP
    return triton.next_power_of_2(_TILE_BYTES // entry_bytes + 1) // 2
