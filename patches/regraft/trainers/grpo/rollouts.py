"""GRPO's call of `generate`."""

from typing import Any

import torch

from regraft.core import notices, threads
from regraft.engine import devices, models
from regraft.engine.generation import decoding, eligibility, generating, replaying
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported
from regraft.trainers.grpo import SPEC, savings
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import GRPOTrainer

_PATCH = "grpo-rollouts"
_NOT_REPLAYED = "decoding is not replayed, so each token is started from Python, because {}"
_NO_CONTEXT = (
    "with gradient checkpointing on, these releases of TRL and transformers sample each token without its "
    "context, and so does this run. Set gradient_checkpointing=False, or upgrade TRL to 0.22 or later"
)


def generate(trainer: GRPOTrainer, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if calls.on_any_rank(model, not Assumptions(SPEC, trainer, model).hold(savings.ROLLOUTS)):
        notices.count(_PATCH, "stock")
        return model.generate(*args, **kwargs)
    inputs = calls.named(args, kwargs)
    device = inputs["input_ids"].device
    rounds = torch.is_autocast_enabled(device.type) or devices.rounds_float32(device)
    in_float32 = trainer.accelerator.mixed_precision == "no" and not rounds
    try:
        plan = eligibility.plan_for(model, inputs, in_float32)
    except eligibility.StockLosesContext:
        notices.count(_PATCH, "stock")
        notices.warn(_PATCH, _NO_CONTEXT)
        return model.generate(*args, **kwargs)
    except Unsupported as reason:
        calls.stock(_PATCH, str(reason))
        return model.generate(*args, **kwargs)
    if devices.acts_as_gpu(device):
        plan = _with_replay(model, plan, inputs)
    result, counts = generating.generate(model, plan, inputs)
    for event, times in {"packed": 1, **counts}.items():
        notices.count(_PATCH, event, times)
    history = decoding.history_of(models.language_model(model))
    if counts[replaying.OUT_OF_MEMORY]:
        notices.warn(_PATCH, _NOT_REPLAYED.format("a recording ran out of memory"))
    if history.refusal:
        notices.warn(_PATCH, _NOT_REPLAYED.format(history.refusal))
    if history.failure:
        notices.fallback(_PATCH, _NOT_REPLAYED.format(history.failure))
    return result


def _with_replay(model: Any, plan: Plan, inputs: dict[str, Any]) -> Plan:
    try:
        if threads.thread.is_background:  # a capture would take over the generator that training draws from
            raise Unsupported("it runs beside training")
        return eligibility.with_replay(model, plan, inputs)
    except Unsupported as reason:
        notices.warn(_PATCH, _NOT_REPLAYED.format(reason))
        return plan
