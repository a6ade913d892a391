"""Write a token's key and value to the KV cache and attend, in one kernel.

SDPA would read the whole cache. The kernel reads a row's own tokens, and nothing of a row that has ended.
It learns on the device which those are, so one CUDA graph serves every step.
"""

import functools

import torch
from torch import Tensor

from regraft.engine.device import kernels_of
from regraft.engine.kernels import selfcheck

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LARGEST_HEAD = 256
_CHECKED_CAPACITIES = 320, 1024  # the kernel splits the second among several programs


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
