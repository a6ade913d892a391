"""Find the fastest way to score a model that agrees with its own forward pass on tiny batches."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core import notices
from regraft.core.changes import overriding_all
from regraft.engine import models, ranks, traits
from regraft.engine.attention import windows
from regraft.engine.layers import fusion
from regraft.engine.probe import agreement, leaks, readings
from regraft.engine.probe.agreement import BALANCE, GRADIENTS, LOG_PROBS
from regraft.engine.probe.readings import Reader, Reading
from regraft.engine.scoring import costs
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan
from regraft.upstream import peft


@dataclass(frozen=True)
class CallersHead:
    """The caller's own way to score a batch, where that is not through the model's logits."""

    score: Callable[[nn.Module, Batch], tuple[Tensor, Tensor | None]]  # [rows, width - 1], balancing loss
    temperature: float


_MOST_TOLERANCE = 0.2
_GRADIENT_ALLOWANCE = 3  # gradients gather more rounding than values


class _Own:
    """The model's own readings of each tiny batch, made when first needed. Valid in one state of it."""

    def __init__(self, reader: Reader, first: Reading | None = None) -> None:
        self.reading = functools.cache(lambda draw: first if first and not draw else reader.own(draw))
        self.rounded_otherwise = functools.cache(reader.own_rounded_otherwise)


class Search:
    """Of a sharded model every verdict is the worst of all ranks', so they take the same branches.

    Any other may be called by one rank alone, which must not wait for the rest.
    """

    reads = Reader

    def __init__(self, model: nn.Module, device: torch.device, aux_loss: bool, head: CallersHead | None):
        self.sharded, self.head = models.is_sharded(model), head
        # A sharded model's backward pass would reduce gradients, so there only values are compared.
        gradients = torch.is_grad_enabled() and not self.sharded
        self.reader = self.reads(model, device, gradients, aux_loss, head.temperature if head else 1.0)
        self.tolerance = math.inf
        self.limits: dict[str, float] = {}
        self.failure = ""

    def run(self) -> Plan:
        reader = self.reader
        plan = Plan("stock", traits.read(reader.language_model), sharded=self.sharded)
        if reason := _ruled_out(reader.model, reader.language_model):
            return replace(plan, reason=reason)
        found: dict[str, Any] = {}
        theirs = functools.cache(self._head_reading)

        def calibrate() -> float:
            if self.head:  # first, as in stock: ZeRO-3 must see TRL's head borrow its weight before a pass
                theirs(0)
            found["transform"], found["vocabulary"] = reader.transform()
            found["own"] = reader.steady()
            costs.of(reader.model)
            self.tolerance = readings.tolerance(reader.language_model, reader.device, reader.autocasts)
            return 0.0

        if self._worst(calibrate):
            return replace(plan, reason=self.failure or "another rank's probe failed")
        own = _Own(reader, found.pop("own"))
        self._set_limits(own, plan.traits.has_experts)
        if self.head and not self._agrees(theirs, own):
            reason = f"the trainer's head differs from the model's: {self.failure}"
            return replace(plan, reason=reason)
        # Untrimmed, the layers round as the model's own do, so the head alone is compared.
        plan = replace(plan, tier="rows", tolerance=self.tolerance, **found)
        trimmed = replace(plan, trims_columns=True)
        if self._is_exact and self._holds(trimmed, own):
            plan = trimmed
        elif not self._holds(plan, own):
            return replace(plan, tier="stock", reason=f"with the tiled head, {self.failure}")
        elif not self._is_exact and self._holds(trimmed, own):
            plan = trimmed
        with nullcontext() if self.sharded else readings.as_if_trained(reader.model):
            return self._pack(plan) or replace(plan, reason=self.failure)

    @property
    def _is_exact(self) -> bool:
        return self.tolerance == readings.FLOAT32_TOLERANCE

    def _set_limits(self, own: _Own, has_experts: bool) -> None:
        self.limits = dict.fromkeys((LOG_PROBS, GRADIENTS, BALANCE), self.tolerance)
        if self.tolerance == readings.HALF_TOLERANCE:  # some models magnify rounding more than others
            noise = self._worst(lambda: _largest_error(own.rounded_otherwise(0), own.reading(0))[0])
            self.tolerance = max(self.tolerance, min(2 * noise, _MOST_TOLERANCE))
            if has_experts:  # rounding sends tokens to other experts in some batches and not in others
                self.limits[GRADIENTS] *= 2
        else:
            self.limits[GRADIENTS] *= _GRADIENT_ALLOWANCE

    def _pack(self, plan: Plan) -> Plan | None:
        reader = self.reader
        adapters = peft.configs(reader.model)
        if any(config.is_prompt_learning for config in adapters):
            self.failure = "its adapter adds virtual tokens to each row"
            return None
        if any(map(peft.invocation_tokens, adapters)):
            self.failure = "its adapter starts at a place of its own in each row"
            return None
        plan, own = replace(plan, tier="packed"), _Own(reader)
        packed = None if plan.traits.has_convolutions else self._packed(plan, own)
        packed = packed or self._with_mixers(plan, own)
        return packed and self._with_shortcuts(packed, own)

    def _with_mixers(self, plan: Plan, own: _Own) -> Plan | None:
        reader, failure = self.reader, self.failure

        def find() -> float:
            nonlocal plan
            plan = replace(plan, mixers=leaks.mixers(reader, self.tolerance / 4))
            return 0.0 if plan.mixers else math.inf

        if self._worst(find):
            self.failure = self.failure if plan.traits.has_convolutions else failure
            return None
        unseen = self._least_leak(plan)
        if self._worst(lambda: leaks.from_padding(reader, rows=2)) >= unseen:
            self.failure = "the tokens in its padding change its results"
            return None
        lone = self._worst(lambda: leaks.from_padding(reader, rows=1)) >= unseen
        # In training a mixer can run a fused kernel, which treats padding in another way.
        mixers = (reader.language_model.get_submodule(mixer.name) for mixer in plan.mixers)
        with overriding_all([(mixer, "training", True) for mixer in mixers]):
            packed = self._packed(replace(plan, lone_rows_see_padding=lone), _Own(reader))
        return packed if packed and self._holds(packed, own) else None

    def _packed(self, plan: Plan, own: _Own) -> Plan | None:
        reader, packed = self.reader, None
        if plan.traits.window is not None:
            with readings.small_windows(reader.language_model):
                narrow = _Own(reader)
                for rule in windows.RULES:
                    if packed := self._with_positions(replace(plan, window_of=rule), narrow):
                        break
            if packed is None or not self._holds(packed, own):
                limit = min(plan.traits.window, plan.traits.packs_up_to)
                packed, plan = None, replace(plan, traits=replace(plan.traits, packs_up_to=limit))
        packed = packed or self._with_positions(plan, own)
        if packed is None:
            self.failure = f"when packed, {self.failure}"
            return None
        if self._worst(lambda: leaks.between_rows(reader, packed)) >= self._least_leak(plan):
            self.failure = "when packed, one row's tokens change another row's results"
            return None
        return packed

    def _least_leak(self, plan: Plan) -> float:
        """With the same shapes, only experts round in another way when other tokens change."""
        return self.tolerance / (1 if plan.traits.has_experts else 50)

    def _with_shortcuts(self, plan: Plan, own: _Own) -> Plan:
        trimmed = replace(plan, trims_last_layer=True)
        if len(traits.layers(self.reader.language_model)) > 0 and self._holds(trimmed, own):
            plan = trimmed
        return self._with_fused_layers(plan, own)

    def _with_fused_layers(self, plan: Plan, own: _Own) -> Plan:
        reader = self.reader
        # Sharding gathers weights in the calls of the submodules that a fused layer goes around.
        if models.gathers_weights(reader.model):
            notices.note(fusion.TOPIC, "nothing is fused, because the weights are sharded")
            return plan
        if models.recomputed_from_outside(reader.language_model):
            notices.note(fusion.TOPIC, "nothing is fused, because torch's own wrapper checkpoints the layers")
            return plan
        everything = fusion.candidates(reader.language_model, reader.device, reader.own)

        def fusing(kinds: frozenset[str]) -> Plan:
            return replace(plan, fusion=replace(everything, kinds=kinds))

        kinds = everything.kinds
        if not self._holds(fusing(kinds), own):
            kinds = frozenset()
            for kind in fusion.KINDS:  # the same number of tries on every rank
                if self._holds(fusing(more := kinds | (everything.kinds & {kind})), own):
                    kinds = more
                else:
                    notices.fallback(fusion.TOPIC, f"not fused: {kind}, because {self.failure}")
        for kind, hub_is_faster in fusion.hub_rivals(reader.language_model, fusing(kinds).fusion).items():
            theirs = 0 < self._worst(hub_is_faster) < math.inf
            kinds -= {kind} if theirs else set()
            way = "runs, because it is faster than" if theirs else "is replaced, as it is no faster than"
            notices.note(fusion.TOPIC, f"{kind}: the kernel from the Hub {way} regraft's")
        if kinds:
            notices.note(fusion.TOPIC, "fused: " + ", ".join(kind for kind in fusion.KINDS if kind in kinds))
        return fusing(kinds)

    def _with_positions(self, plan: Plan, own: _Own) -> Plan | None:
        padded, unpadded = (
            self._error(replace(plan, positions=positions), own) for positions in ("padded", "unpadded")
        )
        if min(padded, unpadded) >= (self.tolerance if self._is_exact else math.inf):
            return None
        # Half precision's tolerance could hide a weak dependence on position, so compare the two errors.
        noise = min(3 * min(padded, unpadded) + self.tolerance / 10, self.tolerance)
        better = "padded" if padded < unpadded else "unpadded"
        likeliest = "either" if max(padded, unpadded) < noise else better
        # Then the model's own positions, should one batch's rounding have misled.
        choices: dict[Any, None] = dict.fromkeys((likeliest, "padded"))
        plans = (replace(plan, positions=choice) for choice in choices)
        return next((plan for plan in plans if self._is_exact or self._holds(plan, own)), None)

    def _head_reading(self, draw: int) -> Reading:
        assert self.head is not None
        with torch.no_grad():
            log_probs, aux_loss = self.head.score(self.reader.model, self.reader.drawn(draw))
        scored = self.reader.batch.scored[:, 1:]
        return Reading(log_probs[:, -scored.shape[1] :].to(scored.device)[scored], None, aux_loss)

    def _holds(self, plan: Plan, own: _Own) -> bool:
        return self._agrees(lambda draw: self.reader.ours(plan, self.reader.drawn(draw)), own)

    def _agrees(self, read: Callable[[int], Reading], own: _Own) -> bool:
        """One batch decides in float32. Otherwise more are read until rounding can be told from a fault."""
        evidence, settled = agreement.Evidence(self.limits), True

        def weigh(draw: int, with_noise: bool) -> float:
            nonlocal settled
            evidence.add(read(draw), own.reading(draw))
            if with_noise:
                evidence.add_noise(own.rounded_otherwise(draw), own.reading(draw))
            verdict = evidence.verdict()
            self.failure, settled = f"{verdict.quantity} would differ from the model's own", verdict.settled
            return verdict.excess

        excess, doubted = math.inf, False
        for draw in range(agreement.MOST_BATCHES):
            # The first batch's noise is known already. That of the others costs a pass.
            with_noise = self.tolerance >= readings.HALF_TOLERANCE and (doubted or not draw)
            excess = self._worst(functools.partial(weigh, draw, with_noise))
            if self._is_exact or excess == math.inf or not self._worst_of_ranks(not settled):
                break
            doubted |= excess > 0.7
        return excess < 1

    def _error(self, plan: Plan, own: _Own) -> float:
        def compare() -> float:
            error, quantity = _largest_error(self.reader.ours(plan), own.reading(0))
            self.failure = f"{quantity} would differ from the model's own"
            return error

        return self._worst(compare)

    def _worst(self, experiment: Callable[[], float]) -> float:
        try:
            error = experiment()
        except Exception as failure:  # an unknown model can fail in any way; a lower tier then serves
            self.failure, error = readings.describe(failure), math.inf
        return self._worst_of_ranks(error)

    def _worst_of_ranks(self, error: float) -> float:
        return ranks.largest(error) if self.sharded else error


def _largest_error(found: Reading, own: Reading) -> tuple[float, str]:
    errors = agreement.errors(found, own)
    return max((error / (_GRADIENT_ALLOWANCE if of == GRADIENTS else 1), of) for of, error in errors.items())


def _ruled_out(model: nn.Module, language_model: Any) -> str | None:
    if language_model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    wrappers = models.wrappers(model)
    if "OptimizedModule" in wrappers or any(getattr(m, "_compiled_call_impl", None) for m in model.modules()):
        return (
            "the model is compiled, and packed shapes change at every step. "
            "Unset torch_compile, or leave out torch.compile"
        )
    if "DataParallel" in wrappers:
        return "DataParallel splits a batch by rows; launch one process per device"
    return None
