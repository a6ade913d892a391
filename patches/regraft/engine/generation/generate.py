"""`model.generate` with the same arguments and the same result. Its loop keeps sampling and stopping."""

import copy
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from regraft.core.changes import overriding, overriding_all
from regraft.engine.device import kernels_of
from regraft.engine.generation.decode import DecodeLoop, DecodeStep, history_of
from regraft.engine.generation.prefill import Prompts, prefill
from regraft.engine.kernels import fusion
from regraft.engine.model import structure
from regraft.engine.model.protocols import Inputs, LanguageModel
from regraft.engine.model.wrappers import unwrap
from regraft.engine.packing.images import MEDIA_INPUTS
from regraft.engine.probe import readings
from regraft.engine.scoring.plan import Plan


@torch.no_grad()
def generate(model: nn.Module, plan: Plan, inputs: Inputs) -> tuple[Tensor, Counter[str]]:
    """The result of `model.generate(**inputs)`, [rows, columns], and counts of what was computed for it."""
    config, language_model = copy.deepcopy(inputs["generation_config"]), unwrap(model)
    config.use_cache, config.cache_implementation = False, None
    # The caller's code runs between two tokens, and may change the model there.
    watches = bool(inputs.get("logits_processor") or inputs.get("stopping_criteria")) and not plan.is_sharded
    generation = _Generation(language_model, plan, Prompts(language_model, inputs), watches)
    # The prefill has the images and token types. Given them, the loop would encode every row's.
    text = {name: value for name, value in inputs.items() if name not in MEDIA_INPUTS}
    with generation.installed():
        result = cast(GenerationMixin, model).generate(**text | {"generation_config": config})
    return result, generation.counts


class _Generation:
    """Takes the place of the model's `forward`: the first call prefills, and each later one decodes."""

    def __init__(self, model: LanguageModel, plan: Plan, prompts: Prompts, watches: bool) -> None:
        self.counts = Counter[str]()
        self._model, self._forward, self._plan, self._prompts = model, model.forward, plan, prompts
        self._watches, self._fast_layers = watches, ExitStack()
        self._loop: DecodeLoop | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        # `generate` checks its arguments against the signature.
        forward = functools.wraps(self._forward)(lambda input_ids, **_: self._next_logits(input_ids))
        with self._fast_layers, overriding(self._model, "forward", forward):
            self._install_layers()
            try:
                yield
            finally:
                loop, self._loop = self._loop, None  # the KV cache goes with it
                if loop is not None:
                    self.counts += loop.counts
                    loop.close()

    def _install_layers(self) -> None:
        known, linears = structure.of(self._model), kernels_of(self._prompts.ids.device).decode_linears
        faster = linears(self._model) if linears and self._plan.replaces_linears else []
        fused = fusion.fused(self._model, self._plan.fusion, weights_are_constant=True)
        self._fast_layers.enter_context(fused)
        self._fast_layers.enter_context(overriding_all(faster))
        self._changes = structure.ChangeDetector(known) if self._watches else None

    def _next_logits(self, input_ids: Tensor) -> CausalLMOutputWithPast:
        if self._changes and self._changes.has_changed():
            self.counts["changes to the model while it generated"] += 1
            if self._loop:
                self._loop.graphs.disable()
            self._fast_layers.close()
            self._install_layers()
        return CausalLMOutputWithPast(logits=self._loop(input_ids) if self._loop else self._prefill())

    def _prefill(self) -> Tensor:
        model, plan, prompts = self._model, self._plan, self._prompts
        with readings.seeing_autocast(model.get_output_embeddings(), prompts.ids.device) as seen:
            start = prefill(model, self._forward, plan, prompts)
        self.counts["computed tokens"] += start.tokens
        # A replay runs the same kernels on the same numbers, so far less differs than between two ways.
        tolerance = readings.tolerance(model, prompts.ids.device, any(seen)) / 5 if plan.uses_graphs else 0.0
        step = DecodeStep(model, self._forward, plan, prompts, start)
        self._loop = DecodeLoop(step, plan, prompts, history_of(model), tolerance)
        return start.logits
