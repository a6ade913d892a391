"""Spare memory: the share of a device's free memory that regraft may use for speed, beyond stock's peak."""

import gc
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch

from regraft.core import changes, notices
from regraft.core.threads import thread
from regraft.engine.device import MemoryUsage, is_accelerator, memory_usage
from regraft.engine.errors import is_out_of_memory
from regraft.engine.isolation import save_rng

Result = TypeVar("Result")

VARIABLE, TOPIC = "REGRAFT_SPARE_MEMORY", "gpu"
DEFAULT_SHARE = 0.5


class Holder(Protocol):
    """It keeps spare memory from one step to the next, as a CUDA graph's pool does."""

    nbytes: int

    def release(self) -> None: ...


@dataclass
class _Account:
    """Of one device. Like a kernel's verdict, it outlasts `unpatch()`."""

    most_share: float = 1.0  # lowered each time that memory runs out
    stock_peak: int = 0  # the highest peak of this run, less what spare memory held at the time
    seen_peak: int = 0
    recently_spent: int = 0  # the most at once, since `settle`
    most_spent: int = 0
    between_steps: int = 0  # allocated as this step began
    most_between_steps: float = math.inf  # once the optimizer has its state
    least_before_passes: float = math.inf  # and before it has
    holders: weakref.WeakSet[Holder] = field(default_factory=weakref.WeakSet)

    @property
    def held(self) -> int:
        return sum(holder.nbytes for holder in self.holders)

    def free_at_peak(self, usage: MemoryUsage) -> int:
        if usage.peak != self.seen_peak:
            self.stock_peak, self.seen_peak = (
                max(self.stock_peak, usage.peak - self.recently_spent),
                usage.peak,
            )
        return max(0, usage.limit - self.stock_peak)

    def settle(self, usage: MemoryUsage) -> None:
        """While no pass is under way. What has come to stay since will be there at the next peak too."""
        self.between_steps, lasting = usage.allocated, max(0, usage.allocated - self.held)
        is_first = math.isinf(self.most_between_steps)
        growth = max(0, lasting - (self.least_before_passes if is_first else self.most_between_steps))
        self.stock_peak += int(growth)
        self.most_between_steps = lasting if growth or is_first else self.most_between_steps
        self.free_at_peak(usage)
        self.recently_spent = self.held


@dataclass
class _Training:
    step: int | None = None
    is_measured: bool = False  # a whole optimizer step of this run has run at stock's size
    has_evaluated: bool = False
    is_spending: bool = False
    is_recoverable: bool = False
    may_hold: bool = True
    steps_to_hold: int = 0


_accounts: defaultdict[torch.device, _Account] = defaultdict(_Account)
_training = _Training()


@dataclass(frozen=True)
class Budget:
    """What one piece of work may take. With no share, it stays at stock's size."""

    device: torch.device
    share: float = 0.0

    def spare_bytes(self) -> int:
        """The share of what is free at stock's peak, less what is held between steps."""
        usage, account = memory_usage(self.device) if self.share else None, _accounts[self.device]
        return max(0, int(self.share * account.free_at_peak(usage)) - account.held) if usage else 0


def share(device: torch.device) -> float:
    """The user's setting, or less once it has run out. Raises ValueError unless that is from 0 to 1."""
    text = os.environ.get(VARIABLE, "").strip()
    try:
        chosen = float(text or DEFAULT_SHARE)
    except ValueError:
        chosen = math.nan
    if not 0 <= chosen <= 1:
        raise ValueError(f"{VARIABLE} is {text!r}, but it must be a number from 0 to 1, such as 0.5")
    # Beside training nothing is spare: its peak may come at any moment.
    return 0.0 if thread.is_background else min(chosen, _accounts[device].most_share)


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
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    ran_out(device, name)
    restore_rng()
    return work(Budget(device))


def ran_out(device: torch.device, name: str) -> None:
    """Halve the share, and free what is held. Call it outside the handler, whose traceback holds tensors."""
    lowered = _accounts[device].most_share = share(device) / 2
    give_back()
    gc.collect()
    text = f"{name} ran out of memory and was repeated at stock's size. {VARIABLE} now counts as {lowered:g}"
    notices.warn(TOPIC, text)


def give_back() -> None:
    """Free all that is held between steps."""
    for account in list(_accounts.values()):
        for holder in list(account.holders):
            holder.release()


def stop_holding() -> bool:
    """If anything is held, free it and hold nothing for the rest of the run. Returns whether it was."""
    if is_held := any(account.held for account in _accounts.values()):
        _training.may_hold = False
        give_back()
    return is_held


def start_step(step: int, steps_to_hold: int = 0) -> None:
    """Call it as an optimizer step begins. A run's first step spends nothing, so that its peak is stock's.

    `steps_to_hold` are those that are left, this one included. With 0, nothing outlasts a backward pass.
    """
    if step - 1 == _training.step:
        _training.is_measured = True
    elif step != _training.step or not step:
        end_run()
        changes.record(VARIABLE, "", end_run)
    if _training.is_measured:
        _settle()
    _training.step, _training.is_spending, _training.steps_to_hold = step, False, steps_to_hold


def end_backward() -> None:
    """Read the first step's peak before the optimizer makes its state. Later passes come on top of that."""
    for device, account in () if _training.is_measured else list(_accounts.items()):
        if usage := memory_usage(device):
            account.free_at_peak(usage)


def end_run() -> None:
    """Free what is held, and forget the run's peak."""
    give_back()
    vars(_training).update(vars(_Training()))
    for device, account in list(_accounts.items()):
        _accounts[device] = _Account(account.most_share)


def start_evaluation() -> None:
    """The first evaluation may have a higher peak than any step, so nothing is held until that is known."""
    _settle()
    if not _training.has_evaluated:
        give_back()
        _settle()
    _training.has_evaluated = True


def _settle() -> None:
    for device, account in list(_accounts.items()):
        if usage := memory_usage(device):
            account.settle(usage)


def recoverable() -> AbstractContextManager[None]:
    """Only the passes in such a block spend. Whoever opens it repeats them if memory runs out."""
    return changes.overriding(_training, "is_recoverable", True)


def is_spending() -> bool:
    """Whether this optimizer step has used spare memory, or some is held."""
    return _training.is_spending or any(account.held for account in _accounts.values())


def is_measured() -> bool:
    """Whether stock's peak in this run is known, so that training may spend."""
    return _training.is_measured


def may_spend(device: torch.device) -> bool:
    """Whether the next pass may use spare memory, if there is any."""
    return _training.is_measured and _training.is_recoverable and share(device) > 0


def steps_to_hold() -> int:
    """For how many more optimizer steps a CUDA graph could be replayed."""
    return _training.steps_to_hold if _training.may_hold else 0


def for_training(device: torch.device) -> int:
    """The bytes that the next pass may take beyond stock's. Passes that await their backward pass count."""
    if not (own := share(device)) or (usage := memory_usage(device)) is None:
        return 0
    account = _accounts[device]
    account.least_before_passes = min(account.least_before_passes, usage.allocated)
    if account.held > (spare := int(own * account.free_at_peak(usage))):  # less is free than there was
        give_back()
    spare -= account.held
    return max(0, spare - max(0, usage.allocated - account.between_steps)) if may_spend(device) else 0


def spend(device: torch.device, size: int) -> None:
    """Record that a pass has taken so many bytes of those."""
    account = _accounts[device]
    account.recently_spent = max(account.recently_spent, size + account.held)
    account.most_spent = max(account.most_spent, account.recently_spent)
    _training.is_spending = True


def most_spent(device: torch.device) -> int:
    """The most that training has taken at once in this run."""
    return _accounts[device].most_spent


def hold(device: torch.device, holder: Holder) -> None:
    """Count the holder's bytes as spent for as long as it lives, and release it when memory runs out."""
    _accounts[device].holders.add(holder)
    spend(device, 0)
