"""What a device can do, and torch's process-wide switches that choose its kernels."""

import functools
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from regraft.core import notices

_switching = threading.RLock()  # rollouts may be sampled in a thread of their own


def is_host(device: torch.device) -> bool:
    """Whether this is really a CPU, whatever it acts as."""
    return device.type == "cpu"


def is_cuda(device: torch.device) -> bool:
    """Whether graphs, Triton and flash kernels can really run. ROCm counts."""
    return device.type == "cuda"


def stands_in(device: torch.device) -> bool:
    """Whether a CPU takes a GPU's branches, with a stand-in for each last call into CUDA, Triton or flash."""
    return is_host(device) and notices.is_set("REGRAFT_AS_GPU")


def acts_as_gpu(device: torch.device) -> bool:
    """Whether to save launches and waits, at the price of some arithmetic."""
    return not is_host(device) or stands_in(device)


def has_triton(device: torch.device) -> bool:
    return stands_in(device) or (is_cuda(device) and _is_triton_installed())


@functools.cache
def _is_triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def has_triton_products(device: torch.device) -> bool:
    """Before Ampere, recent Triton multiplies without the tensor cores, and runs out of registers."""
    return has_triton(device) and (stands_in(device) or _is_ampere_or_newer(device))


@functools.cache
def _is_ampere_or_newer(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def has_flash(device: torch.device) -> bool:
    can_run = stands_in(device) or (is_cuda(device) and _is_built_for_flash(device))
    return can_run and torch.backends.cuda.flash_sdp_enabled()


@functools.cache
def _is_built_for_flash(device: torch.device) -> bool:
    return _is_ampere_or_newer(device) and torch.backends.cuda.is_flash_attention_available()


def synchronize(device: torch.device) -> None:
    if not is_host(device):
        torch.get_device_module(device).synchronize(device)


def has_pluggable_allocator(device: torch.device) -> bool:
    """Such as RMM's. It would hand a graph's memory to other tensors, and it keeps no statistics."""
    return is_cuda(device) and torch.cuda.get_allocator_backend() == "pluggable"


def rounds_float32(device: torch.device) -> bool:
    """Whether float32 products run as TF32, which keeps only 10 bits of each factor."""
    if is_host(device):
        return False
    # Once the newer switch is set, as transformers 5 does, reading the older one raises.
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.get_float32_matmul_precision() != "highest" if newer is None else newer == "tf32"


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On an H100, SDPA prefers cuDNN, which builds and keeps a graph for each shape. Ours seldom repeat."""
    switches = torch.backends.cuda
    with _switching:
        before = switches.cudnn_sdp_enabled()
        switches.enable_cudnn_sdp(before and not switches.mem_efficient_sdp_enabled())
        try:
            yield
        finally:
            switches.enable_cudnn_sdp(before)
