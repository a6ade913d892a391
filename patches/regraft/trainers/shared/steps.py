"""One optimizer step: its micro-batches, the passes that outlast one of them, and running out of memory.

Where a pass is shared or uses spare memory, TRL's loss sees detached values. They collect its gradient, which
goes through the model after the loss's own backward pass. Only such a pass can be given up and repeated.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from regraft.core import notices, state
from regraft.core.changes import overriding
from regraft.core.threads import thread
from regraft.engine import memory
from regraft.engine.device import without_autocast
from regraft.engine.errors import is_out_of_memory
from regraft.engine.isolation import save_rng
from regraft.engine.model import structure
from regraft.engine.model.wrappers import outer_modules, unwrap, wrapper_names
from regraft.engine.scoring import headroom, replayed
from regraft.engine.scoring.plan import Plan
from regraft.trainers.shared import backward
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import Inputs, Trainer

Result = TypeVar("Result")

_NOT_REPEATABLE = "a micro-batch ran TRL's own code, and the graphs had to leave their memory to it"


class Pending(Protocol):
    """Something that collects gradients over one or more micro-batches."""

    until: int  # the last of them

    def backward_passes(self, is_needed: bool) -> Iterator[tuple[backward.Backward, bool]]:
        """Each with whether it is the last. With `is_needed` there is one even if nothing was collected."""

    def release(self) -> None:
        """Give up what spare memory holds."""


@dataclass
class Step:
    device: torch.device  # with its index, which the accelerator's own can lack
    micro_batches: list[Inputs]
    index: int = 0  # of the one in progress
    is_in_loss: bool = False
    pending: list[Pending] = field(default_factory=list)  # in the order of their backward passes
    ahead: list[Pending] = field(default_factory=list)  # passes without gradients that hold later rows
    spends: bool = False  # a pass has been allowed spare memory
    has_given_up: bool = False  # its spare memory, and takes no more
    reduces: bool = False  # DDP reduces the gradients in this micro-batch
    _model: nn.Module | None = None  # as the training loop calls it

    @property
    def coming(self) -> list[Inputs]:
        """The micro-batch in progress, and those after it."""
        return self.micro_batches[self.index :]

    @contextmanager
    def in_loss(self, model: nn.Module) -> Iterator[None]:
        self._model = model
        self.reduces = isinstance(model, DistributedDataParallel) and model.require_backward_grad_sync
        try:
            self._hold_back_ddp(bool(self.pending))
            with overriding(self, "is_in_loss", True):
                yield
        finally:
            self._hold_back_ddp(False)

    def defer(self, pending: Pending) -> None:
        self.pending.insert(0, pending)  # before whatever it sends gradients to
        self._hold_back_ddp(True)

    def end_early(self, pending: Pending) -> None:
        """Send back what it has collected, although some of its micro-batches did not come."""
        with without_autocast(self.device):
            self._send(pending, reduces=False)
        self._hold_back_ddp(bool(self.pending))

    def end_epoch(self) -> None:
        """A callback can end one within a step. Stock then has the gradients so far, and keeps them."""
        for pending in list(self.pending):
            self.end_early(pending)
        self.micro_batches, self.ahead = [], []

    def end_micro_batch(self, model: nn.Module, ends_step: bool) -> None:
        self._model = model
        due = [pending for pending in self.pending if ends_step or pending.until <= self.index]
        for pending in due:
            self._send(pending, self.reduces and pending is due[-1])
        self.index += 1
        self.ahead = [one for one in self.ahead if one.until >= self.index and not ends_step]
        if ends_step:  # the weights change, so nothing may be scored ahead
            self.micro_batches = []

    def allowing(self, spends: bool) -> AbstractContextManager[None]:
        """A block whose passes may use spare memory, if `spends`."""
        return memory.recoverable() if spends and not self.has_given_up else nullcontext()

    def recovering(
        self, work: Callable[[], Result], at_stock_size: Callable[[], Result], spends: bool = False
    ) -> Result:
        """A forward pass, with spare memory if it `spends`.

        If it runs out of memory while any is in use, all of that is given up.
        """
        self.spends |= spends
        if not (self.spends or memory.is_spending()):
            return work()
        restore_rng = save_rng(self.device)
        try:
            with self.allowing(spends):
                return work()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._run_out()
        restore_rng()
        return at_stock_size()

    def before_own_backward(self) -> None:
        """For a pass whose backward pass is the loss's own. It cannot be repeated, so it gets all memory."""
        self._give_up()
        if memory.stop_holding():  # or each such pass would cost a capture
            notices.note(headroom.TOPIC, f"{replayed.WITHOUT}, because {_NOT_REPEATABLE}")

    def _send(self, pending: Pending, reduces: bool) -> None:
        for one, is_last in pending.backward_passes(is_needed=reduces):
            self._run(one, reduces and is_last)
        self.pending.remove(pending)

    def _run(self, one: backward.Backward, reduces: bool) -> None:
        model = self._model
        assert model is not None
        if reduces and one.seeds:
            backward.reduce_after(model, one.seeds)
            reduces = False
        if not self.spends:
            return backward.run(one.seeds)
        accumulated = backward.Accumulated([*_weight_tables(model), one.leaves])
        if one.seeds:
            try:
                with self.allowing(True):
                    return backward.run(one.seeds)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._run_out()
        seeds = accumulated.complete(one.repeat())
        if reduces and seeds:
            backward.reduce_after(model, seeds)
        return backward.run(seeds)

    def _run_out(self) -> None:
        self._give_up()
        memory.ran_out(self.device, "an update")

    def _give_up(self) -> None:
        for pending in self.pending if self.spends else ():
            pending.release()
        self.has_given_up = True

    def _hold_back_ddp(self, is_held: bool) -> None:
        """While a backward pass is still to come, no other may be the one that reduces."""
        if self.reduces and isinstance(self._model, DistributedDataParallel):
            self._model.require_backward_grad_sync = not is_held


@dataclass
class _Slot:
    step: Step | None = None


def start(trainer: Trainer, micro_batches: list[Inputs]) -> None:
    state.part(trainer.accelerator, _Slot).step = Step(trainer.args.device, list(micro_batches))


def end(trainer: Trainer) -> None:
    state.drop(trainer.accelerator, _Slot)


def of(trainer: Trainer) -> Step | None:
    """None outside `train`, and beside it: the prefetch thread's trainer shares this one's state."""
    return None if thread.is_background else state.part(trainer.accelerator, _Slot).step


def in_loss(trainer: Trainer) -> Step | None:
    """The step, if the training loop is waiting for a micro-batch's loss."""
    step = of(trainer)
    return step if step and step.is_in_loss else None


def stock_pass(trainer: Trainer, call: Callable[[], Result]) -> Result:
    """A call of the model's own code. It must not fail for the spare memory that other passes hold."""
    if (step := of(trainer)) is None or not trainer.model.training:  # evaluation's calls include the loss
        return call()
    if not torch.is_grad_enabled():
        return step.recovering(call, lambda: backward.without_broadcast(trainer.model_wrapped, call))
    if step.is_in_loss:
        step.before_own_backward()
    return call()


def may_spend(step: Step, assumptions: Assumptions, model: nn.Module, plan: Plan) -> bool:
    """Whether there is spare memory for this pass, and running out of it could be recovered from."""
    trainer, optimization = assumptions.trainer, assumptions.spec.spare_memory
    if optimization is None or step.has_given_up or not has_spare_memory(model):
        return False
    if reason := why_not_deferred(trainer) or _why_not_repeated(trainer, plan):
        notices.note(optimization.patch, f"updates use no spare memory, because {reason}")
        return False
    return assumptions.hold(optimization)


def has_spare_memory(model: nn.Module) -> bool:
    """Whether a pass that can be repeated would get some, or some is in use."""
    with memory.recoverable():
        return memory.is_spending() or headroom.spare_bytes(unwrap(model)) > 0


def why_not_deferred(trainer: Trainer) -> str | None:
    """Why the model's backward pass has to be the loss's own, if it does."""
    model = trainer.model_wrapped
    if isinstance(model, DistributedDataParallel) and model.static_graph:
        return "DDP's static_graph expects every backward pass to reach the weights"
    if wrapper_names(model) & {"DeepSpeedEngine", "FullyShardedDataParallel"}:
        return "DeepSpeed and FSDP 1 expect every backward pass to reach the weights"
    if vars(trainer.args).get("activation_offloading"):
        return "activation_offloading is on"
    return "apex runs the backward pass" if vars(trainer).get("use_apex") else None


def _why_not_repeated(trainer: Trainer, plan: Plan) -> str | None:
    model = trainer.model_wrapped
    if plan.is_sharded or trainer.is_fsdp_enabled:
        return "one rank of a sharded model could not repeat a pass that runs out of memory"
    if isinstance(model, DistributedDataParallel) and model.gradient_as_bucket_view:
        return "with gradient_as_bucket_view, a pass that runs out of memory could not be completed"
    if "layerwise" in str(trainer.args.optim).lower():
        return "the optimizer changes the weights during the backward pass"
    return None


def _weight_tables(model: nn.Module) -> list[backward.Table]:
    *wrappers, inner = outer = outer_modules(model)
    known = state.part(inner, structure.Structure, inner)  # the pass's own call has looked for changes
    beside = (child for wrapper in wrappers for child in wrapper.children() if child not in outer)
    others = (*outer, *(module for child in beside for module in child.modules()))  # such as a soft prompt
    return [*known.weight_tables, *(module._parameters for module in others)]
