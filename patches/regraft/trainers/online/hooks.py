"""The model calls of GRPO and RLOO: for the policy, the old policy and the reference."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core import authors, threads
from regraft.core.changes import overriding
from regraft.engine import devices, ranks
from regraft.engine.head.softmax import Request
from regraft.engine.media import spelling
from regraft.engine.probe import media as media_probe
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported
from regraft.trainers.online import images, loss_traits, progress, shared_passes
from regraft.trainers.online.regrouping import before_micro_batch as before_micro_batch
from regraft.trainers.online.regrouping import regroup as regroup
from regraft.trainers.online.reward_models import rewards as rewards
from regraft.trainers.online.rollouts import generate as generate
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.online.stock_metrics import logged_as_stock as logged_as_stock
from regraft.trainers.shared import calls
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
    **inputs: Any,
) -> Any:
    call, scored = _call(spec, trainer, model, inputs, entropy), inputs["attention_mask"].clone()
    if _padding_may_be_read(spec, trainer, call.assumptions):
        call, scored = dataclasses.replace(call, is_announced=True), torch.ones_like(scored)
    scored[:, :-completion_width] = 0
    return call.logits(scored)


def fused(spec: OnlineSpec, trainer: OnlineTrainer, model: nn.Module, entropy: bool, /, **inputs: Any) -> Any:
    return _call(spec, trainer, model, inputs, entropy).fused()


def rows_per_pass(
    spec: OnlineSpec,
    trainer: OnlineTrainer,
    model: nn.Module,
    ids: Tensor,
    mask: Tensor,
    completion_width: int,
    rows: int,
    support: Any,
    arguments: dict[str, Any],
) -> int:
    """Without gradients, score as many micro-batches at once as pack into the tokens of one.

    `arguments` are those of TRL's method. Releases differ in which images and token types it takes.
    """
    most = min(len(ids), trainer.num_generations)
    if torch.is_grad_enabled() or 2 * rows > most or loss_traits.balances_experts(trainer):
        return rows
    call = _call(spec, trainer, model, {"input_ids": ids}, entropy=False)
    try:
        plan = call.plan(call.trls_head())
    except Unsupported:
        return rows
    scored = mask.clone()
    scored[:, :-completion_width] = 0
    if plan.mixers:  # they would hold all the joined rows, padded
        return rows
    media = {name: arguments[name] for name in spelling.NAMES if arguments.get(name) is not None}
    batch, best = Batch(ids, mask, scored, media), rows
    if not any(arguments.get(images.RAW) or ()):
        plan, batch = media_probe.prepared(model, plan, batch)
    elif authors.is_users(trainer._get_image_inputs):  # it may count its calls, or draw random numbers
        plan = dataclasses.replace(plan, tier="rows")
    else:
        plan, batch = _with_raw_images(trainer, model, plan, batch, arguments[images.RAW])
    if support is not None:  # TRL spreads it over the whole width of a pass
        most = min(most, max(rows, _SUPPORT_BYTES // (ids.shape[1] * support[0, 0].nbytes)))
    if (
        not plan.traits.draws_per_pass
        and not _padding_may_be_read(spec, trainer, call.assumptions)
        and scorer.obstacle(plan, batch) is None
    ):
        count = batch.token_counter(ids.shape[1] - completion_width)
        for size in range(2 * rows, most + 1, rows):
            if all(count(slice(at, at + size)) <= rows * ids.shape[1] for at in range(0, len(ids), size)):
                best = size
    return ranks.smallest(best) if plan.sharded else best


def _with_raw_images(
    trainer: OnlineTrainer, model: nn.Module, plan: Plan, batch: Batch, shown: list[Any]
) -> tuple[Plan, Batch]:
    """The plan for these images, and a batch to count tokens with, in which rows with other images differ.

    The processor is slow, so it sees only one row: that with the most images, and then the most tokens.
    """
    lengths = batch.on_host[1].sum(1)
    row = max(range(len(shown)), key=lambda row: (len(shown[row] or ()), lengths[row]))
    ids, mask, scored = (
        part[row : row + 1] for part in (batch.input_ids, batch.attention_mask, batch.scored)
    )
    media = calls.media(trainer._get_image_inputs([shown[row]], ids))
    plan, one_row = media_probe.prepared(model, plan, Batch(ids, mask, scored, media))
    if reason := scorer.obstacle(plan, one_row):
        return dataclasses.replace(plan, tier="rows", reason=reason), batch
    numbers = devices.upload(np.array(images.raw_numbers(shown)), ids.device)
    return plan, dataclasses.replace(
        batch, input_ids=batch.input_ids * (len(shown) + 1) + numbers[:, None] + 1
    )


def _call(
    spec: OnlineSpec, trainer: OnlineTrainer, model: nn.Module, inputs: dict[str, Any], entropy: bool
) -> calls.Call:
    assumptions, loss = Assumptions(spec, trainer, model), spec.loss_of(trainer)
    request = Request(
        temperature=trainer.temperature,
        extras=frozenset(["entropy"] if entropy else []),
        entropy_gradient=entropy
        and (loss.rewards_entropy or _others_read_entropy(spec, trainer, assumptions)),
        float32=loss.float32_head,
    )
    score = functools.partial(_score, spec, trainer, assumptions)
    return calls.Call(assumptions, model, inputs, request, loss.refusal, score)


def _micro_batch(trainer: OnlineTrainer) -> Inputs | None:
    """That of TRL's own loss, if it is the caller. The prefetch thread's trainer shares this one's state."""
    return None if threads.thread.is_background else progress.of(trainer).micro_batch


def _others_read_entropy(spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions) -> bool:
    """With TRL's own head entropy always has a gradient, which any code but TRL's loss could use."""
    if not assumptions.hold(spec.online.entropy):
        return True
    return releases.has(spec.online.entropy.window) and _micro_batch(trainer) is None


def _padding_may_be_read(spec: OnlineSpec, trainer: OnlineTrainer, assumptions: Assumptions) -> bool:
    if _micro_batch(trainer) is not None:
        return not assumptions.hold(spec.online.padding_in_loss)
    if not assumptions.hold(spec.online.padding):
        return True
    if releases.has(spec.online.padding.window) and (caller := authors.caller(_TRLS_CALLERS)):
        assumptions.announce(f"{caller}, which asks for log-probs itself", [spec.online.padding])
        return True
    return False


def _score(
    spec: OnlineSpec,
    trainer: OnlineTrainer,
    assumptions: Assumptions,
    model: nn.Module,
    plan: Plan,
    batch: Batch,
    request: Request,
) -> Scores:
    inputs = _micro_batch(trainer)
    if inputs is None:  # `rows_per_pass` may have joined several of stock's passes
        rows, width = batch.input_ids.shape
        stock_tokens = min(rows, trainer.args.per_device_train_batch_size) * width
        return scorer.score(model, plan, dataclasses.replace(batch, stock_tokens=stock_tokens), request)
    if not torch.is_grad_enabled():
        return scorer.score(model, plan, batch, request)
    if (idle := loss_traits.idle_rows(spec, trainer, inputs)) is not None:
        is_void = not assumptions.hold(spec.online.idle_rows)
        batch = dataclasses.replace(batch, idle=torch.zeros_like(idle) if is_void else idle)
    return shared_passes.score(spec, trainer, assumptions, inputs, model, plan, batch, request)
