"""Share a prompt between passes, where its group's completions do not fit in one.

The prompt's keys and values are computed once, without gradients. Each pass attends to them, and they collect
its gradient. After the last, the prompt runs once more to send that back. It does so in spans, last to first,
so that the cache and the passes together stay within the memory of one of stock's passes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from regraft.core import notices, state
from regraft.engine.attention.packed import TrainedPrefix
from regraft.engine.device import autocast_as_now, autocasts, kernels_of
from regraft.engine.errors import Unsupported
from regraft.engine.isolation import save_rng
from regraft.engine.model.wrappers import unwrap
from regraft.engine.packing.prefix_tree import LEAST_SHARED_TOKENS, Row
from regraft.engine.scoring import cost_model
from regraft.engine.scoring.batch import Batch, HostBatch, Scores
from regraft.engine.scoring.job import Job
from regraft.engine.scoring.lm_head import SLICE, TILE_TOKENS
from regraft.trainers.shared import backward
from regraft.trainers.shared.optimizations import SHARED_PROMPTS
from regraft.trainers.shared.steps import Step

_MOST_SPANS = 4


@dataclass(frozen=True)
class _Cost:
    """The memory that a shared prompt takes, counted in tokens of a pass."""

    cache: float
    row: float  # where each row's attention copies the prompt's keys and values

    def __call__(self, rows: int) -> int:
        return math.ceil(self.cache + rows * self.row)


class SharedPrompt:
    def __init__(
        self, step: Step, patch: str, job: Job, row: Row, spans: int, until: int, cost: _Cost
    ) -> None:
        self.role, self.row, self.until, self.cost = job.role, row, until, cost
        self.cache = TrainedPrefix.for_prompt(row)
        self._step, self._patch, self._job, self._autocast = step, patch, job, autocast_as_now(step.device)
        edges = np.linspace(0, len(row.tokens), spans + 1, dtype=int).tolist()
        self._spans = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._restore_rng: list[
            Callable[[], None]
        ] = []  # so that dropout gives each span the same keys again
        with torch.no_grad():
            for span in self._spans:
                self._restore_rng.append(save_rng(step.device))
                self._score(self.cache.for_span(span, sends_gradients=False), span)
        torch.clear_autocast_cache()  # those casts have no gradient

    def release(self) -> None:
        """It holds no spare memory."""

    def backward_passes(self, is_needed: bool) -> Iterator[tuple[backward.Backward, bool]]:
        if not is_needed and all(leaf.grad is None for leaf in self.cache.states.values()):
            return
        for span, restore_rng in reversed(list(zip(self._spans, self._restore_rng, strict=True))):
            cache = self.cache.for_span(span, sends_gradients=True)
            if not span.start:  # nothing reads the keys and values any more
                cache.states.clear()
            seeds = functools.partial(self._seeds, cache, span, restore_rng)
            repeat = functools.partial(map, lambda make: make(), [seeds])
            yield backward.Backward(self._step.recovering(seeds, seeds), repeat, cache.states), not span.start

    def _seeds(self, cache: TrainedPrefix, span: slice, restore_rng: Callable[[], None]) -> backward.Seeds:
        """The pass's one output has no gradient, but takes the backward pass through every layer."""
        resume_rng = save_rng(self._step.device)
        restore_rng()
        try:
            with self._autocast:
                output = self._score(cache, span).values["log_probs"]
        finally:
            resume_rng()
        return [(output, torch.zeros_like(output))]

    def _score(self, cache: TrainedPrefix, span: slice) -> Scores:
        batch = replace(self._job.batch, no_grad_rows=None, support_ids=None)
        number = int(batch.needed.argmax())
        ids, attended, _, _ = (table[number : number + 1] for table in batch.host)
        predicts = np.arange(batch.width)[None] == attended.argmax() + span.stop - 1
        job = self._job._replace(
            batch=batch.with_tables(HostBatch(ids, attended, predicts, np.zeros(1, bool)))
        )
        scores = job.score(cache)
        notices.count(self._patch, "computed tokens", scores.tokens)
        return scores


@dataclass
class _Refusal:
    """Of one model."""

    reason: str = ""


def of(step: Step, job: Job) -> SharedPrompt | None:
    """The prompt that an earlier micro-batch has computed for this job's model."""
    found = (pending for pending in step.pending if isinstance(pending, SharedPrompt))
    return next((prompt for prompt in found if prompt.role == job.role), None)


def share(
    step: Step, patch: str, job: Job, coming: Iterator[Batch], joined: int, stock_tokens: int
) -> SharedPrompt | None:
    """Compute the job's prompt for the `coming` batches, if that beats passes of `joined` of them."""
    plan, rows = job.plan, _rows(job, job.batch)
    if not (rows and torch.is_grad_enabled()) or rows[0].context < _MOST_SPANS * LEAST_SHARED_TOKENS:
        return None
    prompt = Row(rows[0].tokens[: rows[0].context], rows[0].first_position)
    by_batch = (_rows(job, batch) for batch in coming)
    group = list(itertools.takewhile(lambda rows: all(_begins_with(prompt, x) for x in rows), by_batch))
    if len(group) <= joined:
        return None
    length, refusal = len(prompt.tokens), state.part(unwrap(job.model), _Refusal)
    completions = [sum(len(row.tokens) - length for row in rows) for rows in group]
    cost = _cost(job, length, stock_tokens, max(completions))
    room, reason = stock_tokens - cost(len(job.batch.input_ids)), refusal.reason
    if plan.is_sharded:
        reason = "a sharded model's ranks must all make the same passes"
    elif plan.recurrent_layers or plan.info.has_dynamic_rope or job.batch.media or job.batch.aux_loss:
        reason = "the model needs more of it than its keys and values"
    elif room < max(*completions, length / _MOST_SPANS):
        reason = "its keys and values and their gradients would need more memory than stock's pass"
    if not reason:
        spans, until = math.ceil(length / room), step.index + len(group) - 1
        passes = math.ceil(sum(completions) / room)
        if not _pays(job, length, math.ceil(len(group) / joined), passes, spans):
            return None
        make = functools.partial(SharedPrompt, step, patch, job, prompt, spans, until, cost)
        try:
            step.defer(shared := step.recovering(make, make))
        except Unsupported as failure:
            reason = refusal.reason = str(failure)
        else:
            notices.count(patch, SHARED_PROMPTS)
            return shared
    notices.note(patch, f"a group's prompt is computed again in each of its passes, because {reason}")
    return None


def _rows(job: Job, batch: Batch) -> list[Row]:
    return batch.rows(batch.needed, job.plan.counts_padding(batch.width))


def _begins_with(prompt: Row, row: Row) -> bool:
    is_placed_alike = row.first_position == prompt.first_position and row.context >= len(prompt.tokens)
    return is_placed_alike and np.array_equal(row.tokens[: len(prompt.tokens)], prompt.tokens)


def _pays(job: Job, length: int, passes_without: int, passes: int, spans: int) -> bool:
    """Work and launches are counted in forward passes."""
    sizes = cost_model.of(job.model)
    trained = 3 + sizes.checkpoints
    saved = length * ((passes_without - 1) * trained - 1)
    more = spans + (spans + passes - passes_without) * trained
    device = job.batch.input_ids.device
    return more <= 0 or sizes.repays_extra_pass(device, saved // (more * (1 + sizes.checkpoints)))


def _cost(job: Job, length: int, stock_tokens: int, scored: int) -> _Cost:
    """It takes the least that stock holds for a token, and so errs towards fewer tokens."""
    sizes, device = cost_model.of(job.model), job.batch.input_ids.device
    number = 2 if autocasts(device) else sizes.stored
    layer = (6 * sizes.hidden + 2 * sizes.queries + 2 * sizes.keys + 4 * sizes.inner) * number
    kept = sizes.layers * (sizes.hidden * sizes.stored if sizes.checkpoints else layer)
    recomputed, cache = layer * sizes.checkpoints, 2 * sizes.kv_bytes(length)
    head = min(scored, TILE_TOKENS) * min(sizes.vocabulary, SLICE) * 4
    # A pass peaks in its head, or while a layer is computed again. Neither may exceed stock's higher peak.
    in_head = (cache - max(0, stock_tokens * recomputed - head)) / kept
    copies = 0 if kernels_of(device).looped_attention else 4 * length * number
    copies *= (sizes.keys if number == 2 else sizes.queries) * (1 if sizes.checkpoints else sizes.layers)
    return _Cost(max(in_head, cache / (kept + recomputed)), copies / (kept + recomputed))
