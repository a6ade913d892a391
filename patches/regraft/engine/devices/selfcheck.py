"""Trust a kernel only after it has given the right answer on this device."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from regraft.core import notices

TOPIC = "gpu"

# Verdicts are about the device and not a model, so they outlast `unpatch()`.
_faults: dict[Hashable, str | None] = {}
withdrawn: dict[str, str] = {}  # kernels that passed and then failed in use, with the reason


class Mismatch(Exception):
    pass


def holds(kernel: str, way_out: str, variant: Hashable, trial: Callable[[], None]) -> bool:
    """Run `trial` once for each variant of a kernel. Whatever it raises is told to the user."""
    key = kernel, variant
    if key not in _faults:
        _faults[key] = _fault(trial)
    if fault := _faults[key]:
        notices.fallback(TOPIC, f"{way_out}, because {kernel} failed its self-check: {fault}")
    else:
        notices.note(TOPIC, f"{kernel} passed its self-check")
    return not fault


def forget() -> None:
    _faults.clear()
    withdrawn.clear()


def summary(failure: Exception) -> str:
    return ": ".join([type(failure).__name__, *str(failure).strip().splitlines()[:1]])


def compare(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    """Token by token along the first axis, so that one wrong token cannot hide among many right ones."""
    if found.shape != wanted.shape:
        raise Mismatch(f"the shape of {name} is {tuple(found.shape)}, not {tuple(wanted.shape)}")
    found, wanted = (x.detach().float().reshape(len(x), -1) for x in (found, wanted))
    sizes = wanted.norm(dim=1)
    error = float(((found - wanted).norm(dim=1) / (sizes + sizes.mean()).clamp(min=1e-12)).max())
    if not error <= tolerance:
        raise Mismatch(f"the error in {name} is {error:.1e}, where rounding explains {tolerance:.0e}")


def _fault(trial: Callable[[], None]) -> str | None:
    # First use may be inside a checkpointed layer, which must save the same tensors when it runs again.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), unhooked:
            trial()
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as failure:  # a compiler or a driver can fail in any way
        return summary(failure)
    return None
