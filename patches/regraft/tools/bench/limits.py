"""How fast this GPU multiplies and reads, and the least time that a step could take at those rates."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from regraft.tools.bench import precision
from regraft.tools.bench.shapes import Shape
from regraft.trials import Case, gpu

Work = Callable[[], object]

_LONG_ENOUGH_SECONDS = 2e-3


@dataclass(frozen=True)
class Rates:
    flops_per_second: float  # of a large half-precision matmul
    bytes_per_second: float


def probe() -> Rates:
    """A fraction of a second. The largest copy is several times the size of any GPU's cache."""
    side, matmul_seconds = _largest((256, 1024, 4096, 8192), _matmul)
    size, copy_seconds = _largest((2**24, 2**27, 2**29), _copy)
    return Rates(2 * side**3 / matmul_seconds, 2 * size / copy_seconds)


def _largest(sizes: tuple[int, ...], make: Callable[[int], Work]) -> tuple[int, float]:
    """The first size that takes long enough to hide the launch, or else the last, with its seconds."""
    for size in sizes:
        if (seconds := _seconds(make(size))) > _LONG_ENOUGH_SECONDS:
            break
    return size, seconds


def _matmul(side: int) -> Work:
    dtype = getattr(torch, precision.half())
    # Random factors: a GPU draws less power for zeros, and so runs faster than it does in training.
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=gpu.device())
    return lambda: torch.mm(left, right.T, out=product)


def _copy(size: int) -> Work:
    source, target = torch.ones(2, size // 4, device=gpu.device())
    return lambda: target.copy_(source)


def _seconds(work: Work, times: int = 10) -> float:
    def once() -> float:
        start = gpu.moment()
        for _ in range(times):
            work()
        end = gpu.moment()
        gpu.synchronize()
        return gpu.seconds_between(start, end) / times

    return min(once() for _ in range(3))


def least_seconds(case: Case, rates: Rates) -> float:
    """The matmuls that the loss needs, for rows of mean length, and one reading of the weights a token.

    A prompt counts once. Attention, adapters and what checkpointing recomputes are left out.
    """
    shape, rows = Shape.of(case), case.batch * case.accumulation
    prompt, completion = statistics.mean(case.prompt), statistics.mean(case.completion)
    passes, decoded = 2 if case.lora else 3, 0  # forward; the gradients of inputs; those of weights
    if case.spec.samples:  # with random weights, a completion all but never ends early
        decoded = case.options.get("max_completion_length", case.completion[1])
        scored = passes * rows * decoded
        prompts = (passes + 1) * rows / (case.generations if case.spec.has_rewards else 1)  # and the prefill
        if case.spec.always_rescores:
            scored, prompts = scored + rows * decoded, prompts + rows / case.generations
    elif not case.spec.has_reference:
        scored, prompts = passes * rows * completion * len(case.spec.columns), passes * rows
    else:  # and the reference; KTO scores a mismatched completion with both, without gradients
        scored = rows * completion * (2 * (passes + 1) if case.trainer == "dpo" else passes + 3)
        prompts = (passes + 1) * rows
    head = 0 if case.spec.classifies else shape.head_weights
    flops = 2 * (prompts * prompt + scored) * shape.layer_weights + 2 * scored * head
    if case.spec.has_teacher:
        teacher = Shape.of(case.of_teacher())
        flops += 2 * rows * ((prompt + decoded) * teacher.layer_weights + decoded * teacher.head_weights)
    return flops / rates.flops_per_second + decoded * shape.token_bytes / rates.bytes_per_second
