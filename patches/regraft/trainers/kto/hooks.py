"""KTO's model calls. A batch is scored twice, with its own and with mismatched completions.

The first of the two calls scores both where that pays and fits. Else it lends the prompts' keys.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import nn

from regraft.core import notices, state
from regraft.engine import models, traits
from regraft.engine.attention.packed import KeyStore
from regraft.engine.head.softmax import Request
from regraft.engine.scoring import joining, scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.plan import Plan
from regraft.trainers.kto import SPEC, savings
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import losses, releases
from regraft.upstream.trainers import Inputs, KTOTrainer

_METRICS = frozenset({"mean_logits", "entropy"})


@dataclasses.dataclass
class _Offer:
    """The first of two calls. What it leaves is valid for its batch, its model and its adapter."""

    rows: Inputs
    weights: tuple[int, str]
    keys: KeyStore | None = None
    ahead: joining.Ahead | None = None


@dataclasses.dataclass
class _Pairing:
    offer: _Offer | None = None
    kl_is_due: bool = False


def policy(
    trainer: KTOTrainer, model: nn.Module, rows: Inputs, return_outputs: bool, /, *args: Any, **kwargs: Any
) -> Any:
    refusal = "return_outputs asks for the logits themselves" if return_outputs else None
    call = _call(trainer, model, rows, calls.named(args, kwargs), _METRICS, refusal)
    return call.logits(_scored(trainer, rows, _name_of(call.inputs["input_ids"], rows)))


def plain(trainer: KTOTrainer, model: nn.Module, rows: Inputs, /, *args: Any, **kwargs: Any) -> Any:
    """The reference's rows, and anyone's mismatched rows: only log-probs are read."""
    call = _call(trainer, model, rows, calls.named(args, kwargs))
    return call.logits(_scored(trainer, rows, _name_of(call.inputs["input_ids"], rows)))


def fused_policy(trainer: KTOTrainer, model: nn.Module, rows: Inputs, /, **inputs: Any) -> Any:
    return _call(trainer, model, rows, inputs, _METRICS).fused()


def fused_plain(trainer: KTOTrainer, model: nn.Module, rows: Inputs, /, **inputs: Any) -> Any:
    return _call(trainer, model, rows, inputs).fused()


def kl_goes_last(trainer: KTOTrainer) -> bool:
    """Asked before the policy's pass; `kl_is_due` then gives the same answer, whatever that pass changes."""
    assumptions = Assumptions(SPEC, trainer, trainer.model)
    goes_last = trainer.calculate_KL and _order_is_free(trainer) and assumptions.hold(savings.LENDING)
    goes_last = not calls.on_any_rank(trainer.model_wrapped, not goes_last)
    _pairing(trainer).kl_is_due = goes_last
    return goes_last


def kl_is_due(trainer: KTOTrainer) -> bool:
    return _pairing(trainer).kl_is_due


def _pairing(trainer: KTOTrainer) -> _Pairing:
    return state.part(trainer.accelerator, _Pairing)  # some releases' trainer is a dataclass, with no hash


def _order_is_free(trainer: KTOTrainer) -> bool:
    """Dynamic RoPE remembers the widths that it has seen."""
    known = traits.of(trainer.model)
    return known is not None and not known.rope_follows_length and not traits.passing_obstacle(trainer.model)


def after_policy(model: nn.Module) -> nn.Module:
    """Between a forward pass and its backward pass, DDP must not broadcast buffers."""
    return models.without_ddp(model)


def _call(
    trainer: KTOTrainer,
    model: nn.Module,
    rows: Inputs,
    inputs: dict[str, Any],
    extras: frozenset[str] = frozenset(),
    refusal: str | None = None,
) -> calls.Call:
    refusal = refusal or losses.unknown(trainer.loss_type, losses.KTO)
    assumptions = Assumptions(SPEC, trainer, model)
    score = _sharing_prompts(trainer, assumptions, model, rows)
    return calls.Call(assumptions, model, inputs, Request(extras=extras), refusal, score)


def _name_of(ids: torch.Tensor, rows: Inputs) -> str:
    return next((name for name in rows if rows[name] is ids), "")


def _scored(trainer: KTOTrainer, rows: Inputs, name_of_ids: str) -> torch.Tensor:
    prefix = "KL_" if name_of_ids.startswith("KL_") else ""
    if f"{prefix}completion_mask" in rows:
        return rows[f"{prefix}completion_mask"]
    return rows[f"{prefix}completion_labels"] != releases.read(
        trainer, KTOTrainer, "label_pad_token_id", -100
    )


def _other_half(trainer: KTOTrainer, rows: Inputs, batch: Batch) -> Batch | None:
    """The mismatched rows for the batch's own, and the other way round."""
    name = _name_of(batch.input_ids, rows)
    name = name.removeprefix("KL_") if name.startswith("KL_") else f"KL_{name}"
    ids, mask = rows.get(name), rows.get(name.replace("input_ids", "attention_mask"))
    return None if ids is None or mask is None else Batch(ids, mask, _scored(trainer, rows, name))


def _sharing_prompts(
    trainer: KTOTrainer, assumptions: Assumptions, model: nn.Module, rows: Inputs
) -> calls.Score:
    """Only the first of two passes lends: keys that nobody takes would last through the backward pass.

    Passes are paired here, before it is known whether either runs stock.
    """
    pairing = _pairing(trainer)
    first, pairing.offer = pairing.offer, None
    if not (trainer.calculate_KL and _order_is_free(trainer) and assumptions.hold(savings.LENDING)):
        return scorer.score
    weights = id(models.language_model(model)), models.adapter_state(model)
    if first and first.rows is rows and first.weights == weights:
        return functools.partial(_second, first)
    pairing.offer = _Offer(rows, weights)
    return functools.partial(_first, trainer, pairing.offer)


def _first(
    trainer: KTOTrainer, offer: _Offer, model: nn.Module, plan: Plan, batch: Batch, request: Request
) -> Scores:
    later = _other_half(trainer, offer.rows, batch)
    if later and (joined := joining.score(model, plan, batch, later, request)):
        scores, offer.ahead = joined
        return scores
    scores = scorer.score(model, plan, batch, request, lend=True)
    offer.keys = scores.keys
    return dataclasses.replace(scores, keys=None)


def _second(first: _Offer, model: nn.Module, plan: Plan, batch: Batch, request: Request) -> Scores:
    keys, first.keys = first.keys, None  # lazy logits keep their call, and so the offer, alive
    if first.ahead and plan.tier == "packed" and first.ahead.answers(batch, request):
        notices.count("kto", "passes shared with the KL rows")
        return first.ahead.scores
    if keys is None or torch.is_grad_enabled():
        return scorer.score(model, plan, batch, request)
    notices.count("kto", "passes that borrowed their prompts")
    return scorer.score(model, plan, batch, request, lender=keys)
