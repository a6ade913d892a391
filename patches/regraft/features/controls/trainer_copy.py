"""A second trainer object for background sampling, whose model is a snapshot of the policy."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from regraft.upstream.trainers import GRPOTrainer

_TABLES = ("_logs", "_textual_logs")  # the completions that TRL prints, under its name in each era
_COLLECTED = ("_metrics", "_pending_metrics", "_pending_extra_logs", *_TABLES)


def make(trainer: GRPOTrainer, model: torch.nn.Module, *, scores_reference: bool) -> GRPOTrainer:
    clone = copy.copy(trainer)
    clone.model = clone.model_wrapped = model
    clone.state = copy.copy(trainer.state)
    for name in _COLLECTED:
        if name in vars(trainer):
            setattr(clone, name, _emptied(vars(trainer)[name]))
    if not scores_reference:
        clone.beta = 0.0
    return clone


@contextmanager
def vllm_on_snapshot(trainer: GRPOTrainer, clone: GRPOTrainer) -> Iterator[None]:
    """vLLM takes its weights from the snapshot meanwhile."""
    generation = getattr(trainer, "vllm_generation", None)
    if generation is not None:
        own_model, generation.model = generation.model, clone.model
    try:
        yield
    finally:
        if generation is not None:
            generation.model = own_model
        if trainer.use_vllm:
            trainer._last_loaded_step = clone._last_loaded_step


def show_completions(trainer: GRPOTrainer, clone: GRPOTrainer) -> None:
    vars(trainer).update({name: vars(clone)[name] for name in _TABLES if name in vars(clone)})


def _emptied(collection: object) -> object:
    if isinstance(collection, defaultdict):
        return defaultdict(collection.default_factory)
    if isinstance(collection, dict):
        return {key: _emptied(value) for key, value in collection.items()}
    return deque(maxlen=collection.maxlen) if isinstance(collection, deque) else []
