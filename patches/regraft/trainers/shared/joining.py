"""Score several of a step's micro-batches in one pass.

The first call scores the coming rows too. Each later call is served from that pass, once its rows prove to be
the foreseen ones. With spare memory, as many are joined as it holds. Without, only those that share a prompt
are, and a pass holds no more tokens than one of stock's padded micro-batches.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from regraft.core import notices
from regraft.engine import memory
from regraft.engine.attention.packed import TrainedPrefix
from regraft.engine.device import autocast_as_now
from regraft.engine.errors import Unsupported
from regraft.engine.model.distributed import any_rank, min_of_ranks
from regraft.engine.model.wrappers import unwrap, without_ddp
from regraft.engine.packing import balancing
from regraft.engine.packing.images import MEDIA_INPUTS
from regraft.engine.packing.prefix_tree import TokenCounter
from regraft.engine.probe import live
from regraft.engine.scoring import headroom, scorer
from regraft.engine.scoring.batch import Batch, Scores, stack
from regraft.engine.scoring.job import Job
from regraft.engine.scoring.plan import Plan
from regraft.trainers.shared import backward, prompts, steps
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.shared.optimizations import SHARED_PASSES, SPENDING_PASSES
from regraft.trainers.shared.prompts import SharedPrompt
from regraft.trainers.shared.steps import Step
from regraft.upstream.trainers import Inputs

MICRO_BATCHES = "micro-batches in shared passes"  # the report's key
_AUX_LOSS = "aux_loss"


@dataclass(frozen=True)
class Foresight:
    """What a trainer expects of one of its model calls in the coming micro-batches."""

    # That call's batch, from a micro-batch and the batch of the call at hand. It may raise Unsupported.
    batch_of: Callable[[Inputs, Batch], Batch]
    coming: Callable[[], Sequence[Inputs]] | None = None  # from this micro-batch on, if not all of the step's
    repeats_prompts: bool = False  # so that joining pays without spare memory
    stock_tokens: int = 0  # of stock's largest pass among them, if that is known
    # In place of `Job.score`. It is also given the later micro-batches whose rows the job holds.
    score: Callable[[Job, Sequence[Inputs]], Scores] | None = None
    is_scored: bool = False  # `score` has the results for all of `coming` already


def from_tables(tables_of: Callable[[Inputs], Sequence[object]]) -> Callable[[Inputs, Batch], Batch]:
    """A `batch_of` for text, from a function that gives the tokens, their mask and the scored ones."""

    def batch_of(inputs: Inputs, like: Batch) -> Batch:
        tables = [table for table in tables_of(inputs) if isinstance(table, Tensor)]
        if (
            len(tables) < 3
            or len({table.shape for table in tables}) > 1
            or not MEDIA_INPUTS.isdisjoint(inputs)
        ):
            raise Unsupported("the micro-batch is not plain text")
        ids, mask, scored = tables
        ids = ids.to(like.input_ids.device)
        return replace(like, input_ids=ids, attention_mask=mask, scored=scored, stock_tokens=None)

    return batch_of


@dataclass(frozen=True)
class _Run:
    """Consecutive micro-batches, and the job that holds all their rows."""

    job: Job
    parts: list[Batch]
    prompt: SharedPrompt | None

    @property
    def cache(self) -> TrainedPrefix | None:
        return self.prompt.cache if self.prompt else None


class _Pass:
    """A run's scores. Those that have gradients are handed out as leaves, which collect them."""

    def __init__(self, run: _Run, first: int, scores: Scores) -> None:
        self.job, self.role, self._parts, self._cache = run.job, run.job.role, run.parts, run.cache
        self.first, self.until = first, first + len(run.parts) - 1
        self._autocast = autocast_as_now(run.job.batch.input_ids.device)
        self._served: dict[int, tuple[Batch, Tensor]] = {}  # by micro-batch: its own batch, and its slots
        self._outputs = {name: x for name, x in _tensors(scores).items() if x.requires_grad}
        self._leaves = {name: x.detach().requires_grad_() for name, x in self._outputs.items()}
        values = {name: self._leaves.get(name, value) for name, value in scores.values.items()}
        self._scores = replace(scores, values=values, aux_loss=self._leaves.get(_AUX_LOSS, scores.aux_loss))

    @property
    def has_gradients(self) -> bool:
        return bool(self._leaves)

    def has_served(self, index: int) -> bool:
        return index in self._served

    def holds(self, index: int, job: Job) -> bool:
        """Whether this call of that micro-batch is still to be served from here."""
        is_due = index <= self.until and not self.has_served(index) and job.request == self.job.request
        return is_due and self._parts[index - self.first].stands_for(job.batch)

    def serve(self, index: int, batch: Batch) -> Scores:
        scores = replace(self._scores, tokens=0, no_grad_rows=0) if self._served else self._scores
        if len(self._parts) > 1:
            start = sum(len(part.input_ids) for part in self._parts[: index - self.first])
            scores = replace(scores, slots=scores.slots[start : start + len(batch.input_ids), : batch.width])
            scores = replace(
                scores, aux_loss=None if scores.aux_loss is None else scores.aux_loss[index - self.first]
            )
        self._served[index] = batch, scores.slots
        return scores

    def release(self) -> None:
        self._outputs = {}

    def backward_passes(self, is_needed: bool) -> Iterator[tuple[backward.Backward, bool]]:
        grads = {name: leaf.grad for name, leaf in self._leaves.items() if leaf.grad is not None}
        if is_needed and not grads:
            grads = {name: torch.zeros_like(leaf) for name, leaf in self._leaves.items()}
        if grads:
            seeds = [(self._outputs[name], grad) for name, grad in grads.items() if self._outputs]
            self.release()
            leaves = self._cache.states if self._cache else {}
            yield backward.Backward(seeds, functools.partial(self._repeat, grads), leaves), True

    def _repeat(self, grads: dict[str, Tensor]) -> Iterator[backward.Seeds]:
        """Rows that begin alike share slots. Each takes an equal share of such a slot's gradient."""
        everywhere = torch.cat([slots.flatten() for _, slots in self._served.values()])

        def seeds(index: int, batch: Batch, slots: Tensor) -> backward.Seeds:
            with self._autocast:
                job = self.job._replace(batch=replace(batch, no_grad_rows=None))
                scores = job.score(self._cache)
            found = []
            for name, grad in grads.items():
                if name == _AUX_LOSS:
                    own = grad[index - self.first] if len(self._parts) > 1 else grad
                    found.append((_tensors(scores)[name], own))
                else:
                    shares = grad.transpose(0, -1) / everywhere.bincount(minlength=len(grad)).clamp(min=1)
                    found.append((scores.values[name][scores.slots], shares.transpose(0, -1)[slots]))
            return found

        return (seeds(index, *served) for index, served in self._served.items())


def _tensors(scores: Scores) -> dict[str, Tensor]:
    return scores.values | ({} if scores.aux_loss is None else {_AUX_LOSS: scores.aux_loss})


def foreseen(assumptions: Assumptions, job_with: Callable[[Plan], Job]) -> Job | None:
    """The job of a call that an earlier micro-batch's pass has scored, which needs no checks of its own.

    `job_with` makes this call's job from a plan. A batch with images has to be prepared first.
    """
    if (step := steps.in_loss(assumptions.trainer)) is None:
        return None
    if not (passes := [one for one in _passes(step) if one.first < step.index]):
        return None
    job = job_with(passes[0].job.plan)
    if job.plan.is_sharded or job.batch.media:
        return None
    role = job.role
    found = next((one for one in passes if one.role == role and one.holds(step.index, job)), None)
    return job._replace(plan=found.job.plan) if found else None


def score(assumptions: Assumptions, job: Job, foresight: Foresight | None = None) -> Scores | None:
    """The job's scores, or None if it is a pass like any other, which the caller then makes itself."""
    if (step := steps.in_loss(assumptions.trainer)) is None:
        return None
    if earlier := _earlier_pass(step, job):
        return earlier.serve(step.index, job.batch)
    spends, around_ddp = (
        steps.may_spend(step, assumptions, job.model, job.plan),
        job._replace(model=without_ddp(job.model)),
    )
    run = _choose(step, assumptions, around_ddp, foresight, spends)
    if not (spends or step.spends or run.prompt or len(run.parts) > 1):
        if torch.is_grad_enabled() and memory.is_spending():  # the user's code has come since the captures
            step.before_own_backward()
        return None
    backward.enter_ddp(job.model, step.device)

    def joined() -> _Pass:
        if foresight and foresight.score:
            return _Pass(run, step.index, foresight.score(run.job, step.coming[1 : len(run.parts)]))
        return _Pass(run, step.index, run.job.score(run.cache))

    def alone() -> _Pass:
        own = _Run(around_ddp, [job.batch], run.prompt)
        return _Pass(own, step.index, around_ddp.score(run.cache))

    made = step.recovering(joined, alone, spends)
    if spends:
        notices.count(assumptions.spec.name, SPENDING_PASSES)
    if made.until > made.first:
        notices.count(assumptions.spec.name, SHARED_PASSES)
        notices.count(assumptions.spec.name, MICRO_BATCHES, len(run.parts))
    if made.has_gradients:
        step.defer(made)
    else:
        step.ahead.append(made)
    return made.serve(step.index, job.batch)


def _passes(step: Step) -> list[_Pass]:
    return [one for one in (*step.pending, *step.ahead) if isinstance(one, _Pass)]


def _earlier_pass(step: Step, job: Job) -> _Pass | None:
    """The one that has this call. One that expected another call here ends, and loses no gradient."""
    waiting = [one for one in _passes(step) if not one.has_served(step.index)]
    role = job.role if waiting else None
    for one in (one for one in waiting if one.role == role):
        differs = not one.holds(step.index, job)
        if not (any_rank(differs) if job.plan.is_sharded else differs):
            return one
        if one.has_gradients:
            step.end_early(one)
    return None


def _choose(
    step: Step, assumptions: Assumptions, job: Job, foresight: Foresight | None, spends: bool
) -> _Run:
    """This micro-batch with as many of those after it as should share its pass."""
    prompt = prompts.of(step, job)
    run = _Run(job, [job.batch], prompt)
    if foresight is None or assumptions.trainer.accelerator.sync_gradients or step.reduces:
        return run
    stock_tokens = max(job.batch.stock_size, foresight.stock_tokens)
    with step.allowing(spends):
        limit = headroom.most_tokens(job.model, stock_tokens) if spends else stock_tokens
    limit = sys.maxsize if foresight.is_scored else limit
    if limit == stock_tokens and not foresight.repeats_prompts:
        return run
    coming = step.coming if foresight.coming is None else foresight.coming()[: len(step.coming)]
    if len(coming) > 1 and _may_join(assumptions, job, foresight):
        limit = stock_tokens if job.batch.media else limit  # the budget does not know the vision encoder
        part_at = functools.cache(functools.partial(_part, job, foresight, coming))
        parts = _fitting(job, _each(part_at), limit, stock_tokens, prompt)
        if prompt is None and foresight.repeats_prompts and parts:
            prompt = prompts.share(step, assumptions.spec.name, job, _each(part_at), len(parts), stock_tokens)
            parts = _fitting(job, _each(part_at), limit, stock_tokens, prompt) if prompt else parts
        parts = parts[: prompt.until + 1 - step.index] if prompt else parts
    else:
        parts = []
    if job.plan.is_sharded:
        parts = parts[: min_of_ranks(len(parts))]
    if len(parts) < 2 or not _is_checked(assumptions, job, parts):
        return replace(run, prompt=prompt)
    size = min(limit, max(stock_tokens, sum(part.stock_size for part in parts)))
    # Without spare memory, the head's tiles stay those of one micro-batch.
    scored = max(int(part.host.predicts.sum()) for part in parts) if size == stock_tokens else 0
    joined = job._replace(batch=stack(parts, size), request=replace(job.request, stock_scored=scored))
    return _Run(joined, parts, prompt)


def _may_join(assumptions: Assumptions, job: Job, foresight: Foresight) -> bool:
    optimization, plan = assumptions.spec.shared_passes, job.plan
    if optimization is None or scorer.obstacle(plan, job.batch):  # which the call itself tells
        return False
    reason = steps.why_not_deferred(assumptions.trainer)
    if job.batch.aux_loss and not balancing.can_split(unwrap(job.model)):
        reason = "the model computes its experts' balancing loss in its own way"
    elif plan.info.has_layerdrop:
        reason = "the model draws a random number in each pass"
    elif plan.info.width_matters(job.batch.width):
        reason = "its rotary frequencies follow the width of the batch"
    elif job.batch.media and not foresight.repeats_prompts:
        reason = "they have images"
    if reason:
        notices.note(optimization.patch, f"micro-batches are not joined, because {reason}")
    return reason is None and assumptions.hold(optimization)


def _part(job: Job, foresight: Foresight, coming: Sequence[Inputs], number: int) -> Batch | None:
    """None where the run must end. That micro-batch's own call says why, if the user needs to know."""
    plan, first = job.plan, job.batch
    if number < len(coming):
        with suppress(Unsupported):
            part = foresight.batch_of(coming[number], first)
            is_alike = plan.counts_padding(part.width) == plan.counts_padding(first.width)
            is_alike &= not plan.info.width_matters(part.width) and scorer.obstacle(plan, part) is None
            is_alike &= (part.support_ids is None) == (first.support_ids is None)
            if is_alike and (number or part.stands_for(first)):
                return part
    return None


def _each(part_at: Callable[[int], Batch | None]) -> Iterator[Batch]:
    """Lazily, since reading a batch is a host sync."""
    number = 0
    while (part := part_at(number)) is not None:
        yield part
        number += 1


def _fitting(
    job: Job, coming: Iterator[Batch], limit: int, stock_tokens: int, prompt: SharedPrompt | None
) -> list[Batch]:
    plan, counter = job.plan, TokenCounter([prompt.row] if prompt else [])
    parts: list[Batch] = []
    rows = width = attended = 0
    for part in coming:
        own = part.rows(part.needed, plan.counts_padding(part.width))
        pays = limit > stock_tokens or not own or any(map(counter.has_context_of, own))
        counter.add(own)
        rows, width = rows + len(part.input_ids), max(width, part.width)
        attended += int(part.host.attended.sum())
        tokens = rows * width if plan.recurrent_layers else counter.tokens  # such layers take padded rows
        tokens += prompt.cost(rows) if prompt else 0
        if parts and not (pays and tokens <= limit and attended < plan.info.max_packed_tokens):
            break
        parts.append(part)
    return parts


def _is_checked(assumptions: Assumptions, job: Job, parts: list[Batch]) -> bool:
    """The live check looks at a batch that is much wider than any before it, and later calls skip that."""
    if job.plan.is_sharded or job.batch.media:
        return True
    with suppress(Unsupported):
        widest = max(parts, key=lambda part: part.width)
        return live.check(job.model, job.plan, widest, assumptions.run) is job.plan
    return False
