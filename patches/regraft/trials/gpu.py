"""The first GPU, for those who measure it. Without one, the host takes its place."""

import time
from typing import Any

import torch


def is_present() -> bool:
    return torch.cuda.is_available()


def device() -> torch.device:
    return torch.device("cuda" if is_present() else "cpu")


def name() -> str | None:
    return torch.cuda.get_device_name() if is_present() else None


def has_bfloat16() -> bool:
    """In hardware. A CPU is not asked, since it only emulates a GPU."""
    return not is_present() or torch.cuda.is_bf16_supported(including_emulation=False)


def synchronize() -> None:
    if is_present():
        torch.cuda.synchronize()


def moment() -> Any:
    """When the device reaches this point of its queue. The host does not wait for it."""
    if not is_present():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    """Of two moments that have passed."""
    return start.elapsed_time(end) / 1000 if is_present() else end - start


def release_memory() -> None:
    if is_present():
        torch.cuda.empty_cache()


def total_bytes() -> int | None:
    return torch.cuda.get_device_properties(0).total_memory if is_present() else None


def free_bytes() -> int | None:
    release_memory()
    return torch.cuda.mem_get_info()[0] if is_present() else None


def reset_peak() -> None:
    if is_present():
        torch.cuda.reset_peak_memory_stats()


def peak_bytes() -> int | None:
    """The most that torch's allocator has handed out since `reset_peak`."""
    return torch.cuda.max_memory_allocated() if is_present() else None
