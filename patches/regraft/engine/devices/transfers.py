"""Copies between host and device that do not make the host wait."""

import numpy as np
import torch
from torch import Tensor

from regraft.engine.devices.abilities import is_cuda


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    on_host = torch.from_numpy(array)
    if not is_cuda(device):
        return on_host.to(device)
    # From pageable memory a copy waits for all earlier kernels. Torch keeps a pinned block until it is read.
    return on_host.pin_memory().to(device, non_blocking=True)


def spare_copies(tensors: list[Tensor]) -> list[Tensor]:
    """Of tensors on one device, to be copied back. Those that would raise a GPU's peak go to the host."""
    if not tensors or not is_cuda(device := tensors[0].device):
        return [tensor.clone() for tensor in tensors]
    # Half of what is free below the peak, because the work that follows needs room too.
    room, copies = (torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)) // 2, []
    for tensor in tensors:
        room -= tensor.nbytes
        copies.append(tensor.clone() if room >= 0 else tensor.to("cpu", non_blocking=True))
    return copies


def upload_all(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Arrays of indices, in one copy."""
    joined = upload(np.concatenate([array.ravel() for array in arrays], dtype=np.int64), device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
