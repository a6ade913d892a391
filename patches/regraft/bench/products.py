"""Time the matrix products of one step, leaving out those that gradient checkpointing repeats."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from regraft.bench.isolation import on_gpu, synchronize
from regraft.scoring import models, traits

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "_grouped_mm"}
_PRODUCTS |= {"linear", "matmul"}  # in inference mode, where decoding runs, these arrive whole


class ProductClock(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[Any, Any]] = []
        self._repeating = False

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        def enter(*_: Any) -> None:
            self._repeating = torch._C._current_graph_task_id() != -1  # a forward pass inside a backward one

        def leave(*_: Any) -> None:
            self._repeating = False

        with ExitStack() as stack:
            for layer in traits.layers(models.language_model(model)):
                stack.enter_context(layer.register_forward_pre_hook(enter))
                stack.enter_context(layer.register_forward_hook(leave, always_call=True))
            with self:
                yield

    def seconds(self) -> float:
        synchronize()
        if on_gpu():
            return sum(start.elapsed_time(end) for start, end in self._spans) / 1000
        return sum(end - start for start, end in self._spans)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._repeating or operation.overloadpacket.__name__ not in _PRODUCTS:
            return operation(*args, **kwargs or {})
        start = _now()
        result = operation(*args, **kwargs or {})
        self._spans.append((start, _now()))
        return result


def _now() -> Any:
    if not on_gpu():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
