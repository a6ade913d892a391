"""Kernels that transformers has loaded from the Hub. Each is timed against ours, and the faster one runs."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from regraft.engine import devices

TOKENS = 1024  # in a timed call: few enough that the host's share shows, as it does in training
_CALLS, _ROUNDS = 4, 3
_MARGIN = 0.85  # a closer race would be decided by noise, and then two runs would round differently

Kernel = Callable[..., Tensor | tuple[Tensor, ...]]


def is_faster(theirs: Kernel, ours: Kernel, inputs: Sequence[Tensor]) -> bool:
    """Whether theirs clearly takes less time, forward and backward. No weight gets a gradient."""
    rounds = [[_seconds(kernel, inputs) for kernel in (theirs, ours)] for _ in range(1 + _ROUNDS)]
    their_best, our_best = map(min, zip(*rounds[1:], strict=True))  # the first round compiles
    return their_best < _MARGIN * our_best


def _seconds(kernel: Kernel, inputs: Sequence[Tensor]) -> float:
    devices.synchronize(inputs[0].device)
    start = time.perf_counter()
    for _ in range(_CALLS):
        result = kernel(*inputs)
        outputs = [x for x in (result if isinstance(result, tuple) else (result,)) if x.requires_grad]
        if outputs:
            leaves = [x for x in inputs if x.requires_grad]
            torch.autograd.grad(outputs, leaves, [x.detach().clone() for x in outputs])
    devices.synchronize(inputs[0].device)
    return time.perf_counter() - start
