"""Tell what a module computes, by giving it known numbers on the host."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from regraft.engine import devices

Finding = TypeVar("Finding")


def attempt(trial: Callable[..., Finding | None], *arguments: Any) -> Finding | None:
    """What `trial` finds in plain float32, or None. Its random numbers are always the same ones."""
    rewind = devices.random_rewinder(torch.device("cpu"))  # the module may draw too
    try:
        with (
            torch.device("cpu"),
            devices.TrialDraws(0),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            return trial(*arguments)
    except Exception:  # a module of another kind can fail in any way, and then stays as it is
        return None
    finally:
        rewind()


def agrees(found: Any, wanted: Tensor) -> bool:
    is_alike = isinstance(found, Tensor) and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return is_alike and torch.allclose(found, wanted, rtol=1e-4, atol=1e-5)
