"""Torch's process-wide switches that choose a GPU's kernels."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_switching = threading.RLock()  # rollouts may be sampled in a thread of their own


def rounds_float32(device: torch.device) -> bool:
    """Whether float32 products run as TF32, which keeps only 10 bits of each factor."""
    if device.type == "cpu":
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
