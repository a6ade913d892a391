"""Decisions that every rank must make alike. Every rank must call these, or none."""

import torch.distributed as dist
from accelerate.utils import gather_object


def are_connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def largest(value: float) -> float:
    return max(_everyones(value))


def smallest(count: int) -> int:
    return min(_everyones(count))


def anyone(flag: bool) -> bool:
    return any(_everyones(flag))


def _everyones(value: float) -> list:
    return gather_object([value]) if are_connected() else [value]
