"""A trainer's call of `generate`."""

from typing import Any

import torch

from regraft.core import notices, threads
from regraft.engine import devices, models
from regraft.engine.generation import decoding, eligibility, generating, replaying
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import OnlineTrainer

_NOT_REPLAYED = "decoding is not replayed, so each token is started from Python, because {}"
_NO_MEMORY = (
    "a recording ran out of memory. Generate fewer rows at once: lower generation_batch_size or "
    "steps_per_generation, which is gradient_accumulation_steps unless you set it"
)
_NO_CONTEXT = (
    "with gradient checkpointing on, these releases of TRL and transformers sample each token without its "
    "context, and so does this run. Take repair-sampling-context out of REGRAFT_DISABLE, or set "
    "gradient_checkpointing=False"
)


def generate(spec: OnlineSpec, trainer: OnlineTrainer, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    patch = spec.online.rollouts.patch
    if calls.on_any_rank(model, not Assumptions(spec, trainer, model).hold(spec.online.rollouts)):
        notices.count(patch, "stock")
        return model.generate(*args, **kwargs)
    inputs = calls.named(args, kwargs)
    device = inputs["input_ids"].device
    rounds = torch.is_autocast_enabled(device.type) or devices.rounds_float32(device)
    in_float32 = trainer.accelerator.mixed_precision == "no" and not rounds
    try:
        plan = eligibility.plan_for(model, inputs, in_float32)
    except eligibility.StockLosesContext:
        notices.count(patch, "stock")
        notices.warn(patch, _NO_CONTEXT)
        return model.generate(*args, **kwargs)
    except Unsupported as reason:
        calls.stock(patch, str(reason))
        return model.generate(*args, **kwargs)
    if devices.acts_as_gpu(device):
        plan = _with_replay(patch, model, plan, inputs)
    result, counts = generating.generate(model, plan, inputs)
    for event, times in {"packed": 1, **counts}.items():
        notices.count(patch, event, times)
    history = decoding.history_of(models.language_model(model))
    if counts[replaying.OUT_OF_MEMORY]:
        notices.warn(patch, _NOT_REPLAYED.format(_NO_MEMORY))
    if history.refusal:
        notices.warn(patch, _NOT_REPLAYED.format(history.refusal))
    if history.failure:
        notices.fallback(patch, _NOT_REPLAYED.format(history.failure))
    return result


def _with_replay(patch: str, model: Any, plan: Plan, inputs: dict[str, Any]) -> Plan:
    try:
        if threads.thread.is_background:  # a capture would take over the generator that training draws from
            raise Unsupported("it runs beside training")
        return eligibility.with_replay(model, plan, inputs)
    except Unsupported as reason:
        notices.warn(patch, _NOT_REPLAYED.format(reason))
        return plan
