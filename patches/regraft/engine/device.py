"""What a device can do, and its table of kernels. The rest of the engine never asks what a device is.

Each back end fills in one table: `engine/cuda.py`, `engine/cpu/`, and `regraft/emulation/` for a CPU under
REGRAFT_AS_GPU=1. Any other accelerator gets the defaults, which are plain torch.
"""

import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core import notices
from regraft.core.changes import Override

_BACK_ENDS = {
    "cuda": "regraft.engine.cuda:kernels",  # ROCm too
    "cpu": "regraft.engine.cpu:kernels",
    "emulated": "regraft.emulation.kernels:kernels",
}
_EMULATED_MEMORY = 2**32
_switching = threading.RLock()  # rollouts may be sampled in a thread of their own


class Graph(Protocol):
    """A captured step. It does not keep the step's inputs alive; whoever replays it must."""

    def replay(self) -> Tensor:
        """Return the step's result, in a tensor that the next replay overwrites."""

    def replay_ahead(self) -> Callable[[], Tensor]:
        """Start a replay that a host sync does not wait for. Later kernels wait for it after the call."""

    def is_intact(self) -> bool:
        """Whether it may still be replayed. Ask after the user's code has run, or another graph has ended."""

    def same_branches(self) -> AbstractContextManager[None]:
        """In this block, the step run from Python chooses the kernels that were captured."""

    def close(self) -> None:
        """Let go of the result. The pool of memory goes with this object, unless a later graph took it."""


def torch_rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """One kernel each way on CUDA from torch 2.9. The arithmetic is float32, whatever the tensors' type."""
    with torch._C._DisableAutocast():  # it would make a float32 copy first
        return torch.rms_norm(hidden, hidden.shape[-1:], weight, epsilon)


def torch_dropout(hidden: Tensor, probability: float, count: int) -> tuple[Tensor, Tensor]:
    """`count` independent dropouts of [tokens, size] and their masks, each [count, tokens, size]."""
    return torch.native_dropout(hidden.expand(count, -1, -1), probability, True)


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """One device's kernels. Where one is None, the torch reference beside its caller runs."""

    is_launch_bound: bool = True  # launches and host syncs are worth saving at the price of arithmetic
    lacks_triton: bool = False  # the device would have more kernels if Triton were installed
    has_embedding_bag: bool = False
    compiles_flex_attention: bool = True
    rms_norm: Callable[[Tensor, Tensor | None, float], Tensor] = torch_rms_norm
    dropout: Callable[[Tensor, float, int], tuple[Tensor, Tensor]] = torch_dropout
    swiglu: Callable[..., Tensor] | None = None
    swiglu_backward: Callable[..., tuple[Tensor, Tensor]] | None = None
    row_norms: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    logprobs: Callable[..., None] | None = None
    addmm_float32: Callable[[Tensor, Tensor, Tensor], object] | None = None
    varlen_attention: Callable[..., Tensor] | None = None
    decode_attention: Callable[..., Tensor] | None = None
    add_norm: Callable[..., tuple[Tensor, Tensor]] | None = None
    joined_linear: Callable[..., Tensor] | None = None
    lora_shrink: Callable[..., Tensor] | None = None
    # How long some calls keep the device busy, without the host's time. If None, no kernel is timed.
    busy_seconds: Callable[[list[Callable[[], object]], torch.device], float] | None = None
    capture: Callable[..., tuple[Graph, Tensor]] | None = None  # called by `graphs.replay.capture`
    # Paths for a device that is bound by arithmetic.
    looped_attention: Callable[..., Callable[..., Tensor]] | None = None
    blocked_lm_head: Callable[..., dict[str, Tensor] | None] | None = None
    decode_linears: Callable[[nn.Module], list[Override]] | None = None
    sample_live_rows: Callable[[Tensor, Tensor], Tensor] | None = None


def kernels_of(device: torch.device) -> Kernels:
    """This device's table of kernels."""
    return _table(device, is_emulated(device))


@functools.cache
def _table(device: torch.device, emulated: bool) -> Kernels:
    back_end = _BACK_ENDS.get("emulated" if emulated else device.type)
    return pkgutil.resolve_name(back_end)(device) if back_end else Kernels()


def is_accelerator(device: torch.device) -> bool:
    """Whether this is really not a CPU. For code outside the engine that must follow upstream's branches."""
    return device.type != "cpu"


def is_emulated(device: torch.device) -> bool:
    """Whether this is a CPU that takes a GPU's branches."""
    return device.type == "cpu" and notices.is_set("REGRAFT_AS_GPU")


def has_pluggable_allocator(device: torch.device) -> bool:
    """Such as RMM's. It would hand a CUDA graph's memory to other tensors."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "pluggable"


class MemoryUsage(NamedTuple):
    """Bytes of this process's tensors."""

    allocated: int
    peak: int
    limit: int  # what other processes and the user's own cap leave


def memory_usage(device: torch.device) -> MemoryUsage | None:
    """None on a CPU, and wherever the allocator gives no figures."""
    if is_emulated(device):
        return MemoryUsage(0, 0, _EMULATED_MEMORY)
    if device.type != "cuda" or has_pluggable_allocator(device):
        return None
    cuda = torch.cuda
    free, total = cuda.mem_get_info(device)
    cap = total * cuda.get_per_process_memory_fraction(device.index)  # it refuses a device without an index
    limit = min(free + cuda.memory_reserved(device), cap)
    return MemoryUsage(cuda.memory_allocated(device), cuda.max_memory_allocated(device), int(limit))


def allocated_bytes(device: torch.device) -> int:
    """`memory_usage(device).allocated`, quickly enough to be read in each layer. 0 where that is None."""
    if device.type != "cuda" or has_pluggable_allocator(device):
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


def uses_tf32(device: torch.device) -> bool:
    """Whether float32 matmuls keep only 10 bits of each factor."""
    if not is_accelerator(device):
        return False
    # Once the newer switch is set, as transformers 5 does, reading the older one raises.
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.get_float32_matmul_precision() != "highest" if newer is None else newer == "tf32"


def autocasts(device: torch.device) -> bool:
    """Whether autocast is on for this device."""
    return torch.is_autocast_enabled(device.type)


def autocast_as_now(device: torch.device) -> AbstractContextManager[object]:
    """A block for later use, in which autocast is as it is here."""
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type), enabled=autocasts(device))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Turn autocast off for this device."""
    return torch.autocast(device.type, enabled=False)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matmul with this tensor runs here."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all its work."""
    torch.get_device_module(device).synchronize(device)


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


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without a host sync."""
    on_host = torch.from_numpy(array)
    if device.type != "cuda":
        return on_host.to(device)
    # From pageable memory a copy waits for all earlier kernels. Torch keeps a pinned block until it is read.
    return on_host.pin_memory().to(device, non_blocking=True)


def upload_all(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Upload arrays of indices in one copy."""
    joined = upload(np.concatenate([array.ravel() for array in arrays], dtype=np.int64), device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start a copy to the host. The function returns it, and waits only if no host sync has come since."""
    if tensor.device.type != "cuda":
        return lambda: tensor.to("cpu").numpy()
    on_host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))

    def result() -> np.ndarray:
        if not copied.query():
            copied.synchronize()
        return on_host.numpy()

    return result


def backup_copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors of one device. Copies that would raise a GPU's peak go to the host."""
    if not tensors or (device := tensors[0].device).type != "cuda":
        return [tensor.clone() for tensor in tensors]
    # Half of what is free below the peak, because the work that follows needs memory too.
    spare, copies = (torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)) // 2, []
    for tensor in tensors:
        spare -= tensor.nbytes
        copies.append(tensor.clone() if spare >= 0 else tensor.to("cpu", non_blocking=True))
    return copies
