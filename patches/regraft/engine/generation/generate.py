"""`model.generate` with the same arguments and the same result. Its loop keeps sampling and stopping."""

import copy
import functools
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from regraft.core.changes import overriding, overriding_all
from regraft.engine import memory
from regraft.engine.device import autocasts, kernels_of
from regraft.engine.generation import turns
from regraft.engine.generation.decode import DecodeLoop, history_of
from regraft.engine.generation.kv_cache import KVCache
from regraft.engine.generation.latents import Latents
from regraft.engine.generation.prefill import Prompts, Runner, prefill
from regraft.engine.generation.step import DecodeStep
from regraft.engine.isolation import draw_detector
from regraft.engine.kernels import fusion
from regraft.engine.kernels.decode_layers import DecodeLayers
from regraft.engine.memory import Budget
from regraft.engine.model import structure
from regraft.engine.model.protocols import Inputs, LanguageModel, Output
from regraft.engine.model.wrappers import unwrap
from regraft.engine.packing.images import MEDIA_INPUTS
from regraft.engine.probe import images as image_probe
from regraft.engine.probe import planner, readings
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan

# Keys of the report.
CONTINUED, PREFILLED_AGAIN = "turns that kept their KV cache", "turns that were prefilled again"
_SUMMED = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Episode:
    """Calls of `generate` whose rows go on from the call before. Close it to free the KV cache."""

    def __init__(self) -> None:
        self.turns = 0
        self.decoder: _Decoder | None = None

    @property
    def nbytes(self) -> int:
        return self.decoder.nbytes if self.decoder else 0

    def close(self) -> None:
        """A later call then starts with a prefill."""
        decoder, self.decoder = self.decoder, None
        if decoder:
            decoder.close()


@torch.no_grad()
def generate(
    model: nn.Module, plan: Plan, inputs: Inputs, episode: Episode | None = None
) -> tuple[Tensor, Counter[str]]:
    """The result of `model.generate(**inputs)`, [rows, columns], and counts of what was computed for it."""
    work, device = functools.partial(_generate, model, plan, inputs, episode), inputs["input_ids"].device
    if _runs_callers_code(inputs) or plan.is_sharded:  # neither that code nor one rank can start again
        return work(Budget(device))
    return memory.spending(device, "sampling", work)


def _generate(
    model: nn.Module, plan: Plan, inputs: Inputs, episode: Episode | None, budget: Budget
) -> tuple[Tensor, Counter[str]]:
    language_model, owner = unwrap(model), episode or Episode()
    try:
        prompts = Prompts(language_model, inputs)
        if not (owner.decoder and owner.decoder.continues(model, plan, prompts, inputs)):
            owner.close()
        counts = Counter([CONTINUED if owner.decoder else PREFILLED_AGAIN] if owner.turns else [])
        owner.decoder = owner.decoder or _Decoder(language_model, plan, budget.device, episode is not None)
        result, computed = owner.decoder.generate(model, prompts, inputs, budget)
    except BaseException:
        owner.close()
        raise
    owner.turns += 1
    if episode is None:
        owner.close()
    return result, counts + computed


def _runs_callers_code(inputs: Inputs) -> bool:
    """It runs between two tokens, and may change the model there."""
    return bool(inputs.get("logits_processor") or inputs.get("stopping_criteria"))


class _Decoder:
    """Takes the place of the model's `forward`: its first call in a turn prefills, and the others decode."""

    def __init__(self, model: LanguageModel, plan: Plan, device: torch.device, has_turns: bool) -> None:
        self._runner, self._has_turns = Runner(model, model.forward, plan, Latents(model)), has_turns
        self._device, self._installed = device, ExitStack()
        self._loop: DecodeLoop | None = None
        self._turn: turns.Turn | None = None
        self._left: tuple[turns.Transcripts, _ModelState] | None = None  # by the last turn
        self._make_layers()

    @property
    def nbytes(self) -> int:
        if not self._loop:
            return 0
        step = self._loop.step
        return step.cache.nbytes + (step.recurrent.nbytes if step.recurrent else 0)

    def continues(self, model: nn.Module, plan: Plan, prompts: Prompts, inputs: Inputs) -> bool:
        """Whether the next turn can go on from the last one. If so, it will."""
        own, device = self._runner, prompts.ids.device
        is_same = (unwrap(model), plan) == (own.model, replace(own.plan, media=None))
        if not (is_same and self._loop and self._left and self._left[1].holds(device)):
            return False
        if plan.lone_rows_see_padding and len(prompts.starts) == 1 and prompts.starts[0]:
            return False
        self._turn, media = turns.match(self._loop.step, self._left[0], prompts), None
        if self._turn and self._turn.shows_images:
            given = {name: inputs[name] for name in MEDIA_INPUTS if inputs.get(name) is not None}
            batch = Batch(prompts.ids, prompts.mask, prompts.mask, given)
            if self._turn.layout:
                media = image_probe.prepare(model, planner.plan_for(model, device), batch)[0].media
            if media is None:
                return False
        self._runner = own._replace(plan=replace(plan, media=media))
        return self._turn is not None

    def generate(
        self, model: nn.Module, prompts: Prompts, inputs: Inputs, budget: Budget
    ) -> tuple[Tensor, Counter[str]]:
        language_model, config = self._runner.model, copy.deepcopy(inputs["generation_config"])
        config.use_cache, config.cache_implementation = False, None
        self._prompts, self._budget, self._counts = prompts, budget, Counter[str]()
        self._watches = _runs_callers_code(inputs) and not self._runner.plan.is_sharded
        self._left, self._has_started, self._is_spoilt = None, False, False
        # The prefill has the images and token types. Given them, the loop would encode every row's.
        text = {name: value for name, value in inputs.items() if name not in MEDIA_INPUTS}
        criteria = [*(inputs.get("stopping_criteria") or ()), self._sampled]
        # `generate` checks its arguments against the signature.
        forward = functools.wraps(self._runner.forward)(lambda input_ids, **_: self._next_logits(input_ids))
        with self._installed, overriding(language_model, "forward", forward):
            self._install_layers()
            changed = {"generation_config": config, "stopping_criteria": criteria}
            result = cast(GenerationMixin, model).generate(**text | changed)
        loop = cast(DecodeLoop, self._loop)
        loop.end()
        self._counts += loop.counts
        loop.counts.clear()
        if self._has_turns and loop.has_stepped and not self._is_spoilt:
            transcripts = turns.Transcripts.of(loop.step.cache, self._names, prompts, result)
            self._left = transcripts, _ModelState(language_model, prompts.ids.device)
        return result, self._counts

    def close(self) -> None:
        loop, self._loop, self._left = self._loop, None, None  # the KV cache goes with it
        if loop is not None:
            loop.close()

    def _make_layers(self) -> None:
        """A graph reads the copies of weights that these hold, so they serve every turn."""
        model, _, plan, latents = self._runner
        linears = kernels_of(self._device).decode_linears
        faster = linears(model) if linears and plan.replaces_linears else []
        self._layers = fusion.for_decoding(model, plan.fusion) + faster + latents.overrides
        self._step_layers = DecodeLayers(model, plan.fusion) if plan.fuses_decoding else None

    def _decode(self, **inputs: object) -> Output:
        with self._step_layers.step() if self._step_layers else nullcontext():
            return self._runner.forward(**inputs)

    def _install_layers(self) -> None:
        known = structure.of(self._runner.model) if self._watches else None
        self._installed.enter_context(overriding_all(self._layers))
        self._changes = structure.ChangeDetector(known) if known else None

    def _sampled(self, input_ids: Tensor, *_: object, **__: object) -> bool:
        """A stopping criterion that stops nothing. It hears of a token before `generate` syncs on it."""
        cast(DecodeLoop, self._loop).sampled(input_ids, may_run_ahead=not self._watches)
        return False

    def _next_logits(self, input_ids: Tensor) -> CausalLMOutputWithPast:
        if self._changes and self._changes.has_changed():
            self._counts["changes to the model while it generated"] += 1
            self._is_spoilt = True
            if self._loop:
                self._loop.graphs.disable()
            self._installed.close()
            self._make_layers()
            self._install_layers()
        if self._loop and (self._watches or not self._has_started):  # the caller's code or a tool has run
            self._loop.graphs.drop_broken_graph()
        if self._loop and self._has_started:
            return CausalLMOutputWithPast(logits=self._loop(input_ids))
        self._has_started = True
        logits = self._extend(self._loop, self._turn) if self._loop and self._turn else self._prefill()
        return CausalLMOutputWithPast(logits=logits)

    def _prefill(self) -> Tensor:
        (model, _, plan, latents), prompts = self._runner, self._prompts
        device, self._names = prompts.ids.device, np.arange(len(prompts.ids))
        history, has_drawn = history_of(model), draw_detector(device)
        with readings.seeing_autocast(model.get_output_embeddings(), device) as seen:
            start = prefill(self._runner, prompts)
        if has_drawn():
            history.forget_lengths()
        self._counts["computed tokens"] += start.tokens
        # A replay runs the same kernels on the same numbers, so far less differs than between two ways.
        tolerance = readings.tolerance(model, device, any(seen)) / 5 if plan.uses_graphs else 0.0
        cache = KVCache(
            start.states, prompts.max_length - prompts.ids.shape[1], plan.window_of, latents, device
        )
        step = DecodeStep(model, self._decode, cache, prompts, start)
        self._loop = DecodeLoop(step, plan, history, tolerance, self._has_turns)
        self._loop.begin(prompts, self._names, self._budget)
        return start.logits

    def _extend(self, loop: DecodeLoop, turn: turns.Turn) -> Tensor:
        self._names = turn.names
        with loop.mode():
            turns.rewind(loop.step.cache, turn)
            loop.begin(self._prompts, turn.names, self._budget, turn.added)
            return turns.extend(self._runner, loop, turn, self._prompts)


class _ModelState:
    """All that a turn's keys and values depend on, other than their tokens."""

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        self._model = model
        self._changes = structure.ChangeDetector(structure.of(model), sees_embedding_hooks=False)
        self._settings, self._sums = (model.forward, autocasts(device)), self._read_sums(device)

    def holds(self, device: torch.device) -> bool:
        if self._changes.has_changed() or (self._model.forward, autocasts(device)) != self._settings:
            return False
        return torch.equal(self._read_sums(device), self._sums)

    def _read_sums(self, device: torch.device) -> Tensor:
        """A write through `.data` counts no version."""
        weights = (w for w in self._model.parameters() if w.dtype in _SUMMED and not w.is_meta)
        return torch.stack([weight.sum(dtype=torch.float32).to(device) for weight in weights]).view(
            torch.int32
        )
