"""Spare memory: the share of a device's free memory that regraft may use for speed, beyond stock's peak."""

import gc
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from regraft.core import notices
from regraft.core.threads import thread
from regraft.engine.device import is_accelerator, memory_usage
from regraft.engine.isolation import save_rng

Result = TypeVar("Result")

VARIABLE, TOPIC = "REGRAFT_SPARE_MEMORY", "gpu"
_DEFAULT_SHARE = 0.5

# Like a kernel's verdict, it is about the device and outlasts `unpatch()`.
_lowered: dict[torch.device, float] = {}


@dataclass(frozen=True)
class Budget:
    """What one piece of work may take. With no share, it stays at stock's size."""

    device: torch.device
    share: float = 0.0

    def spare_bytes(self) -> int:
        """The share of what was free at this process's peak so far."""
        usage = memory_usage(self.device) if self.share else None
        return int(self.share * max(0, usage.limit - usage.peak)) if usage else 0


def share(device: torch.device) -> float:
    """The user's setting, or less once it has run out. Raises ValueError unless that is from 0 to 1."""
    text = os.environ.get(VARIABLE, "").strip()
    try:
        chosen = float(text or _DEFAULT_SHARE)
    except ValueError:
        chosen = math.nan
    if not 0 <= chosen <= 1:
        raise ValueError(f"{VARIABLE} is {text!r}, but it must be a number from 0 to 1, such as 0.5")
    # Beside training nothing is spare: its peak may come at any moment.
    return 0.0 if thread.is_background else min(chosen, _lowered.get(device, chosen))


def can_hold(device: torch.device, size: int) -> bool:
    """Whether so many allocated bytes may stay while the user's code runs, where stock would free them."""
    if (usage := memory_usage(device)) is None:
        return not is_accelerator(device)
    return size <= share(device) * (usage.limit - usage.allocated + size)


def spending(device: torch.device, name: str, work: Callable[[Budget], Result]) -> Result:
    """Run `work` with a budget. If it runs out of memory, halve the share, and run it again with none.

    The random state is put back before that. `work` must have no other effect when it fails.
    """
    if not (own := share(device)) or memory_usage(device) is None:
        return work(Budget(device))
    restore_rng = save_rng(device)
    try:
        return work(Budget(device, own))
    except torch.OutOfMemoryError:
        _lowered[device] = own / 2
    gc.collect()  # only now has the traceback let go of the tensors
    restore_rng()
    result = work(Budget(device))
    text = f"{name} ran out of memory and was repeated at stock's size. {VARIABLE} now counts as {own / 2:g}"
    notices.warn(TOPIC, text)
    return result
