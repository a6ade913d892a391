"""Trust a kernel only after it has given the right answer on this device, and time it against a rival."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from regraft.core import notices
from regraft.engine.device import kernels_of, synchronize
from regraft.engine.errors import is_out_of_memory, summarize
from regraft.engine.isolation import cpu_trial, save_rng

TOPIC = "gpu"

Finding = TypeVar("Finding")
Kernel = Callable[..., Tensor | tuple[Tensor, ...]]

_TIMED_CALLS, _TIMED_ROUNDS = 4, 3
_CLEAR_LEAD = 0.85  # a closer race would be decided by noise, and then two runs would round differently
_CLEAR_LEAD_ON_DEVICE = 0.95  # its own clock has far less noise
_ENOUGH_SECONDS = 0.1  # a race that has taken this long needs no further round
_NO_MEMORY = "ran out of memory"  # which is no fault of the kernel

# Verdicts are about the device and not a model, so they outlast `unpatch()`.
_faults: dict[Hashable, str] = {}  # empty for a kernel that passed
_winners: dict[Hashable, int] = {}
withdrawn: dict[str, str] = {}  # kernels that passed and then failed in use, with the reason


class Mismatch(Exception):
    """A kernel's result differs from its reference's."""


def passes(kernel: str, otherwise: str, variant: Hashable, check: Callable[[], None]) -> bool:
    """Run `check` once for each variant of a kernel. If it raises, tell the user what runs `otherwise`."""
    key = kernel, variant
    if (fault := _faults.get(key)) is None:
        fault = _faults[key] = _run_check(check)
    if fault == _NO_MEMORY:
        notices.warn(TOPIC, f"{otherwise} in this step, because the self-check of {kernel} {fault}")
    elif fault:
        notices.fallback(TOPIC, f"{otherwise}, because {kernel} failed its self-check: {fault}")
    else:
        notices.note(TOPIC, f"{kernel} passed its self-check")
    return not fault


def start_step() -> None:
    """In a new optimizer step, checks that ran out of memory are due again.

    Not sooner: a checkpointed layer must take the same kernels when it runs a second time.
    """
    for key in [key for key, fault in list(_faults.items()) if fault == _NO_MEMORY]:
        del _faults[key]


def forget() -> None:
    """Drop all verdicts."""
    _faults.clear()
    _winners.clear()
    withdrawn.clear()


def compare(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    """Raise Mismatch unless they agree in each entry of the first axis, so that one wrong token shows."""
    if found.shape != wanted.shape:
        raise Mismatch(f"the shape of {name} is {tuple(found.shape)}, not {tuple(wanted.shape)}")
    found, wanted = (x.detach().float().reshape(len(x), -1) for x in (found, wanted))
    sizes = wanted.norm(dim=1)
    error = float(((found - wanted).norm(dim=1) / (sizes + sizes.mean()).clamp(min=1e-12)).max())
    if not error <= tolerance:
        raise Mismatch(f"the error in {name} is {error:.1e}, where rounding explains {tolerance:.0e}")


def _run_check(check: Callable[[], None]) -> str:
    # First use may be inside a checkpointed layer, which must save the same tensors when it runs again.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), unhooked:
            check()
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as failure:  # a compiler or a driver can fail in any way
        return _NO_MEMORY if is_out_of_memory(failure) else summarize(failure)
    return ""


def recognise(trial: Callable[..., Finding | None], *arguments: object) -> Finding | None:
    """What `trial` finds out about a module by giving it known numbers on the CPU, or None if it raises."""
    try:
        with cpu_trial(), torch.no_grad():
            return trial(*arguments)
    except Exception:  # a module of another kind can fail in any way, and then stays as it is
        return None


def agrees(found: object, wanted: Tensor) -> bool:
    """Whether a module's float32 result is the wanted one."""
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    return torch.allclose(found, wanted, rtol=1e-4, atol=1e-5)


def is_faster(rival: Kernel, ours: Kernel, inputs: Sequence[Tensor]) -> bool:
    """Whether the rival clearly takes less time, forward and backward. No weight gets a gradient."""
    rounds = [[_seconds(kernel, inputs) for kernel in (rival, ours)] for _ in range(1 + _TIMED_ROUNDS)]
    their_best, our_best = map(min, zip(*rounds[1:], strict=True))  # the first round compiles
    return their_best < _CLEAR_LEAD * our_best


def fastest(
    kernel: str, variant: Hashable, device: torch.device, ways: Callable[[], Sequence[Callable[[], object]]]
) -> int:
    """The number of the way that keeps the device busy for the least time, as in a CUDA graph.

    The last way is torch's, and a close race goes to the earlier one. Each variant is timed once.
    """
    key = kernel, variant
    if key not in _winners:
        restore_rng = save_rng(device)
        try:
            _winners[key] = _race(kernel, device, ways()) if kernels_of(device).busy_seconds else 0
        except Exception as failure:
            if not is_out_of_memory(failure):  # stock needs no room for a race
                raise
            _winners[key] = 0
            notices.note(TOPIC, f"{kernel} is used without being timed, because memory was short")
        finally:
            restore_rng()
    return _winners[key]


def _race(kernel: str, device: torch.device, ways: Sequence[Callable[[], object]]) -> int:
    clock = kernels_of(device).busy_seconds
    assert clock is not None
    for way in ways:  # the first call compiles
        way()
    rounds: list[list[float]] = []
    end = time.perf_counter() + _ENOUGH_SECONDS
    while not rounds or (len(rounds) < _TIMED_ROUNDS and time.perf_counter() < end):
        rounds.append([clock([way] * _TIMED_CALLS, device) for way in ways])
    best = [min(times) for times in zip(*rounds, strict=True)]
    winner = next(number for number, own in enumerate(best) if _CLEAR_LEAD_ON_DEVICE * own <= min(best))
    if winner == len(ways) - 1:
        notices.note(TOPIC, f"{kernel} is slower than torch for some shapes, and is not used for those")
    return winner


def _seconds(kernel: Kernel, inputs: Sequence[Tensor]) -> float:
    synchronize(inputs[0].device)
    start = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        result = kernel(*inputs)
        if outputs := [x for x in (result if isinstance(result, tuple) else (result,)) if x.requires_grad]:
            leaves = [x for x in inputs if x.requires_grad]
            torch.autograd.grad(outputs, leaves, [x.detach().clone() for x in outputs])
    synchronize(inputs[0].device)
    return time.perf_counter() - start
