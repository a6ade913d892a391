"""GRPO's model calls: for the policy, the old policy and the reference."""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from regraft import notices
from regraft.hooks import calls, grpo_loss, lookahead, restating
from regraft.scoring import models, probe, ranks, scorer, traits
from regraft.scoring.batch import Batch, Scores
from regraft.scoring.plan import Plan
from regraft.scoring.softmax import Request
from regraft.scoring.unsupported import Unsupported

_loss_inputs: ContextVar[dict[str, Any] | None] = ContextVar("loss_inputs", default=None)


def for_loss(inputs: dict[str, Any], compute: Callable[[], Any]) -> Any:
    """Let the model call inside `compute` see the micro-batch, and so its advantages."""
    token = _loss_inputs.set(inputs)
    try:
        return restating.remembered(compute)
    finally:
        _loss_inputs.reset(token)


def logits(trainer: Any, model: nn.Module, completion_width: int, entropy: bool, /, **inputs: Any) -> Any:
    scored = inputs["attention_mask"].clone()
    scored[:, :-completion_width] = 0
    return _call(trainer, model, inputs, entropy).logits(scored)


def fused(trainer: Any, model: nn.Module, entropy: bool, /, **inputs: Any) -> Any:
    return _call(trainer, model, inputs, entropy, trainer.args.cast_lm_head_to_fp32).fused()


def rows_per_pass(
    trainer: Any, model: nn.Module, ids: Tensor, mask: Tensor, completion_width: int, rows: int, extra: Any
) -> int:
    """Without gradients, score as many micro-batches at once as pack into the tokens of one."""
    call = _call(trainer, model, {"input_ids": ids}, entropy=False)
    if (
        torch.is_grad_enabled()
        or rows >= len(ids)
        or call.refusal
        or getattr(trainer, "aux_loss_enabled", False)
    ):
        return rows
    try:
        plan = probe.plan_for(model, ids.device, rival=call.rival())
    except Unsupported:
        return rows
    scored = mask.clone()
    scored[:, :-completion_width] = 0
    best = rows
    is_text = extra is None and not hasattr(models.language_model(model).config, "vision_config")
    if (
        is_text
        and not plan.traits.draws_per_pass
        and not traits.passing_obstacle(model)
        and scorer.obstacle(plan, Batch(ids, mask, scored)) is None
    ):
        count = lookahead.token_counter(ids[:, :-completion_width], mask)
        for size in range(2 * rows, min(len(ids), max(rows, trainer.num_generations)) + 1, rows):
            if all(count(slice(at, at + size)) <= rows * ids.shape[1] for at in range(0, len(ids), size)):
                best = size
    return ranks.smallest(best) if plan.sharded else best


def _call(
    trainer: Any, model: nn.Module, inputs: dict[str, Any], entropy: bool, float32: bool = False
) -> calls.Call:
    request = Request(
        temperature=trainer.temperature,
        extras=frozenset(["entropy"] if entropy else []),
        entropy_gradient=entropy and grpo_loss.may_differentiate_entropy(trainer),
        float32=float32,
    )
    refusal = calls.unknown_loss(trainer.loss_type, grpo_loss.known_types())
    return calls.Call("grpo", model, inputs, request, refusal, functools.partial(_score, trainer))


def _score(trainer: Any, model: nn.Module, plan: Plan, batch: Batch, request: Request) -> Scores:
    inputs = _loss_inputs.get()
    if inputs is None or not torch.is_grad_enabled():
        return scorer.score(model, plan, batch, request)
    if reason := grpo_loss.why_unknown(trainer):
        notices.note("grpo", f"each micro-batch is scored whole and by itself, because {reason}")
        return scorer.score(model, plan, batch, request)
    batch = dataclasses.replace(batch, idle=grpo_loss.idle_rows(trainer, inputs))
    return lookahead.score(trainer, inputs, model, plan, batch, request)
