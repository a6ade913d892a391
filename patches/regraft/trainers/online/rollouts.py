"""A trainer's calls of `generate`."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch import nn

from regraft.core import notices, threads
from regraft.core.changes import overriding
from regraft.engine import memory
from regraft.engine.device import autocasts, kernels_of, uses_tf32
from regraft.engine.errors import Unsupported
from regraft.engine.generation import decode, eligibility
from regraft.engine.generation import generate as generation
from regraft.engine.graphs import replay
from regraft.engine.model.wrappers import unwrap
from regraft.engine.scoring.plan import Plan
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.spec import TrainerSpec
from regraft.upstream.trainers import GRPOTrainer, Trainer

Result = TypeVar("Result")

_NO_GRAPHS = "decoding runs without CUDA graphs, so each token's kernels are launched from Python, because {}"
_NO_MEMORY = (
    "capturing a CUDA graph ran out of memory. Generate fewer rows at once: lower generation_batch_size or "
    "steps_per_generation, which is gradient_accumulation_steps unless you set it"
)
_NO_CONTEXT = (
    "with gradient checkpointing on, these releases of TRL and transformers sample each token without its "
    "context, and so does this run. Take repair-sampling-context out of REGRAFT_DISABLE, or set "
    "gradient_checkpointing=False"
)
_BESIDE_TRAINING = (
    "it runs beside training. Unless rewards or tools take most of a step, that is likely to be slower than "
    "without async_grpo_prefetch"
)
_NO_TURNS = "each tool turn prefills its whole history again, because {}"
_NO_ROOM = f"the KV cache is larger than the share of free memory that {memory.VARIABLE} allows"
_NOTHING_SPARE = (
    "under async_grpo_prefetch tools run beside training, where no GPU memory is spare for a KV cache"
)


class _Current(threading.local):
    episode: generation.Episode | None = None


_current = _Current()


def episode(trainer: GRPOTrainer, sample: Callable[[], Result]) -> Result:
    return in_turns(sample) if trainer.tools or trainer.rollout_func is not None else sample()


def in_turns(sample: Callable[[], Result]) -> Result:
    """Keep the KV cache from one of `sample`'s calls of `generate` to the next."""
    with closing(generation.Episode()) as turns, overriding(_current, "episode", turns):
        return sample()


def generate(spec: TrainerSpec, trainer: Trainer, model: Any, /, *args: object, **kwargs: object) -> object:
    patch = spec.rollouts.patch
    if calls.on_any_rank(model, not Assumptions(spec, trainer, model).hold(spec.rollouts)):
        notices.count(patch, "stock")
        return _as_stock(model, args, kwargs)
    inputs = calls.named(args, kwargs)
    device = inputs["input_ids"].device
    rounds = autocasts(device) or uses_tf32(device)
    in_float32 = trainer.accelerator.mixed_precision == "no" and not rounds
    try:
        plan = eligibility.plan_for(model, inputs, in_float32, trainer.state)
    except eligibility.StockLosesContext:
        notices.count(patch, "stock")
        notices.warn(patch, _NO_CONTEXT)
        return _as_stock(model, args, kwargs)
    except Unsupported as reason:
        calls.stock(patch, str(reason))
        return _as_stock(model, args, kwargs)
    if kernels_of(device).capture:
        plan = _with_graphs(patch, model, plan, device)
    turns = _current.episode
    no_room = _NOTHING_SPARE if threads.thread.is_background else _NO_ROOM
    obstacle = turns and (
        eligibility.obstacle_to_turns(model, plan, inputs) if memory.can_hold(device, 1) else no_room
    )
    if turns and obstacle:
        turns.close()
    result, counts = generation.generate(model, plan, inputs, None if obstacle else turns)
    if turns and not obstacle and not memory.can_hold(device, turns.nbytes):  # a tool may need the GPU too
        turns.close()
        obstacle = _NO_ROOM
    if obstacle:
        notices.warn(patch, _NO_TURNS.format(obstacle))
    for event, times in {"packed": 1, **counts}.items():
        notices.count(patch, event, times)
    history = decode.history_of(unwrap(model))
    if counts[replay.OUT_OF_MEMORY]:
        notices.warn(patch, _NO_GRAPHS.format(_NO_MEMORY))
    if history.refusal:
        notices.warn(patch, _NO_GRAPHS.format(history.refusal))
    if history.failure:
        notices.fallback(patch, _NO_GRAPHS.format(history.failure))
    return result


def _as_stock(model: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if _current.episode:
        _current.episode.close()
    return model.generate(*args, **kwargs)


def _with_graphs(patch: str, model: nn.Module, plan: Plan, device: torch.device) -> Plan:
    try:
        if threads.thread.is_background:  # a capture would take over the generator that training draws from
            raise Unsupported(_BESIDE_TRAINING)
        return eligibility.with_graphs(model, plan, device)
    except Unsupported as reason:
        notices.warn(patch, _NO_GRAPHS.format(reason))
        return plan
