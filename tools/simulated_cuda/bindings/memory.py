"""The allocator's statistics, read from native/memory.h."""

import ctypes
from typing import Any

import torch

from ..library import native

_FIGURES = "current", "peak", "allocated", "freed"
_STATISTICS = "allocation", "allocated_bytes", "requested_bytes", "reserved_bytes"


class _Statistic(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _FIGURES]


class _Usage(ctypes.Structure):
    _fields_ = (
        *((name, _Statistic) for name in _STATISTICS),
        ("num_ooms", ctypes.c_int64),
        ("fraction", ctypes.c_double),
    )


def _usage(index: int) -> _Usage:
    if not 0 <= index < native.settings.gpus:
        raise RuntimeError(f"Invalid device argument {index}")
    return _Usage.from_address(native.usage(index))


def _statistics(index: int) -> dict[str, Any]:
    usage = _usage(index)
    found = {
        name: {"all": {figure: getattr(getattr(usage, name), figure) for figure in _FIGURES}}
        for name in _STATISTICS
    }
    others = {"active": found["allocation"], "active_bytes": found["allocated_bytes"]}
    return {**found, **others, "num_ooms": usage.num_ooms, "num_alloc_retries": 0}


def _reset_peaks(index: int) -> None:
    for statistic in (getattr(_usage(index), name) for name in _STATISTICS):
        statistic.peak = statistic.current


def _reset_totals(index: int) -> None:
    for statistic in (getattr(_usage(index), name) for name in _STATISTICS):
        statistic.allocated = statistic.freed = 0
    _usage(index).num_ooms = 0


def _free_and_total(index: int) -> tuple[int, int]:
    return native.settings.memory - _usage(index).reserved_bytes.current, native.settings.memory


def _nothing_is_cached() -> None:
    pass


class _Runtime:
    cudaMemGetInfo = staticmethod(_free_and_total)


BINDINGS = {
    "_cudart": _Runtime,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_memoryStats": _statistics,
    "_cuda_resetPeakMemoryStats": _reset_peaks,
    "_cuda_resetAccumulatedMemoryStats": _reset_totals,
    "_cuda_getMemoryFraction": lambda index: _usage(index).fraction,
    "_cuda_setMemoryFraction": lambda fraction, index: setattr(_usage(index), "fraction", fraction),
    "_cuda_emptyCache": _nothing_is_cached,
    "_cuda_ipc_collect": _nothing_is_cached,
    "_host_emptyCache": _nothing_is_cached,
    "_accelerator_isAllocatorInitialized": lambda: torch.cuda.is_initialized(),
    "_accelerator_getDeviceStats": _statistics,
    "_accelerator_getMemoryInfo": _free_and_total,
    "_accelerator_resetPeakStats": _reset_peaks,
    "_accelerator_resetAccumulatedStats": _reset_totals,
    "_accelerator_emptyCache": _nothing_is_cached,
    "_accelerator_emptyHostCache": _nothing_is_cached,
}
