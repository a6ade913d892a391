"""A model's forward pass for transformers' `generate` loop, which keeps sampling and stopping to itself."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from regraft.core import state
from regraft.core.changes import overriding, overriding_all
from regraft.engine import devices, structure
from regraft.engine.attention import routing
from regraft.engine.generation import cpu_linears, cpu_sampling, obstacles, own_prefill, prefill
from regraft.engine.generation.fixed_cache import FixedCache
from regraft.engine.generation.live_cache import DecodingCache
from regraft.engine.generation.live_steps import LiveSteps
from regraft.engine.generation.prompts import Prompts
from regraft.engine.generation.replaying import History, ReplayedSteps
from regraft.engine.generation.stepping import Stepper
from regraft.engine.layers import fusion
from regraft.engine.probe import readings
from regraft.engine.scoring import passes
from regraft.engine.scoring.plan import Plan


class _Histories(dict[bool, History]):
    """By mode: dropout and LayerDrop make a model another one while it trains."""


def history_of(language_model: Any) -> History:
    return state.part(language_model, _Histories).setdefault(language_model.training, History())


class Decoder:
    """Prefills each distinct prompt once. Then replays a recorded step, or computes the rows that go on."""

    def __init__(
        self, language_model: Any, plan: Plan, prompts: Prompts, end_tokens: list[int], longest: int
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._model, self._plan, self._end_tokens, self._longest = language_model, plan, end_tokens, longest
        self._forward, self._prompts = language_model.forward, prompts
        self._uses_own_prefill = own_prefill.is_needed(plan, prompts)
        self._history = history_of(language_model)
        self._steps: LiveSteps | ReplayedSteps | None = None
        self._layers = ExitStack()
        self._watch: obstacles.Watch | None = None

    @contextmanager
    def installed(self, watches: bool) -> Iterator[None]:
        """With `watches`, the caller's code runs between two tokens, and may change the model there."""
        # `generate` checks its arguments against the signature.
        forward = functools.wraps(self._forward)(lambda input_ids, **_: self._logits(input_ids))
        with self._layers, overriding(self._model, "forward", forward):
            self._install_layers(watches)
            try:
                yield
            finally:
                self._close_steps()

    def _install_layers(self, watches: bool) -> None:
        known = structure.of(self._model)
        faster = cpu_linears.overrides(self._model) if self._plan.replaces_linears else []
        self._layers.enter_context(fusion.fused(self._model, self._plan.fusion, weights_rest=True))
        self._layers.enter_context(overriding_all(faster))
        self._watch = obstacles.Watch(known) if watches else None

    def _logits(self, input_ids: Tensor) -> CausalLMOutputWithPast:
        if self._watch is not None and self._watch.sees_a_change():
            self.counts["changes to the model while it generated"] += 1
            if isinstance(self._steps, ReplayedSteps):
                self._steps.stop_replaying()
            self._layers.close()
            self._install_layers(watches=True)
        logits = self._prefill() if self._steps is None else self._steps(input_ids)
        if isinstance(self._steps, LiveSteps):
            logits = cpu_sampling.marked(logits, self._steps.live_index)
        return CausalLMOutputWithPast(logits=logits)

    def _close_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            self.counts += steps.counts
        if isinstance(steps, ReplayedSteps):
            steps.close()

    def _prefill(self) -> Tensor:
        device, autocasts = self._prompts.ids.device, []
        compute = own_prefill.distinct_rows if self._uses_own_prefill else prefill.packed
        with self._model.get_output_embeddings().register_forward_pre_hook(
            lambda *_: autocasts.append(torch.is_autocast_enabled(device.type))
        ):
            start = compute(self._model, self._forward, self._plan, self._prompts)
        self._steps = self._steps_after(start, any(autocasts))
        self.counts["computed tokens"] += start.tokens
        return start.logits

    def _steps_after(self, start: prefill.Prefilled, autocasts: bool) -> LiveSteps | ReplayedSteps:
        plan, prompts, device = self._plan, self._prompts, start.places.device
        starts, attends = devices.upload(prompts.starts, device), bool(start.layers)
        kind = FixedCache if plan.replays else DecodingCache
        cache = kind(start.layers, start.places, starts, plan.window_of)
        # No reference to the decoder: without a cycle, the cache goes the moment that the steps do.
        mask = routing.carrier(self._model, cache, 1, device) if attends else None
        stepper = Stepper(self._forward, passes.quiet_options(self._model), mask, prompts.token_types, start)
        if isinstance(cache, DecodingCache):
            return LiveSteps(stepper, cache, prompts.starts.tolist(), self._end_tokens, plan.sharded, device)
        # The same kernels run on the same numbers, so far less differs than between two ways to compute.
        tolerance = readings.tolerance(self._model, device, autocasts) / 5
        return ReplayedSteps(
            stepper, cache, prompts.ids, self._end_tokens, self._longest, tolerance, self._history
        )
