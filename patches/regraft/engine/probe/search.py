"""Find the fastest way to score a model that agrees with its own forward pass on tiny batches."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar, cast

from regraft.core import notices
from regraft.core.changes import overriding_all
from regraft.engine.attention.dispatch import WINDOW_RULES
from regraft.engine.kernels import fusion
from regraft.engine.model import info
from regraft.engine.model.distributed import gathers_plain_weights, gathers_weights, max_of_ranks
from regraft.engine.model.wrappers import wrapper_names
from regraft.engine.probe import agreement, leaks, readings, tokenwise
from regraft.engine.probe.agreement import BALANCE, GRADIENT_ALLOWANCE, GRADIENTS, LOG_PROBS
from regraft.engine.probe.readings import ClassifierReader, Reader, Reading, TrainersHead
from regraft.engine.scoring import cost_model
from regraft.engine.scoring.plan import Plan
from regraft.upstream import peft

Finding = TypeVar("Finding")

_MOST_TOLERANCE = 0.2


class _Own:
    """The model's own readings of each tiny batch, made when first needed. Valid in one state of it."""

    def __init__(self, reader: Reader, first: Reading | None = None) -> None:
        self.reading = functools.cache(lambda draw: first if first and not draw else reader.own(draw))
        self.rounded_otherwise = functools.cache(reader.own_rounded_otherwise)


class Experiments:
    """Of a sharded model every verdict is the worst of all ranks', so that they take the same branches.

    Any other model may be probed by one rank alone, which must not wait for the rest.
    """

    def __init__(self, is_sharded: bool) -> None:
        self.failure, self._is_sharded = "another rank's probe failed", is_sharded

    def error(self, experiment: Callable[[], float]) -> float:
        """The experiment's result, or infinity if it raises."""
        try:
            error = experiment()
        except Exception as failure:  # an unknown model can fail in any way; a lower tier then serves
            self.failure, error = readings.describe(failure), math.inf
        return self.worst_of_ranks(error)

    def finding(self, experiment: Callable[[], Finding]) -> Finding | None:
        """What the experiment finds, unless that is nothing or it raises."""
        found: list[Finding] = []

        def keep() -> float:
            found.append(experiment())
            return 0.0 if found[0] else math.inf

        return None if self.error(keep) else found[0]

    def worst_of_ranks(self, error: float) -> float:
        return max_of_ranks(error) if self._is_sharded else error


class Search(Experiments):
    def __init__(self, reader: Reader, trainers_head: TrainersHead | None) -> None:
        super().__init__(reader.is_sharded)
        self.reader, self.head, self.tolerance = reader, trainers_head, math.inf
        self.limits: dict[str, float] = {}

    def run(self) -> Plan:
        """From the model's own code, to padded rows with the tiled LM head, to a packed and fused pass."""
        reader, head = self.reader, self.head
        plan = Plan("stock", info.read(reader.language_model), is_sharded=reader.is_sharded)
        if reason := _ruled_out(reader):
            return replace(plan, reason=reason)
        theirs = functools.cache(lambda draw: reader.by_trainer(cast(TrainersHead, head), draw))

        def calibrate() -> tuple[Plan, Reading]:
            if head:  # first, as in stock: ZeRO-3 must see TRL's head use its weight before a pass
                theirs(0)
            transform, vocabulary = reader.transform()
            cost_model.of(reader.model)  # an estimate that cannot be made must fail here
            return replace(plan, transform=transform, vocabulary=vocabulary), reader.own_steady()

        if (found := self.finding(calibrate)) is None:
            return replace(plan, reason=self.failure)
        own = _Own(reader, found[1])
        self._set_limits(own, plan.info.has_experts)
        if head and not self._agrees(theirs, own):
            return replace(plan, reason=f"the trainer's head differs from the model's: {self.failure}")
        # Untrimmed, the layers round as the model's own do, so the head alone is compared.
        plan = replace(found[0], tier="rows", tolerance=self.tolerance)
        trimmed = replace(plan, trims_columns=True)
        if self._is_exact and self._holds(trimmed, own):
            plan = trimmed
        elif not self._holds(plan, own):
            return replace(plan, tier="stock", reason=f"with the tiled head, {self.failure}")
        elif not self._is_exact and self._holds(trimmed, own):
            plan = trimmed
        may_draw = plan.info.has_experts and not (plan.info.has_dropout or plan.info.has_layerdrop)
        if may_draw and self.error(reader.routes_at_random) == 1:  # only stock's shapes give stock's draws
            return replace(plan, trims_columns=False, reason="its router draws random numbers in training")
        with nullcontext() if reader.is_sharded else readings.as_if_trained(reader.model):
            return self._pack(plan) or replace(plan, reason=self.failure)

    @property
    def _is_exact(self) -> bool:
        return self.tolerance == readings.FLOAT32_TOLERANCE

    def _set_limits(self, own: _Own, has_experts: bool) -> None:
        reader = self.reader
        self.tolerance = readings.tolerance(reader.language_model, reader.device, reader.has_autocast)
        self.limits = dict.fromkeys((LOG_PROBS, GRADIENTS, BALANCE), self.tolerance)
        if self.tolerance == readings.HALF_TOLERANCE:  # some models magnify rounding more than others
            noise = self.error(lambda: _largest_error(own.rounded_otherwise(0), own.reading(0))[0])
            self.tolerance = max(self.tolerance, min(2 * noise, _MOST_TOLERANCE))
            if has_experts:  # rounding sends tokens to other experts in some batches and not in others
                self.limits[GRADIENTS] *= 2
        else:
            self.limits[GRADIENTS] *= GRADIENT_ALLOWANCE

    def _pack(self, plan: Plan) -> Plan | None:
        adapters = peft.configs(self.reader.model)
        if any(config.is_prompt_learning for config in adapters):
            self.failure = "its adapter adds virtual tokens to each row"
            return None
        if any(map(peft.invocation_tokens, adapters)):
            self.failure = "its adapter starts at a place of its own in each row"
            return None
        plan, own = replace(plan, tier="packed"), _Own(self.reader)
        packed = None if plan.info.has_convolutions else self._with_window(plan, own)
        if not (packed := packed or self._with_recurrent_layers(plan, own)):
            if partly := self._with_padded_attention(plan, own):
                notices.note(fusion.TOPIC, "nothing is fused, because attention runs on padded rows")
            return partly
        if packed.info.max_packed_tokens < math.inf and (beyond := self._with_padded_attention(plan, own)):
            packed = replace(packed, tokenwise=beyond.tokenwise)
        trimmed = replace(packed, trims_last_layer=True)
        may_trim = len(info.decoder_layers(self.reader.language_model)) > 0 and self._holds(trimmed, own)
        return self._with_fused_layers(trimmed if may_trim else packed, own)

    def _with_padded_attention(self, plan: Plan, own: _Own) -> Plan | None:
        """Only the modules that treat each token by itself take packed tokens."""
        reader, plan = self.reader, replace(plan, pads_attention=True, reason=self.failure)
        if isinstance(reader, ClassifierReader):  # it has no padded pass but the model's own
            return None
        candidates = self.finding(lambda: tokenwise.candidates(reader, self.tolerance / 4)) or []
        for modules in candidates:
            tried = replace(plan, tokenwise=modules)
            leak = functools.partial(leaks.between_rows, reader, tried)
            if self._holds(tried, own) and self.error(leak) < self._least_leak(plan):
                return tried
        self.failure = plan.reason + ", and packing only its matmuls would change its results" * bool(
            candidates
        )
        return None

    def _with_recurrent_layers(self, plan: Plan, own: _Own) -> Plan | None:
        reader, failure = self.reader, self.failure
        if not (layers := self.finding(lambda: leaks.recurrent_layers(reader, self.tolerance / 4))):
            self.failure = self.failure if plan.info.has_convolutions else failure
            return None
        if self.error(lambda: leaks.from_padding(reader, rows=2)) >= self._least_leak(plan):
            self.failure = "the tokens in its padding change its results"
            return None
        lone = self.error(lambda: leaks.from_padding(reader, rows=1)) >= self._least_leak(plan)
        # In training such a layer can run a fused kernel, which treats padding in another way.
        training = [(reader.language_model.get_submodule(x.name), "training", True) for x in layers]
        plan = replace(plan, recurrent_layers=layers, lone_rows_see_padding=lone)
        with overriding_all(training):
            packed = self._with_window(plan, _Own(reader))
        if not (packed and self._holds(packed, own)):
            return None
        return packed if packed.positions != "padded" or self._holds_without_left_padding(packed) else None

    def _holds_without_left_padding(self, plan: Plan) -> bool:
        """Only then are a recurrent layer's input projections packed, and the tiny batch has such padding."""
        reader = self.reader
        batch = readings.tiny_batch(reader.language_model, reader.device, readings.RIGHT_PADDED_ROWS)

        def difference() -> float:
            self.failure = f"without left padding, {LOG_PROBS} would differ from the model's own"
            packed, padded = (reader.ours(one, batch) for one in (plan, replace(plan, tier="rows")))
            return readings.relative_error(packed.log_probs, padded.log_probs, agreement.LEAST_SPREAD)

        return self.error(difference) < self.tolerance

    def _with_window(self, plan: Plan, own: _Own) -> Plan | None:
        reader, packed, cause = self.reader, None, None
        if plan.info.sliding_window is not None:
            with readings.small_windows(reader.language_model):
                narrow = _Own(reader)
                for rule in WINDOW_RULES:
                    if packed := self._with_positions(replace(plan, window_of=rule), narrow):
                        break
            if packed is None or not self._holds(packed, own):
                limit = min(plan.info.sliding_window, plan.info.max_packed_tokens)
                plan = replace(plan, info=replace(plan.info, max_packed_tokens=limit))
                packed, cause = None, self.failure
        if (packed := packed or self._with_positions(plan, own)) is None:
            self.failure = f"when packed, {cause or self.failure}"
            return None
        if self.error(lambda: leaks.between_rows(reader, packed)) >= self._least_leak(plan):
            self.failure = "when packed, one row's tokens change another row's results"
            return None
        return packed

    def _with_positions(self, plan: Plan, own: _Own) -> Plan | None:
        plans = replace(plan, positions="padded"), replace(plan, positions="unpadded")
        padded, unpadded = (self.error(functools.partial(self._difference, one, own)) for one in plans)
        if min(padded, unpadded) >= (self.tolerance if self._is_exact else math.inf):
            return None
        # Half precision's tolerance could hide a weak dependence on position, so compare the two errors.
        noise = min(3 * min(padded, unpadded) + self.tolerance / 10, self.tolerance)
        better = plans[0] if padded < unpadded else plans[1]
        likeliest = replace(plan, positions="either") if max(padded, unpadded) < noise else better
        choices = dict.fromkeys((likeliest, plans[0]))  # then the model's own, should rounding have misled
        return next((choice for choice in choices if self._is_exact or self._holds(choice, own)), None)

    def _with_fused_layers(self, plan: Plan, own: _Own) -> Plan:
        reader = self.reader
        is_sharded = gathers_weights(reader.model)
        if is_sharded and not gathers_plain_weights(reader.model):
            notices.note(
                fusion.TOPIC, "nothing is fused, because FSDP1 or tensor parallelism shards the weights"
            )
            return plan
        everything = fusion.candidates(reader.language_model, reader.device, reader.own)

        def fusing(kinds: frozenset[str]) -> Plan:
            return replace(plan, fusion=replace(everything, kinds=kinds))

        kinds = everything.kinds
        if (
            is_sharded
            and fusion.LORA not in kinds
            and any(x.peft_type == "LORA" for x in peft.configs(reader.model))
        ):
            notices.note(fusion.TOPIC, "LoRA is not fused, because each factor is gathered in its own call")
        if not self._holds(fusing(kinds), own):
            kinds = frozenset()
            for kind in fusion.KINDS:  # the same number of tries on every rank
                if self._holds(fusing(more := kinds | (everything.kinds & {kind})), own):
                    kinds = more
                else:
                    notices.fallback(fusion.TOPIC, f"not fused: {kind}, because {self.failure}")
        timed = kinds & {fusion.ROPE} if is_sharded else kinds  # the others need whole weights
        for kind, hub_is_faster in fusion.hub_races(reader.language_model, fusing(timed).fusion).items():
            theirs = 0 < self.error(hub_is_faster) < math.inf
            kinds -= {kind} if theirs else set()
            way = "runs, because it is faster than" if theirs else "is replaced, as it is no faster than"
            notices.note(fusion.TOPIC, f"{kind}: the kernel from the Hub {way} regraft's")
        if kinds:
            notices.note(fusion.TOPIC, "fused: " + ", ".join(kind for kind in fusion.KINDS if kind in kinds))
        return fusing(kinds)

    def _least_leak(self, plan: Plan) -> float:
        """With the same shapes, only experts round in another way when other tokens change."""
        return self.tolerance / (1 if plan.info.has_experts else 50)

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
            excess = self.error(functools.partial(weigh, draw, with_noise))
            if self._is_exact or excess == math.inf or not self.worst_of_ranks(not settled):
                break
            doubted |= excess > 0.7
        return excess < 1

    def _difference(self, plan: Plan, own: _Own) -> float:
        error, quantity = _largest_error(self.reader.ours(plan), own.reading(0))
        self.failure = f"{quantity} would differ from the model's own"
        return error


def _largest_error(found: Reading, own: Reading) -> tuple[float, str]:
    errors = agreement.errors(found, own)
    return max((error / (GRADIENT_ALLOWANCE if of == GRADIENTS else 1), of) for of, error in errors.items())


def _ruled_out(reader: Reader) -> str | None:
    if reader.language_model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    wrappers = wrapper_names(reader.model)
    if "OptimizedModule" in wrappers or any(module._compiled_call_impl for module in reader.model.modules()):
        way_out = "Unset torch_compile, or leave out torch.compile"
        return f"the model is compiled, and packed shapes change at every step. {way_out}"
    if "DataParallel" in wrappers:
        return "DataParallel splits a batch by rows; launch one process per device"
    return None
