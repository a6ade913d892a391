"""KTO's model calls. A batch is scored twice, with its own and with mismatched completions.

The first of the two calls scores both where that pays and fits. Else it caches the prompts' KV.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import nn

from regraft.core import notices, state
from regraft.engine.attention.packed import PrefixCache
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model import info
from regraft.engine.model.wrappers import adapter_state, find_language_model, without_ddp
from regraft.engine.probe import live
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch, Scores, stack
from regraft.engine.scoring.job import Job
from regraft.trainers.kto import SPEC, joining, optimizations
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.shared.joining import Foresight, from_tables
from regraft.upstream import losses, releases
from regraft.upstream.trainers import Inputs, KTOTrainer

_METRICS = frozenset({"mean_logits", "entropy"})


@dataclasses.dataclass
class _FirstPass:
    """The first of two calls. What it leaves is valid for its batch, its model and its adapter."""

    rows: Inputs
    weights: tuple[int, str]
    later: Sequence[Inputs] | None = None  # the micro-batches that it has scored too, once it has run
    prefix_cache: PrefixCache | None = None
    ahead: joining.Ahead | None = None


@dataclasses.dataclass
class _Pairing:
    first_pass: _FirstPass | None = None
    kl_is_due: bool = False


def policy(
    trainer: KTOTrainer,
    model: nn.Module,
    rows: Inputs,
    return_outputs: bool,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    refusal = "return_outputs asks for the logits themselves" if return_outputs else None
    inputs = calls.named(args, kwargs)
    scored = _scored(trainer, rows, _name_of(inputs["input_ids"], rows))
    return _run(trainer, model, rows, inputs, scored, _METRICS, refusal)


def plain(trainer: KTOTrainer, model: nn.Module, rows: Inputs, /, *args: object, **kwargs: object) -> object:
    """The reference's rows, and anyone's mismatched rows: only log-probs are read."""
    inputs = calls.named(args, kwargs)
    return _run(trainer, model, rows, inputs, _scored(trainer, rows, _name_of(inputs["input_ids"], rows)))


def fused_policy(trainer: KTOTrainer, model: nn.Module, rows: Inputs, /, **inputs: object) -> object:
    return _run(trainer, model, rows, inputs, None, _METRICS)


def fused_plain(trainer: KTOTrainer, model: nn.Module, rows: Inputs, /, **inputs: object) -> object:
    return _run(trainer, model, rows, inputs, None)


def kl_goes_last(trainer: KTOTrainer) -> bool:
    """Asked before the policy's pass; `kl_is_due` then gives the same answer, whatever that pass changes."""
    assumptions = Assumptions(SPEC, trainer, trainer.model)
    goes_last = (
        trainer.calculate_KL and _order_is_free(trainer) and assumptions.hold(optimizations.PREFIX_REUSE)
    )
    goes_last = not calls.on_any_rank(trainer.model_wrapped, not goes_last)
    _pairing(trainer).kl_is_due = goes_last
    return goes_last


def kl_is_due(trainer: KTOTrainer) -> bool:
    return _pairing(trainer).kl_is_due


def _pairing(trainer: KTOTrainer) -> _Pairing:
    return state.part(trainer.accelerator, _Pairing)  # some releases' trainer is a dataclass, with no hash


def _order_is_free(trainer: KTOTrainer) -> bool:
    """Dynamic RoPE remembers the widths that it has seen, and a doubted layer may draw random numbers."""
    known = None if live.is_doubted(trainer.model) else info.of(trainer.model)
    return known is not None and not known.has_dynamic_rope and not info.training_obstacle(trainer.model)


def after_policy(model: nn.Module) -> nn.Module:
    """Between a forward pass and its backward pass, DDP must not broadcast buffers."""
    return without_ddp(model)


def _run(
    trainer: KTOTrainer,
    model: nn.Module,
    rows: Inputs,
    inputs: Inputs,
    scored: torch.Tensor | None,
    extras: frozenset[str] = frozenset(),
    refusal: str | None = None,
) -> object:
    refusal = refusal or losses.unknown(trainer.loss_type, losses.KTO)
    call = calls.Call(
        Assumptions(SPEC, trainer, model), model, inputs, Request(extras=extras), refusal, scored
    )
    first_pass = _pair(trainer, call, rows)  # before it is known whether either call runs stock
    is_first = first_pass is _pairing(trainer).first_pass

    def score(job: Job, later: Sequence[Inputs]) -> Scores:
        if first_pass is None:
            return job.score()
        return _first(trainer, first_pass, job, name, later) if is_first else _second(first_pass, job)

    name = _name_of(inputs["input_ids"], rows)
    foresight = Foresight(_batch_of(trainer, name), score=score)
    if first_pass and first_pass.later is not None:  # what the first call left is for the same micro-batches
        coming = [rows, *first_pass.later]
        foresight = dataclasses.replace(
            foresight, coming=lambda: coming, is_scored=bool(first_pass.later and first_pass.ahead)
        )
    return call.run(foresight)


def _name_of(ids: torch.Tensor, rows: Inputs) -> str:
    return next((name for name in rows if rows[name] is ids), "")


def _scored(trainer: KTOTrainer, rows: Inputs, name_of_ids: str) -> torch.Tensor:
    prefix = "KL_" if name_of_ids.startswith("KL_") else ""
    if f"{prefix}completion_mask" in rows:
        return rows[f"{prefix}completion_mask"]
    return rows[f"{prefix}completion_labels"] != releases.read(
        trainer, KTOTrainer, "label_pad_token_id", -100
    )


def _batch_of(trainer: KTOTrainer, name_of_ids: str) -> Callable[[Inputs, Batch], Batch]:
    def tables(rows: Inputs) -> list[object]:
        ids, mask = rows.get(name_of_ids), rows.get(name_of_ids.replace("input_ids", "attention_mask"))
        return [] if ids is None else [ids, mask, _scored(trainer, rows, name_of_ids)]

    return from_tables(tables)


def _other_half(trainer: KTOTrainer, rows: Inputs, name_of_ids: str) -> Batch | None:
    """The mismatched rows for the batch's own, and the other way round."""
    name = name_of_ids.removeprefix("KL_") if name_of_ids.startswith("KL_") else f"KL_{name_of_ids}"
    ids, mask = rows.get(name), rows.get(name.replace("input_ids", "attention_mask"))
    return None if ids is None or mask is None else Batch(ids, mask, _scored(trainer, rows, name))


def _pair(trainer: KTOTrainer, call: calls.Call, rows: Inputs) -> _FirstPass | None:
    """The record of the last call if this is the second of its pair, or else a new record."""
    pairing = _pairing(trainer)
    first, pairing.first_pass = pairing.first_pass, None
    if not (
        trainer.calculate_KL and _order_is_free(trainer) and call.assumptions.hold(optimizations.PREFIX_REUSE)
    ):
        return None
    weights = id(find_language_model(call.model)), adapter_state(call.model)
    if first and first.rows is rows and first.weights == weights:
        return first
    pairing.first_pass = _FirstPass(rows, weights)
    return pairing.first_pass


def _first(
    trainer: KTOTrainer, first_pass: _FirstPass, job: Job, name: str, later: Sequence[Inputs]
) -> Scores:
    """Only the first of two passes caches: what nobody reuses would last through the backward pass."""
    halves = list(filter(None, (_other_half(trainer, rows, name) for rows in (first_pass.rows, *later))))
    other = None if len(halves) <= len(later) else stack(halves, job.batch.stock_size) if later else halves[0]
    if other and (joined := joining.score(job, other)):
        scores, first_pass.ahead = joined
    else:
        scores = scorer.score(*job, cache_prefixes=True)
        first_pass.prefix_cache = scores.prefix_cache
    first_pass.later = later
    return dataclasses.replace(scores, prefix_cache=None)


def _second(first: _FirstPass, job: Job) -> Scores:
    cache, first.prefix_cache = first.prefix_cache, None  # it must not outlast a pass that runs out of memory
    if first.ahead and job.plan.tier == "packed" and first.ahead.answers(job.batch, job.request):
        notices.count("kto", "passes shared with the KL rows")
        return first.ahead.scores
    if cache is None or torch.is_grad_enabled():
        return job.score()
    notices.count("kto", "passes that borrowed their prompts")
    return job.score(cache)
