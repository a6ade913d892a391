"""The reward models that a trainer calls. A group's texts share their prompt."""

import torch
from torch import Tensor, nn

from regraft.core import notices, threads
from regraft.engine.errors import Unsupported
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.shared import classifiers
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import OnlineTrainer


def rewards(spec: OnlineSpec, trainer: OnlineTrainer, model: nn.Module, /, **inputs: Tensor) -> object:
    optimization = spec.online.reward_models
    try:
        if threads.thread.is_background:  # the probe would reset the generator that training draws from
            raise Unsupported("it runs beside training")
        # What the probe and the kernels keep must serve passes with gradients too.
        with torch.inference_mode(False), torch.no_grad():
            return classifiers.packed(Assumptions(spec, trainer, model), optimization, model, inputs)
    except Unsupported as reason:
        notices.count(optimization.patch, "stock")
        if str(reason):  # no error in a strict run: many are encoders, which nobody expects to be packed
            notices.warn(optimization.patch, f"{type(model).__name__} scores padded rows, because {reason}")
    return model(**inputs)
