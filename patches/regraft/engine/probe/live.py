"""The live check: at steps 1, 2, 4, 8 and so on, hold the plan to the model's own code on real rows.

It sees what the probe cannot: the present weights and settings, training mode and long rows.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import nn

from regraft.core import notices, state
from regraft.core.threads import thread
from regraft.engine.errors import Unsupported, is_out_of_memory, summarize
from regraft.engine.model import user_hooks
from regraft.engine.model.distributed import any_rank
from regraft.engine.model.settings import Settings
from regraft.engine.model.wrappers import adapter_state, find_language_model, unwrap, without_ddp
from regraft.engine.probe import planner, readings, samples
from regraft.engine.probe.agreement import GRADIENT_ALLOWANCE, LEAST_SPREAD
from regraft.engine.probe.planner import Demotion
from regraft.engine.probe.samples import Reading
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.classifier import PooledBatch
from regraft.engine.scoring.plan import Plan

TOPIC = "live-check"

# A check takes whole rows if they may show something new. Otherwise its tokens grow with the steps.
_TOKENS_A_STEP, _SHARE_A_STEP = 48, 1 / 32
_WIDER = 2  # a batch that is this many times as wide as the last one checked whole is checked whole too
_EXPERTS_TOLERANCE = 0.02  # rounding can send a token to another expert
_NOISE_ALLOWANCE = 4
_MOST_NOISE = 0.02, 0.5  # in float32, and in half precision or with experts. More is no rounding


class Progress(Protocol):
    """A trainer's state. Each call of `train` makes a new one."""

    global_step: int


@dataclass
class _History:
    """Of one role of a model, in one run."""

    run: Progress
    step: int = -1  # the trainer's, when last seen
    steps: int = 0  # seen so far
    # As they were when whole rows were last checked.
    width: int = 0
    settings: Settings | None = None


class _Histories(dict[tuple[str, bool, bool, str], _History]):
    """By role: the purpose, with gradients or not, training or not, and the adapter."""


def check(model: nn.Module, plan: Plan, batch: Batch, run: Progress, purpose: str = "scoring") -> Plan:
    """The plan to use. After a mismatch it is a slower one, from now on, or this raises Unsupported.

    If the model is sharded, all ranks call this.
    """
    if thread.is_background:  # there it would reset the generator that training draws from
        return plan
    language_model, model = unwrap(model), without_ddp(model)
    histories = state.part(language_model, _Histories)
    role = purpose, torch.is_grad_enabled(), language_model.training, adapter_state(model)
    if role not in histories or histories[role].run is not run:
        histories[role] = _History(run)
    past = histories[role]
    is_due = past.step != run.global_step and (past.steps + 1).bit_count() == 1
    past.step, past.steps = run.global_step, past.steps + (past.step != run.global_step)
    is_wider = batch.width > _WIDER * past.width
    if not (is_due or (is_wider and not plan.is_sharded)):  # other ranks' batches may be no wider
        return plan
    is_new = past.settings is None or not past.settings.is_current()
    # A sharded model's backward pass would reduce gradients.
    gradients = is_new and torch.is_grad_enabled() and not plan.is_sharded
    budget = min(past.steps * min(_TOKENS_A_STEP, _SHARE_A_STEP * batch.stock_size), batch.stock_size)
    budgets = [budget]
    if is_wider or is_new:
        past.width, past.settings = batch.width, Settings(language_model)
        is_lone = len(batch.input_ids) == 1 and not (plan.is_sharded or batch.media)
        budgets = [batch.stock_size, *budgets[:is_lone]]  # one row alone shows no mixing
    for most_tokens in budgets:
        try:
            found = _compare(model, plan, batch, most_tokens, gradients)
        except _Unknown as reason:
            notices.count(TOPIC, "unknown")
            notices.warn(TOPIC, f"a comparison with the model's own code could not be made, because {reason}")
            return plan
        if found:
            found = replace(found, reason=f"at step {run.global_step + 1} {found.reason}")
            notices.count(TOPIC, "differed")
            notices.note(TOPIC, found.reason)
            return planner.demote(model, plan, found)
    notices.count(TOPIC, "agreed")
    notices.note(TOPIC, "the fast path has been compared with the model's own code on real rows")
    return plan


def _compare(
    model: nn.Module, plan: Plan, batch: Batch, most_tokens: float, gradients: bool
) -> Demotion | None:
    try:
        return _Trial(model, plan, samples.take(model, batch, most_tokens), gradients).run()
    except _Unknown as failure:
        if not is_out_of_memory(failure.__cause__) or batch.media:
            raise
    # Outside the handler, whose traceback holds the tensors.
    return _Trial(
        model, plan, samples.take(model, batch, min(most_tokens / 4, _TOKENS_A_STEP)), gradients
    ).run()


def is_doubted(model: nn.Module) -> bool:
    """Whether a check has ruled packing out, or none has yet seen the layers that no library wrote."""
    language_model = find_language_model(model)
    if language_model is None or planner.is_demoted(language_model):
        return True
    roles = state.part(language_model, _Histories)
    is_seen = any(training == language_model.training for _, _, training, _ in roles)
    return not is_seen and bool(user_hooks.custom_forwards(language_model))


class _Unknown(Exception):
    """Neither side can be blamed."""


class _Trial:
    def __init__(self, model: nn.Module, plan: Plan, rows: Batch, gradients: bool) -> None:
        self._model, self._plan, self._rows, self._gradients = model, plan, rows, gradients
        self._limit = max(plan.tolerance, _EXPERTS_TOLERANCE * plan.info.has_experts)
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
            self._stop_without_memory(failure)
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
            self._stop_without_memory(failure)
            reason = str(failure) if isinstance(failure, Unsupported) else summarize(failure)
            errors = {f"its fast path fails ({reason})": math.inf}
        if not self._on_any_rank(max(errors.values()) >= 1):
            return None
        if self._noise is None:  # some models magnify rounding, and that costs a pass to learn
            self._noise = self._errors(self._own_reading(nudged=True))
        most = max(
            1, _MOST_NOISE[self._limit >= readings.HALF_TOLERANCE or plan.info.has_experts] / self._limit
        )
        allowed = {what: min(max(1, _NOISE_ALLOWANCE * noise), most) for what, noise in self._noise.items()}
        excess = {what: error / allowed.get(what, 1) for what, error in errors.items()}
        # Wrong values make every gradient wrong, so a gradient is named only if it alone is.
        first, worst = next(iter(excess)), max(excess, key=excess.__getitem__)
        if not self._on_any_rank(excess[worst] >= 1):
            return None
        return first if excess[first] >= 1 else worst if excess[worst] >= 1 else "another rank's rows differ"

    def _errors(self, found: Reading) -> dict[str, float]:
        """Each as a share of its limit, by what to say if it is over."""
        own, limit = self._own, self._limit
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
                limit * GRADIENT_ALLOWANCE
            )
        return errors

    def _stop_without_memory(self, failure: Exception) -> None:
        """Sharded, the other ranks wait in a layer, and stock's larger pass would have failed too."""
        if is_out_of_memory(failure):
            if self._plan.is_sharded:
                raise failure
            raise _Unknown(summarize(failure)) from failure

    def _on_any_rank(self, flag: bool) -> bool:
        return any_rank(flag) if self._plan.is_sharded else flag
