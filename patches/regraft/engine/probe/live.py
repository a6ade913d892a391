"""The live check: at steps 1, 2, 4, 8 and so on, hold the plan to the model's own code on real rows.

It sees what the probe cannot: the present weights and settings, training mode and long rows.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn

from regraft.core import notices, state
from regraft.core.threads import thread
from regraft.engine.errors import Unsupported, summarize
from regraft.engine.model import user_hooks
from regraft.engine.model.distributed import any_rank
from regraft.engine.model.wrappers import adapter_state, find_language_model, unwrap, without_ddp
from regraft.engine.probe import planner, readings, samples
from regraft.engine.probe.agreement import LEAST_SPREAD
from regraft.engine.probe.planner import Demotion
from regraft.engine.probe.samples import Reading
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.classifier import PooledBatch
from regraft.engine.scoring.plan import Plan

TOPIC = "live-check"

# The first check takes whole rows. A later one's tokens grow with the steps that have paid for it.
_TOKENS_A_STEP, _SHARE_A_STEP = 48, 1 / 32
_LAST_WITH_GRADIENTS = 4  # by then the weights have moved, so a fault shows in the values
_GRADIENT_ALLOWANCE = 3  # gradients gather more rounding than values
_EXPERTS_TOLERANCE = 0.02  # rounding can send a token to another expert
_NOISE_ALLOWANCE = 4


@dataclass
class _Clock:
    step: int = -1  # the trainer's, when last seen
    steps: int = 0  # seen so far


class _Clocks(dict[tuple[bool, bool, str], _Clock]):
    """One for each role of a model: with gradients or not, training or not, and by its adapter."""


def check(model: nn.Module, plan: Plan, batch: Batch, step: int) -> Plan:
    """The plan to use. After a mismatch it is a slower one, from now on, or this raises Unsupported.

    If the model is sharded, all ranks call this.
    """
    language_model, model = unwrap(model), without_ddp(model)
    role = torch.is_grad_enabled(), language_model.training, adapter_state(model)
    clock = state.part(language_model, _Clocks).setdefault(role, _Clock())
    if clock.step == step or thread.is_background:  # there it would reset the generator that training uses
        return plan
    clock.step, clock.steps = step, clock.steps + 1
    if clock.steps.bit_count() != 1:
        return plan
    # A sharded model's backward pass would reduce gradients.
    gradients = torch.is_grad_enabled() and not plan.is_sharded and clock.steps <= _LAST_WITH_GRADIENTS
    budget = clock.steps * min(_TOKENS_A_STEP, _SHARE_A_STEP * batch.stock_size)
    budget = batch.stock_size if clock.steps == 1 else min(budget, batch.stock_size)
    for most_tokens in (budget, min(budget / 4, _TOKENS_A_STEP)):
        trial = _Trial(model, plan, samples.take(model, batch, most_tokens), gradients)
        try:
            found = trial.run()
        except _Unknown as failure:
            unknown = str(failure)
            if isinstance(failure.__cause__, torch.OutOfMemoryError) and not (plan.is_sharded or batch.media):
                continue
            break
        if found is None:
            notices.count(TOPIC, "agreed")
            notices.note(TOPIC, "the fast path has been compared with the model's own code on real rows")
            return plan
        found = replace(found, reason=f"at step {step + 1} {found.reason}")
        notices.count(TOPIC, "differed")
        notices.note(TOPIC, found.reason)
        return planner.demote(model, plan, found)
    notices.count(TOPIC, "unknown")
    notices.warn(TOPIC, f"a comparison with the model's own code could not be made, because {unknown}")
    return plan


def is_doubted(model: nn.Module) -> bool:
    """Whether a check has ruled packing out, or none has yet seen the layers that no library wrote."""
    language_model = find_language_model(model)
    if language_model is None or planner.is_demoted(language_model):
        return True
    clocks = state.part(language_model, _Clocks)
    is_seen = any(training == language_model.training for _, training, _ in clocks)
    return not is_seen and bool(user_hooks.custom_forwards(language_model))


class _Unknown(Exception):
    """Neither side can be blamed."""


class _Trial:
    def __init__(self, model: nn.Module, plan: Plan, rows: Batch, gradients: bool) -> None:
        self._model, self._plan, self._rows, self._gradients = model, plan, rows, gradients
        self._noise: dict[str, float] | None = None

    def run(self) -> Demotion | None:
        """The mildest demotion under which the plan agrees, or None if it needs none."""
        self._own = self._own_reading()
        if self._on_any_rank(self._own.draws and not self._plan.info.has_layerdrop):
            reason = "the live check found that the model draws random numbers in its layers"
            return None if planner.is_demoted(self._model) else Demotion(self._without_packing, reason)
        if (difference := self._difference(self._plan)) is None:
            return None
        reason = f"the live check found that {difference}"
        for demotion in (Demotion("unfused", reason), Demotion(self._without_packing, reason)):
            if demotion.to != "stock" and self._difference(demotion.apply(self._plan)) is None:
                return demotion
        return Demotion("stock", reason)

    @property
    def _without_packing(self) -> Literal["rows", "stock"]:
        return "stock" if isinstance(self._rows, PooledBatch) else "rows"

    def _own_reading(self, nudged: bool = False) -> Reading:
        try:
            reading = samples.read(self._model, self._rows, None, self._gradients, nudged)
        except Exception as failure:  # no check may end a run that stock completes
            self._on_any_rank(True)
            raise _Unknown(summarize(failure)) from failure
        if self._on_any_rank(not torch.cat([reading.values, *reading.gradients.values()]).isfinite().all()):
            raise _Unknown("the model's own results are not finite, or failed on another rank")
        return reading

    def _difference(self, plan: Plan) -> str | None:
        try:
            errors = self._errors(samples.read(self._model, self._rows, plan, self._gradients))
        except notices.RegraftError:
            raise
        except Exception as failure:
            if isinstance(failure, torch.OutOfMemoryError) and not plan.is_sharded:
                raise _Unknown(summarize(failure)) from failure
            reason = str(failure) if isinstance(failure, Unsupported) else summarize(failure)
            errors = {f"its fast path fails ({reason})": math.inf}
        if not self._on_any_rank(max(errors.values()) >= 1):
            return None
        if self._noise is None:  # some models magnify rounding, and that costs a pass to learn
            self._noise = self._errors(self._own_reading(nudged=True))
        excess = {what: x / max(1, _NOISE_ALLOWANCE * self._noise.get(what, 0)) for what, x in errors.items()}
        # Wrong values make every gradient wrong, so a gradient is named only if it alone is.
        first, worst = next(iter(excess)), max(excess, key=excess.__getitem__)
        if not self._on_any_rank(excess[worst] >= 1):
            return None
        return first if excess[first] >= 1 else worst if excess[worst] >= 1 else "another rank's rows differ"

    def _errors(self, found: Reading) -> dict[str, float]:
        """Each as a share of its limit, by what to say if it is over."""
        own, limit = self._own, max(self._plan.tolerance, _EXPERTS_TOLERANCE * self._plan.info.has_experts)
        is_half = limit >= readings.HALF_TOLERANCE
        if isinstance(self._rows, PooledBatch):  # a few scores have no spread to speak of
            what, spread = "scores", max(1.0, float(own.values.abs().mean()))
        else:
            what, spread = "log-probs", 1.0 if is_half else LEAST_SPREAD
        error = readings.relative_error(found.values, own.values, spread) if len(own.values) else 0.0
        errors = {f"its {what} differ from the model's own": error / limit}
        # A gradient that is tiny beside the others may be all rounding, as that of the keys' bias is.
        least = (0.1 if is_half else 0.01) * math.hypot(*(float(x.norm()) for x in own.gradients.values()))
        for name, wanted in own.gradients.items():
            distance = float((found.gradients[name] - wanted).norm().nan_to_num(math.inf, math.inf))
            error = distance / max(float(wanted.norm()), least, torch.finfo().tiny)
            errors[f"the gradient of {name} differs from the model's own"] = error / (
                limit * _GRADIENT_ALLOWANCE
            )
        return errors

    def _on_any_rank(self, flag: bool) -> bool:
        return any_rank(flag) if self._plan.is_sharded else flag
