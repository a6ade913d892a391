"""The decode loop: one token for each row that has not ended, replayed from a CUDA graph where that pays.

With a graph the host never syncs in a step, and learns which rows have ended only when the cache must grow.
Without one, a row leaves the batch as soon as it ends.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft.core import state
from regraft.engine.attention.dispatch import carrier_mask
from regraft.engine.device import kernels_of, upload, upload_all
from regraft.engine.generation.kv_cache import KVCache
from regraft.engine.generation.prefill import Prefilled, Prompts
from regraft.engine.graphs.replay import GraphRunner, Verdict
from regraft.engine.model.protocols import Forward, LanguageModel
from regraft.engine.scoring.forward import plain_options
from regraft.engine.scoring.plan import Plan

# A capture and its check cost about five eager steps, and each replay saves most of one.
PAYBACK_STEPS = 8
# In columns. Each growth means a copy and a new capture; each unused column costs memory.
USUAL_GROWTH, _LEAST_GROWTH, _EAGER_GROWTH = 256, 32, 128
_MOST_SPARE_BYTES = 2**29


@dataclass
class History(Verdict):
    """What one generation tells the next. Graphs are not kept: weights and modes change in between."""

    steps: int = 0  # of the last one


class _ByMode(dict[bool, History]):
    """Dropout and LayerDrop make a model another one while it trains."""


def history_of(model: LanguageModel) -> History:
    return state.part(model, _ByMode).setdefault(model.training, History())


class DecodeStep:
    """The model's forward pass for one new token in each live row. It is a `graphs.replay.Step`."""

    def __init__(
        self, model: LanguageModel, forward: Forward, plan: Plan, prompts: Prompts, start: Prefilled
    ) -> None:
        device = prompts.ids.device
        self.tokens = prompts.ids[:, -1:].clone()  # [all rows, 1]: the step's input
        self.live: Tensor | None = None  # the rows that it computes, once that is not all in their order
        self.in_use = range(0)  # the columns that they have, for a step that is never captured
        self._forward = forward
        self._options = plain_options(model)
        self._token_types = list(prompts.token_types)
        self._shifts, self._recurrent = start.position_shifts, start.recurrent_state
        starts, self._end_tokens = upload_all(device, prompts.starts, prompts.end_tokens)
        has_attention = bool(start.layers)
        self.cache = KVCache(start.layers, start.slots, starts, plan.window_of)
        self._mask = carrier_mask(model, self.cache, 1, device) if has_attention else None

    def __call__(self) -> Tensor:
        """The logits, [all rows, 1, vocabulary]."""
        cache, tokens = self.cache, self.tokens if self.live is None else self.tokens[self.live]
        if not self.in_use:
            cache.ended |= (tokens == self._end_tokens).any(1, keepdim=True)
        inputs = self._options | {name: torch.zeros_like(tokens) for name in self._token_types}
        positions = cache.column - cache.starts
        if self._mask is not None:
            shifted = positions if self._shifts is None else positions + self._shifts
            inputs |= {"attention_mask": self._mask, "position_ids": shifted}
        if self._recurrent:
            inputs |= self._recurrent.inputs(positions)
        with cache.step(self.in_use):
            logits = self._forward(input_ids=tokens, **inputs).logits
        if self._recurrent:
            self._recurrent.after_step()
        if self.live is None:
            return logits
        # Ended rows still draw, so the random stream is stock's; `generate` discards what they draw.
        everyone = logits.new_zeros(len(self.tokens), *logits.shape[1:])
        return everyone.index_copy_(0, self.live.to(logits.device), logits)

    def keep_rows(self, kept: np.ndarray, live: np.ndarray, length: int) -> None:
        """`kept` are numbers among the live rows so far, and `live` the same rows' among all."""
        index, self.live = upload_all(self.tokens.device, kept, live)
        self.cache.keep_rows(kept, index, length)
        if self._shifts is not None:
            self._shifts = self._shifts.index_select(-2, index)
        if self._recurrent:
            self._recurrent.keep_rows(index)

    def save(self, before_replay: bool) -> Callable[[], None]:
        parts = [self._recurrent.save()] if self._recurrent else []
        if before_replay:  # a replay with a frozen column writes where the step before it did
            parts.append(self.cache.save_previous_column())

        def undo() -> None:
            for restore in parts:
                restore()

        return undo

    def comparable(self, output: Tensor) -> Tensor:
        live = output if self.live is None else output[self.live]
        return live.float().nan_to_num(0, 0, 0).masked_fill_(self.cache.ended[..., None], 0)


class DecodeLoop:
    """The steps of one generation."""

    def __init__(
        self, step: DecodeStep, plan: Plan, prompts: Prompts, history: History, tolerance: float
    ) -> None:
        """`tolerance` is that of a graph's check."""
        self.counts, self._steps, self._device = Counter[str](), 0, prompts.ids.device
        self.graphs = GraphRunner(self._device, tolerance, history, self.counts)
        self._step, self._plan, self._history, self._end_tokens = step, plan, history, prompts.end_tokens
        self._starts, self._live = prompts.starts, np.arange(len(prompts.starts))
        self._width, self._longest = prompts.ids.shape[1], prompts.max_length
        self._columns_read = self._width
        if not plan.uses_graphs:
            self.graphs.disable()
            step.live = upload(self._live, self._device)

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The next token's logits, [rows, 1, vocabulary], given all tokens so far."""
        step, length, is_eager = self._step, input_ids.shape[1], not self.graphs.is_enabled
        # Small operations start faster in inference mode. Gathered weights must outlive it.
        mode = nullcontext() if self._plan.uses_graphs else torch.inference_mode(not self._plan.is_sharded)
        with mode, torch.no_grad():
            if is_full := length > step.cache.capacity:
                self.graphs.drop_graph()
                capacity = self._next_capacity(length)
            if is_eager or (is_full and self._steps):
                self._drop_ended_rows(input_ids)
            if is_full:
                step.cache.grow(capacity)
            step.tokens.copy_(input_ids[:, -1:])
            step.cache.column.fill_(length - 1)
            step.in_use = range(self._starts[self._live].min(), length) if is_eager else range(0)
            self._steps += 1
            self.counts["computed tokens"] += len(self._live)
            logits = self.graphs.run(step, self._capture_pays(length))
        sample_live_rows = kernels_of(self._device).sample_live_rows
        return sample_live_rows(logits, step.live) if sample_live_rows and step.live is not None else logits

    def close(self) -> None:
        self.graphs.drop_graph()
        if self._longest - self._width > PAYBACK_STEPS:  # a probe's few tokens say nothing
            self._history.steps = self._steps

    def _drop_ended_rows(self, input_ids: Tensor) -> None:
        """The last live rows move into the holes, so that few are copied."""
        written, self._columns_read = input_ids[:, self._columns_read :].cpu().numpy(), input_ids.shape[1]
        goes_on = np.isin(written[self._live], self._end_tokens).sum(1) == 0
        # With every row ended the loop goes on only to keep step with other ranks.
        if 0 < (count := int(goes_on.sum())) < len(goes_on):
            kept = np.arange(count)
            kept[~goes_on[:count]] = count + np.flatnonzero(goes_on[count:])
            self._live = self._live[kept]
            self._step.keep_rows(kept, self._live, input_ids.shape[1])

    def _capture_pays(self, length: int) -> bool:
        """Not in the first step, which sets up what the others use."""
        left = min(self._step.cache.capacity, self._longest - 1) - length
        if self._steps <= self._history.steps + PAYBACK_STEPS:  # expect the last length, until far past it
            left = min(left, self._history.steps - self._steps)
        return self._steps > 1 and left >= PAYBACK_STEPS

    def _next_capacity(self, length: int) -> int:
        growth, last = _EAGER_GROWTH, self._history.steps
        if self.graphs.is_enabled:
            expected = max(last * 9 // 8 - self._steps, self._steps // 2)
            affordable = _MOST_SPARE_BYTES // max(1, len(self._live) * self._step.cache.token_bytes)
            affordable = max(affordable, last - self._steps)  # stock's cache has been that long
            growth = max(_LEAST_GROWTH, min(expected, affordable, max(USUAL_GROWTH, length // 4)))
        is_last = length + growth + growth // 4 >= self._longest
        return max(self._longest, length) if is_last else length + growth
