"""The GPUs, their properties and their generators."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from ..library import native

# By compute capability: the name, multiprocessors, memory clock in kHz and bus width in bits.
_MODELS = {
    (7, 5): ("T4", 40, 5_001_000, 256),
    (8, 0): ("A100", 108, 1_593_000, 5120),
    (9, 0): ("H100", 132, 2_619_000, 5120),
}
_initialized_in: list[int] = []


@dataclass(frozen=True)
class Properties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    memory_clock_rate: int
    memory_bus_width: int
    uuid: str
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    warp_size: int = 32


def properties(index: int) -> Properties:
    settings = native.settings
    capability = settings.major, settings.minor
    name, *sizes = _MODELS.get(capability, ("GPU", *_MODELS[8, 0][1:]))
    fields: list[Any] = [f"Simulated {name}", *capability, settings.memory, *sizes, f"simulated-{index}"]
    return Properties(*fields)


def _initialize() -> None:
    _initialized_in.append(os.getpid())
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        generators = map(torch.ops.simulated_cuda.default_generator, range(native.settings.gpus))
        torch.cuda.default_generators = tuple(generators)  # type: ignore[assignment]


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = native.get_device()
    native.set_device(index)
    return before


BINDINGS = {
    "_has_cuda": True,
    "_CudaDeviceProperties": Properties,
    "_cuda_init": _initialize,
    "_cuda_isInBadFork": lambda: _initialized_in not in ([], [os.getpid()]),
    "_cuda_getDeviceCount": lambda: native.settings.gpus,
    "_cuda_getDevice": lambda: native.get_device(),
    "_cuda_setDevice": lambda index: native.set_device(index),
    "_cuda_exchangeDevice": _exchange_device,
    "_cuda_maybeExchangeDevice": lambda index: _exchange_device(index),  # Dynamo needs two functions
    "_cuda_hasPrimaryContext": lambda index: bool(_initialized_in),
    "_cuda_canDeviceAccessPeer": lambda index, peer: index != peer,
    "_cuda_getArchFlags": lambda: f"sm_{native.settings.major}{native.settings.minor}",
    "_cuda_synchronize": lambda: native.synchronize(),
    "_cuda_get_sync_debug_mode": lambda: native.get_sync_debug_mode(),
    "_cuda_set_sync_debug_mode": lambda mode: native.set_sync_debug_mode(mode),
    "_is_flash_attention_available": lambda: True,  # that torch was built with it, whatever the GPU
}
