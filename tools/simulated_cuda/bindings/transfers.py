"""Copies to and from several GPUs. The Trainer uses them, through `nn.DataParallel`, when it sees two."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(index) for index in devices]


def _broadcast_all(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    return [[tensor.to(index) for tensor in tensors] for index in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, streams: object
) -> list[Tensor]:
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [part.to(index) for part, index in zip(parts, devices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([tensor.to("cpu" if destination < 0 else destination) for tensor in tensors], dim)


BINDINGS = {
    "_broadcast": _broadcast,
    "_broadcast_coalesced": _broadcast_all,
    "_scatter": _scatter,
    "_gather": _gather,
}
