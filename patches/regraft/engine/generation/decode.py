"""The decode loop: one token for each row that has not ended, replayed from a CUDA graph where that pays.

A replay starts as soon as its token is sampled, before `generate` asks whether all rows have ended. So the
host learns of a row's end one step late, and the GPU never waits for it. Without a graph, a row leaves the
batch as soon as it ends.
"""

import bisect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft.core import state
from regraft.engine.device import download, kernels_of, upload_all
from regraft.engine.generation.prefill import Prompts
from regraft.engine.generation.step import DecodeStep
from regraft.engine.graphs.replay import GraphRunner, Verdict
from regraft.engine.memory import Budget
from regraft.engine.model.protocols import LanguageModel
from regraft.engine.scoring.plan import Plan

# A capture and its check cost about five eager steps, and each replay saves most of one.
PAYBACK_STEPS = 8
# In tokens. Each growth means a copy and a new capture; each unused slot costs memory.
_LEAST_GROWTH, _EAGER_GROWTH = 32, 128
_GROWTH_IF_READ, _GROWTH_IF_UNREAD = 256, 1024  # by whether attention reads the unused slots
# Up to here a matmul is bound by its weights' bytes, so a row that has ended costs next to nothing.
_FREE_ROWS = 64


@dataclass
class History(Verdict):
    """What one episode tells the next. Graphs are not kept: weights and modes change in between."""

    steps: int = 0  # of the last one
    longest: int = 0  # the most tokens that one of its rows added
    stock_bytes: int = 0  # the most that stock's cache would have held in it

    def forget_lengths(self) -> None:
        """For a model with dropout: expect every episode to be as long as it may be.

        What it draws depends on which rows a step has, and on whether a replay ran ahead in vain. Both would
        follow from the last episode, which a resumed run has not seen.
        """
        self.steps, self.longest = sys.maxsize, 0


class _ByMode(dict[bool, History]):
    """Dropout and LayerDrop make a model another one while it trains."""


def history_of(model: LanguageModel) -> History:
    return state.part(model, _ByMode).setdefault(model.training, History())


class DecodeLoop:
    """The steps of one call of `generate`, or of an episode's calls. `begin` and `end` enclose each."""

    def __init__(
        self, step: DecodeStep, plan: Plan, history: History, tolerance: float, has_turns: bool
    ) -> None:
        """`tolerance` is that of a graph's check. With `has_turns`, ended rows stay in the cache."""
        self.counts, self.step, self._device = Counter[str](), step, step.tokens.device
        self.graphs = GraphRunner(self._device, tolerance, history, self.counts)
        self._cache, self._plan, self._history, self._has_turns = step.cache, plan, history, has_turns
        self._steps = self._stock_bytes = self._longest = 0
        self._lesson: tuple[int, int, int] | None = None  # for the history
        self._sampled: Callable[[], np.ndarray] | None = None  # tokens that the host has yet to read
        self._ahead: Callable[[], Tensor] | None = None  # the step for them
        if not plan.uses_graphs:
            self.graphs.disable()

    @property
    def has_stepped(self) -> bool:
        return self._steps > 0

    def mode(self) -> AbstractContextManager[object]:
        """For all that touches the cache. Small operations start faster in inference mode."""
        is_allowed = not (self._plan.uses_graphs or self._plan.is_sharded)  # gathered weights must outlive it
        return torch.inference_mode() if is_allowed else torch.no_grad()

    def begin(self, prompts: Prompts, names: np.ndarray, budget: Budget, added: np.ndarray | int = 0) -> None:
        """The call's rows are those of these `names` in the cache, and each gets `added` tokens at once."""
        cache, self._budget, self._end_tokens = self._cache, budget, prompts.end_tokens
        self._columns, self._max_length = prompts.ids.shape[1], prompts.max_length
        self._call_rows, self._rows_in_call = np.zeros(cache.names.max() + 1, np.int64), len(names)
        self._call_rows[names], cache.is_live = np.arange(len(names)), np.isin(cache.names, names)
        needed = int((cache.lengths[cache.places_of(names)] + added).max()) + 1
        self._most_tokens = sys.maxsize if self._has_turns else self._max_length - self._columns - 1
        self._is_probe = self._max_length - self._columns <= PAYBACK_STEPS
        if not self._steps:  # the first step shows what the layers need
            cache.grow(1 if self.graphs.is_enabled else self._next_capacity(needed))
        elif needed > cache.capacity or cache.is_live[cache.rows :].any() or not self.graphs.has_graph:
            self._rearrange(needed, keeps_ended=False)
        self._map_rows()

    def sampled(self, input_ids: Tensor, may_run_ahead: bool) -> None:
        """Call it as soon as `input_ids` have their new column."""
        self._sampled, self._columns = download(input_ids[:, -1]), input_ids.shape[1]
        goes_on = self._columns < self._max_length
        if may_run_ahead and goes_on and self.graphs.is_replaying and not self._must_rearrange():
            self._before_step(input_ids)
            self._ahead = self.graphs.run_ahead()
            self._cache.after_step()

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The next token's logits, [rows, 1, vocabulary], given all tokens so far."""
        with self.mode():
            if (logits := self._catch_up()) is None:
                if self._must_rearrange():
                    self._make_room()
                self._before_step(input_ids)
                logits = self.graphs.run(self.step, self._capture_pays())
                self._cache.after_step()
            if self._places is not None:
                # Ended rows still draw, so the random stream is stock's; `generate` discards what they draw.
                logits = logits.index_select(0, self._places.to(logits.device))
        sample_live_rows = kernels_of(self._device).sample_live_rows
        return sample_live_rows(logits, self._sources) if sample_live_rows else logits

    def end(self) -> None:
        cache = self._cache
        self._steps -= self._ahead is not None  # nobody asked for that one
        with self.mode():
            self._catch_up()
            self._end_rows(cache.is_live.copy())
        self._stock_bytes = max(self._stock_bytes, cache.stock_bytes(self._rows_in_call, self._columns))
        self._longest = max(self._longest, int(cache.lengths.max()))
        if not self._is_probe:  # its few tokens say nothing
            self._lesson = self._steps, self._longest, self._stock_bytes

    def close(self) -> None:
        if self._ahead is not None:  # after an error; the replay must be over before its memory is reused
            self._ahead()
        self._ahead = None
        self.graphs.disable()
        if self._lesson:
            self._history.steps, self._history.longest, self._history.stock_bytes = self._lesson

    def _catch_up(self) -> Tensor | None:
        """Read which rows have ended. Returns the logits of a step that ran ahead."""
        (sampled, self._sampled), (ahead, self._ahead) = (self._sampled, None), (self._ahead, None)
        logits = ahead() if ahead else None
        if sampled is not None:
            tokens = sampled()[self._call_rows[self._cache.names]]
            self._end_rows(self._cache.is_live & (tokens[:, None] == self._end_tokens).any(1))
        return logits

    def _end_rows(self, ends: np.ndarray) -> None:
        self._cache.is_live &= ~ends
        if self._has_turns and self.step.recurrent and ends.any():
            self.step.recurrent.park(np.flatnonzero(ends), self._cache.names[ends])

    def _before_step(self, input_ids: Tensor) -> None:
        torch.index_select(input_ids[:, -1:].long(), 0, self._sources, out=self.step.tokens)
        self._cache.before_step(may_be_captured=self.graphs.is_enabled)
        self._steps += 1
        self.counts["computed tokens"] += self._cache.rows

    def _must_rearrange(self) -> bool:
        """With every row ended the loop goes on only to keep step with other ranks, and nothing moves."""
        cache, live = self._cache, int(self._cache.is_live.sum())
        if not live or cache.lengths.max() >= cache.capacity:
            return bool(live)
        return self._fewer_rows_pay()

    def _fewer_rows_pay(self) -> bool:
        rows, live = self._cache.rows, int(self._cache.is_live.sum())
        if not self.graphs.is_enabled:
            return live < rows
        return rows > _FREE_ROWS and 4 * live <= rows and self._capture_pays()

    def _make_room(self) -> None:
        needed = int(self._cache.lengths.max()) + 1
        if self._has_turns and not self._fewer_rows_pay():  # the graph is to serve ended rows' next turns too
            self.graphs.drop_graph()
            self._cache.grow(self._next_capacity(needed))
        else:
            self._rearrange(needed, self._has_turns)
            self._map_rows()

    def _rearrange(self, needed: int, keeps_ended: bool) -> None:
        """Leave out the rows that are not live, and make room for `needed` tokens in each of the others."""
        cache, step = self._cache, self.step
        self.graphs.drop_graph()
        places = cache.gather_live_rows(keeps_ended)
        if step.recurrent and not step.recurrent.is_parked(cache.names[0]):
            step.recurrent.keep_rows(places)
        step.make_inputs()
        if needed > cache.capacity:
            cache.grow(self._next_capacity(needed))

    def _map_rows(self) -> None:
        """Between the call's rows and the step's. A row that only one of them has gets the other's first."""
        cache = self._cache
        sources, live = self._call_rows[cache.names[: cache.rows]], np.flatnonzero(cache.is_live)
        places = np.zeros(self._rows_in_call, np.int64)
        places[sources[live]] = live
        self._sources, on_device = upload_all(self._device, sources, places)
        self._places = None if np.array_equal(sources, np.arange(len(places))) else on_device

    def _capture_pays(self) -> bool:
        """Not in the first step, which sets up what the others use."""
        left = min(self._cache.capacity, self._most_tokens) - int(self._cache.lengths.max()) - 1
        if self._steps <= self._history.steps + PAYBACK_STEPS:  # expect the last length, until far past it
            left = min(left, self._history.steps - self._steps)
        return self._steps > 1 and left >= PAYBACK_STEPS

    def _next_capacity(self, needed: int) -> int:
        """What is likely to be used, as far as stock's own cache and the spare memory pay for it."""
        cache, last = self._cache, self._history.longest
        if not self.graphs.is_enabled:
            return max(needed, min(needed + _EAGER_GROWTH, self._most_tokens))
        if cache.reads_unused_slots:
            wanted = needed + max(_GROWTH_IF_READ, needed)
            wanted = min(wanted, last * 9 // 8) if needed < last else wanted
        else:
            wanted = max(_GROWTH_IF_UNREAD, 4 * needed, 2 * last)
        wanted = self._most_tokens if wanted * 5 // 4 >= self._most_tokens else wanted
        stock = cache.stock_bytes(self._rows_in_call, self._columns)
        allowed = max(stock, self._stock_bytes, self._history.stock_bytes) + self._budget.spare_bytes()
        affordable = bisect.bisect_right(range(wanted + 1), allowed, key=cache.bytes_at) - 1
        return max(needed, affordable, min(needed + _LEAST_GROWTH, self._most_tokens))
