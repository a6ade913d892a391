"""Sharded weights, and decisions that every rank must make alike. All ranks must ask for those, or none."""

from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from torch import nn

from regraft.engine.model.wrappers import wrapper_names

Number = TypeVar("Number", int, float)


def is_sharded(model: nn.Module) -> bool:
    """Whether a pass in this gradient mode talks to other ranks, so that all must make the same passes."""
    return ("DeepSpeedEngine" in wrapper_names(model) and torch.is_grad_enabled()) or gathers_weights(model)


def gathers_weights(model: nn.Module) -> bool:
    """Whether a module's weights are whole only during its own call. Under ZeRO 1 and 2 they always are."""
    if wrapper_names(model) & {"FSDPModule", "FullyShardedDataParallel"}:
        return True
    return any(hasattr(w, "ds_id") or type(w).__name__ == "DTensor" for w in model.parameters())


def gathers_plain_weights(model: nn.Module) -> bool:
    """Whether FSDP2 or ZeRO-3 shards it. Inside a module's own call, those give it ordinary parameters."""
    classes = {base.__name__ for cls in set(map(type, model.modules())) for base in cls.__mro__}
    return "FSDPModule" in classes or any(hasattr(weight, "ds_id") for weight in model.parameters())


def is_initialized() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized()


def max_of_ranks(value: Number) -> Number:
    return max(_gather(value))


def min_of_ranks(value: Number) -> Number:
    return min(_gather(value))


def any_rank(flag: bool) -> bool:
    return any(_gather(flag))


def _gather(value: Number) -> list[Number]:
    return gather_object([value]) if is_initialized() else [value]
