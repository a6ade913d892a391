"""What a CPU that acts as a GPU runs in place of `step_kernel`."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention import masks
from regraft.engine.devices import kernels


@kernels.stand_in(
    "step_attention(Tensor[] new, Tensor(a!)[] buffers, Tensor firsts, Tensor column, Tensor(b!) output,"
    " float scale) -> ()"
)
def attend(
    new: list[Tensor], buffers: list[Tensor], firsts: Tensor, column: Tensor, output: Tensor, scale: float
) -> None:
    (query, key, value), (keys, values) = (states.to(output.dtype) for states in new), buffers
    room = keys.shape[2]
    keys.index_copy_(2, column % room, key)
    values.index_copy_(2, column % room, value)
    mask = _mask(firsts.numpy(), int(column), room, room, output.dtype)[:, None]
    output.copy_(torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale))


@kernels.replays(attend)
def _replay(
    new: list[Tensor], buffers: list[Tensor], firsts: Tensor, column: Tensor, output: Tensor, scale: float
) -> list[kernels.Call]:
    """As the kernel does, it leaves out what no row sees."""
    query, (keys, values), (_, heads, room, _) = new[0], buffers, buffers[0].shape
    writes = [
        (buffer.numpy(), states.numpy()[:, :, 0]) for buffer, states in zip(buffers, new[1:], strict=True)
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
            buffer[:, :, newest % room] = states
        part, mask = _seen(firsts_now.tobytes(), newest, room, heads)
        over(*part)(mask)

    return [step]


@functools.lru_cache(4)  # the layers of one step ask for the same
def _seen(firsts: bytes, column: int, room: int, heads: int) -> tuple[tuple[int, int, int], Tensor]:
    """The span of rows that go on, the places in use, and the mask of that part."""
    starts = np.frombuffer(firsts, np.int64)
    going = np.flatnonzero(starts <= column).tolist() or [0]
    start, stop, length = (
        going[0],
        going[-1] + 1,
        min(room, column - column % masks.ALIGNMENT + masks.ALIGNMENT),
    )
    return (start, stop, length), _mask(starts[start:stop].repeat(heads), column, room, length, torch.float32)


def _mask(firsts: np.ndarray, column: int, room: int, length: int, dtype: torch.dtype) -> Tensor:
    is_seen = column - (column - np.arange(length)) % room >= firsts[:, None, None]
    return masks.additive(torch.from_numpy(is_seen), dtype)
