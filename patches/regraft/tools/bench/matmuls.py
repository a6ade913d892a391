"""Time the matmuls of one step, leaving out those that gradient checkpointing repeats."""

import traceback
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from regraft.trials import gpu

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "_grouped_mm"}
_MATMULS |= {"linear", "matmul"}  # in inference mode, where decoding runs, these arrive whole


class MatmulClock(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[Any, Any]] = []

    def seconds(self) -> float:
        gpu.synchronize()
        return sum(gpu.seconds_between(*span) for span in self._spans)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.overloadpacket.__name__ not in _MATMULS or _is_repeated():
            return operation(*args, **kwargs or {})
        start = gpu.moment()
        result = operation(*args, **kwargs or {})
        self._spans.append((start, gpu.moment()))
        return result


def _is_repeated() -> bool:
    """A module's call inside a backward pass. Read from the stack: hooks would change which path runs."""
    if torch._C._current_graph_task_id() == -1:
        return False
    return any(frame.f_code is nn.Module._call_impl.__code__ for frame, _ in traceback.walk_stack(None))
