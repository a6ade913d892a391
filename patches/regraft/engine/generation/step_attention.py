"""Write a token's key and value to fixed buffers and attend, in one Triton kernel.

SDPA would read the whole buffers. This reads a row's own tokens, and nothing of a row that has ended.
Which those are it learns on the device, so one recording serves every step.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention.routing import Backend
from regraft.engine.devices import selfcheck
from regraft.engine.generation import attention, step_stand_in

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LARGEST_HEAD = 256
_CHECKED_ROOMS = 320, 1024  # the kernel splits the second among several programs


def serves(backend: Backend, query: Tensor, keys: Tensor, values: Tensor) -> bool:
    device, dtype, size = keys.device, keys.dtype, keys.shape[-1]
    fits = keys.shape == values.shape and size <= _LARGEST_HEAD and dtype in _TOLERANCE
    if not (fits and attention.is_plain(backend) and devices.has_triton_products(device)):
        return False
    variant = device, dtype, query.shape[1] // keys.shape[1], size
    trial = functools.partial(_self_check, *variant)
    return selfcheck.holds("the decoding kernel", "decoding attends through SDPA", variant, trial)


def attend(
    new: tuple[Tensor, Tensor, Tensor],
    buffers: list[Tensor],
    firsts: Tensor,
    column: Tensor,
    scale: float | None,
) -> Tensor:
    """`new` is a query, a key and a value, [rows, heads, 1, size]. The result is [rows, 1, heads, size].

    A row sees the columns from its entry in `firsts` to `column`. If that is none, its result is only finite.
    """
    query, key, value = (states.contiguous() for states in new)
    rows, heads, _, size = buffers[0].shape
    grouped = query.view(rows, heads, -1, size)
    output = torch.empty_like(grouped, dtype=buffers[0].dtype)
    scale = size**-0.5 if scale is None else scale
    _launcher(query.device)([grouped, key, value], buffers, firsts, column, output, scale)
    return output.view(rows, 1, -1, size)


def _launcher(device: torch.device) -> Callable[..., None]:
    if devices.stands_in(device):
        return step_stand_in.attend
    from regraft.engine.generation import step_kernel

    return step_kernel.attend


def _self_check(device: torch.device, dtype: torch.dtype, group: int, size: int) -> None:
    for room in _CHECKED_ROOMS:
        _check_buffers(device, dtype, group, size, room)


def _check_buffers(device: torch.device, dtype: torch.dtype, group: int, size: int, room: int) -> None:
    """Rows that see one token, a few, and several tiles around the buffer's end."""
    generator, column = torch.Generator().manual_seed(0), room + 80
    columns = torch.arange(column - 300, column + 1)

    def numbers(heads: int, tokens: int) -> Tensor:
        return torch.randn(4, heads, tokens, size, generator=generator).to(device, dtype)

    query, key, value = numbers(2 * group, 1), numbers(2, 1), numbers(2, 1)
    buffers = [numbers(2, room), numbers(2, room)]
    firsts = column - torch.tensor([0, 3, 299, 128], device=device)
    keys, values = (
        torch.cat([buffer[:, :, columns[:-1] % room], new], 2).float().repeat_interleave(group, 1)
        for buffer, new in zip(buffers, (key, value), strict=True)
    )
    is_seen = columns.to(device) >= firsts[:, None, None, None]
    scores = (query.float() * keys).sum(-1)[:, :, None] * size**-0.5  # no product: TF32 would round it
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
    wanted = (weights.mT * values).sum(2)[:, None]
    found = attend((query, key, value), buffers, firsts, firsts[:1], None)
    selfcheck.compare("the output", found, wanted, _TOLERANCE[dtype])
    for buffer, new in zip(buffers, (key, value), strict=True):
        selfcheck.compare("the cache", buffer[:, :, column % room], new[:, :, 0], 0)
