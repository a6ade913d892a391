"""What a CUDA build has in `torch._C`. With these in place, `torch.cuda` runs torch's own Python."""

from types import ModuleType

import torch

from . import cublas, devices, graphs, memory, streams, transfers


def install(cuda: ModuleType) -> None:
    """Call it before `cuda`, which is `torch.cuda`, is executed."""
    for part in (cublas, devices, graphs, memory, streams, transfers):
        vars(torch._C).update(part.BINDINGS)
    vars(cuda)["_get_device_properties"] = devices.properties
