"""The model calls of a trainer that samples: for the policy, the old policy and the reference."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core import authors, threads
from regraft.core.changes import overriding
from regraft.engine.device import upload
from regraft.engine.errors import Unsupported
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model.distributed import min_of_ranks
from regraft.engine.model.wrappers import find_language_model
from regraft.engine.packing.images import MEDIA_INPUTS
from regraft.engine.probe import images as image_probe
from regraft.engine.probe import live
from regraft.engine.scoring import headroom, scorer
from regraft.engine.scoring.batch import Batch, HostBatch, Scores, concatenated
from regraft.engine.scoring.job import Job
from regraft.engine.scoring.plan import Plan
from regraft.trainers.online import foresight, images, micro_batches, progress, regrouping
from regraft.trainers.online.regrouping import before_micro_batch as before_micro_batch
from regraft.trainers.online.regrouping import regroup as regroup
from regraft.trainers.online.reward_models import rewards as rewards
from regraft.trainers.online.rollouts import episode as episode
from regraft.trainers.online.rollouts import generate as generate
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.online.stock_metrics import logged_as_stock as logged_as_stock
from regraft.trainers.shared import calls, steps
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import releases
from regraft.upstream.trainers import Inputs, OnlineTrainer

_SUPPORT_BYTES = 2**25  # that joining passes may add
# Of the log-prob method. The controls call it from the last, to score the rows that they have mixed.
_TRLS_CALLERS = "_generate_and_score_completions", "_compute_loss", "_prepare_inputs"


def for_loss(
    trainer: OnlineTrainer, inputs: Inputs, compute: Callable[[], progress.Values]
) -> progress.Values:
    """Let the model call inside `compute` see the micro-batch, and so its advantages."""
    now = progress.of(trainer)
    if now.values:
        return now.values[0]
    with overriding(now, "micro_batch", inputs):
        values = compute()
    if now.values is not None:
        now.values.append(values)
    return values


def logits(
    spec: OnlineSpec,
    trainer: OnlineTrainer,
    model: nn.Module,
    completion_width: int,
    entropy: bool,
    /,
    **inputs: Tensor,
) -> object:
    call, scored = _call(spec, trainer, model, inputs, entropy), inputs["attention_mask"].clone()
    if _padding_may_be_read(spec, trainer, call.assumptions):
        call, scored = dataclasses.replace(call, is_announced=True), torch.ones_like(scored)
    scored[:, :-completion_width] = 0
    return _run(spec, trainer, dataclasses.replace(call, scored=scored))


def fused(
    spec: OnlineSpec, trainer: OnlineTrainer, model: nn.Module, entropy: bool, /, **inputs: Tensor
) -> object:
    return _run(spec, trainer, _call(spec, trainer, model, inputs, entropy))


def rows_per_pass(
    spec: OnlineSpec,
    trainer: OnlineTrainer,
    model: nn.Module,
    ids: Tensor,
    mask: Tensor,
    completion_width: int,
    rows: int,
    support: Tensor | None,
    arguments: Inputs,
) -> int:
    """Without gradients, score as many micro-batches at once as pack into the tokens of one, or fit.

    `arguments` are those of TRL's method. Releases differ in which images and token types it takes.
    """
    if torch.is_grad_enabled() or 2 * rows > len(ids) or micro_batches.balances_experts(trainer):
        return rows
    step = steps.of(trainer) if find_language_model(model) else None
    has_spare = step is not None and calls.on_any_rank(model, steps.has_spare_memory(model))
    if 2 * rows > (most := len(ids) if has_spare else min(len(ids), trainer.num_generations)):
        return rows
    call = _call(spec, trainer, model, {"input_ids": ids}, entropy=False)
    try:
        plan = call.plan(checks_trls_head=True)
    except Unsupported:
        return rows
    scored = mask.clone()
    scored[:, :-completion_width] = 0
    if plan.recurrent_layers:  # they would hold all the joined rows, padded
        return rows
    media = {name: arguments[name] for name in MEDIA_INPUTS if arguments.get(name) is not None}
    batch, best = Batch(ids, mask, scored, media), rows
    has_raw_images = any(arguments.get(images.RAW) or ())
    if not calls.on_any_rank(model, bool(media) or has_raw_images):
        try:  # now, since joined rows could not be parted again
            plan = live.check(
                model, plan, dataclasses.replace(batch, stock_tokens=rows * batch.width), trainer.state
            )
        except Unsupported:
            return rows
    elif live.is_doubted(model):  # the check takes a batch with images whole, so it waits for the first pass
        return rows
    if not has_raw_images:
        plan, batch = image_probe.prepare(model, plan, batch)
    elif authors.is_users(trainer._get_image_inputs):  # it may count its calls, or draw random numbers
        plan = dataclasses.replace(plan, tier="rows")
    else:
        plan, batch = _with_raw_images(trainer, model, plan, batch, arguments[images.RAW])
    if support is not None:  # TRL spreads it over the whole width of a pass
        most = min(most, max(rows, _SUPPORT_BYTES // (ids.shape[1] * support[0, 0].nbytes)))
    if (
        not plan.info.has_layerdrop
        and not _padding_may_be_read(spec, trainer, call.assumptions)
        and scorer.obstacle(plan, batch) is None
    ):
        count, limit = batch.token_counter(ids.shape[1] - completion_width), rows * ids.shape[1]
        if step and not (media or has_raw_images) and steps.may_spend(step, call.assumptions, model, plan):
            with step.allowing(True):
                limit = headroom.most_tokens(model, limit)
        for size in range(2 * rows, most + 1, rows):
            if all(count(slice(at, at + size)) <= limit for at in range(0, len(ids), size)):
                best = size
    return min_of_ranks(best) if plan.is_sharded else best


def _with_raw_images(
    trainer: OnlineTrainer, model: nn.Module, plan: Plan, batch: Batch, shown: list[list | None]
) -> tuple[Plan, Batch]:
    """The plan for these images, and a batch to count tokens with, in which rows with other images differ.

    The processor is slow, so it sees only one row: that with the most images, and then the most tokens.
    """
    lengths = batch.host.attended.sum(1)
    row = max(range(len(shown)), key=lambda row: (len(shown[row] or ()), lengths[row]))
    ids, mask, scored = (
        part[row : row + 1] for part in (batch.input_ids, batch.attention_mask, batch.scored)
    )
    media = calls.media(trainer._get_image_inputs([shown[row]], ids))
    plan, one_row = image_probe.prepare(model, plan, Batch(ids, mask, scored, media))
    if reason := scorer.obstacle(plan, one_row):
        return dataclasses.replace(plan, tier="rows", reason=reason), batch
    numbers = upload(np.array(images.raw_numbers(shown)), ids.device)
    return plan, dataclasses.replace(
        batch, input_ids=batch.input_ids * (len(shown) + 1) + numbers[:, None] + 1
    )


def _call(
    spec: OnlineSpec, trainer: OnlineTrainer, model: nn.Module, inputs: Inputs, entropy: bool
) -> calls.Call:
    assumptions, loss = Assumptions(spec, trainer, model), spec.loss_of(trainer)
    request = Request(
        temperature=trainer.temperature,
        extras=frozenset(["entropy"] if entropy else []),
        entropy_gradient=entropy
        and (loss.rewards_entropy or _others_read_entropy(spec, trainer, assumptions)),
        float32=loss.float32_head,
    )
    return calls.Call(assumptions, model, inputs, request, loss.refusal)


def _micro_batch(trainer: OnlineTrainer) -> Inputs | None:
    """That of TRL's own loss, if it is the caller. The prefetch thread's trainer shares this one's state."""
    return None if threads.thread.is_background else progress.of(trainer).micro_batch


def _others_read_entropy(spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions) -> bool:
    """With TRL's own head entropy always has a gradient, which any code but TRL's loss could use."""
    if not assumptions.hold(spec.online.entropy):
        return True
    return releases.has(spec.online.entropy.version_range) and _micro_batch(trainer) is None


def _padding_may_be_read(spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions) -> bool:
    if _micro_batch(trainer) is not None:
        return not assumptions.hold(spec.online.padding_in_loss)
    if not assumptions.hold(spec.online.padding):
        return True
    if releases.has(spec.online.padding.version_range) and (caller := authors.caller(_TRLS_CALLERS)):
        assumptions.announce(f"{caller}, which asks for log-probs itself", [spec.online.padding])
        return True
    return False


def _run(spec: OnlineSpec, trainer: OnlineTrainer, call: calls.Call) -> object:
    inputs, coming = _micro_batch(trainer), None
    if inputs is not None and torch.is_grad_enabled():
        idle = foresight.no_grad_rows(spec, trainer, call.assumptions, inputs)
        call = dataclasses.replace(call, no_grad_rows=idle)
        coming = foresight.of(spec, trainer, call.assumptions, inputs)
    job = call.prepare()
    if inputs is not None:
        regrouping.undo_unless_packed(trainer)
    if job is None:
        return call.stock()
    if inputs is not None:
        return call.answer(job, call.score(job, coming))
    rows = min(len(job.batch.input_ids), trainer.args.per_device_train_batch_size)  # of stock's pass
    job = job._replace(batch=dataclasses.replace(job.batch, stock_tokens=rows * job.batch.width))
    step = steps.of(trainer)
    if step is None or step.is_in_loss or torch.is_grad_enabled() or job.batch.media:
        return call.answer(job, call.score(job))
    spends = steps.may_spend(step, call.assumptions, job.model, job.plan)
    return call.answer(job, step.recovering(job.score, functools.partial(_in_passes_of, rows, job), spends))


def _in_passes_of(rows: int, job: Job) -> Scores:
    """For what `rows_per_pass` has joined, after it has run out of memory."""
    batch, parts = job.batch, []
    if batch.aux_loss or scorer.obstacle(job.plan, batch):  # then nothing was joined
        return job.score()
    for start in range(0, len(batch.input_ids), rows):
        chosen = slice(start, start + rows)
        part = dataclasses.replace(
            batch, support_ids=None if batch.support_ids is None else batch.support_ids[chosen]
        )
        parts.append(
            job._replace(batch=part.with_tables(HostBatch._make(x[chosen] for x in batch.host))).score()
        )
    return concatenated(parts)
