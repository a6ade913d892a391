"""RLOO's own hooks. The rest are those in `online`, to which its rules hand this spec."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.core import notices, state
from regraft.engine.model import info
from regraft.engine.model.wrappers import find_language_model
from regraft.engine.probe import live
from regraft.trainers.rloo import SPEC as SPEC
from regraft.trainers.rloo import optimizations
from regraft.trainers.shared import verdict
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import OnlineTrainer


@dataclass
class _Sampled:
    run: object = None  # the trainer's state, which each call of `train` makes anew
    step: int = 0


def note_sampling(trainer: OnlineTrainer) -> None:
    if trainer.model.training:
        sampled = state.part(trainer.accelerator, _Sampled)
        sampled.run, sampled.step = trainer.state, trainer.state.global_step


def old_log_probs(trainer: OnlineTrainer, stored: Tensor, current: Tensor) -> Tensor:
    """Until the weights move, the two are sums of the same terms, and stock rounds both alike.

    Passes that are packed in different ways do not. In half precision the difference grows with a
    completion's length, until it would clip rows that are on policy.
    """
    if not _rounds(trainer) or not _is_on_policy(trainer):
        return stored
    if not Assumptions(SPEC, trainer, trainer.model).hold(optimizations.EXACT_RATIO):
        return stored
    notices.count(SPEC.name, "exact ratios")
    return current.detach()


def _rounds(trainer: OnlineTrainer) -> bool:
    if isinstance(verdict.of(trainer), verdict.OnTrial):  # which is in float32, and answers for every type
        return True
    language_model = find_language_model(trainer.model)
    in_half = language_model is not None and language_model.dtype != torch.float32
    return in_half or trainer.accelerator.mixed_precision != "no"


def _is_on_policy(trainer: OnlineTrainer) -> bool:
    known = info.of(trainer.model)
    if known is None or known.has_dynamic_rope or live.is_doubted(trainer.model):
        return False
    if not trainer.model.training:
        return True
    if known.has_dropout or info.training_obstacle(trainer.model):
        return False
    sampled = state.part(trainer.accelerator, _Sampled)
    return sampled.step == trainer.state.global_step and sampled.run is trainer.state
