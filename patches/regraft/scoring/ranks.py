"""Decisions that every rank must make alike."""

import torch
import torch.distributed as dist


def largest(value: float, device: torch.device) -> float:
    """The largest of all ranks' values. Every rank must call this, or none."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return value
    shared = torch.tensor(float(value), device=device)
    dist.all_reduce(shared, op=dist.ReduceOp.MAX)
    return shared.item()
