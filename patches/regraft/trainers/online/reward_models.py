"""The reward models that a trainer calls. A group's texts share their prompt."""

from typing import Any

import torch
from torch import nn

from regraft.core import notices, threads
from regraft.engine.unsupported import Unsupported
from regraft.trainers.online.spec import OnlineSpec
from regraft.trainers.shared import classifiers
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import OnlineTrainer


def rewards(spec: OnlineSpec, trainer: OnlineTrainer, model: nn.Module, /, **inputs: Any) -> Any:
    saving = spec.online.reward_models
    try:
        if threads.thread.is_background:  # the probe would reset the generator that training draws from
            raise Unsupported("it runs beside training")
        # What the probe and the kernels keep must serve passes with gradients too.
        with torch.inference_mode(False), torch.no_grad():
            return classifiers.packed(Assumptions(spec, trainer, model), saving, model, inputs)
    except Unsupported as reason:
        notices.count(saving.patch, "stock")
        if str(reason):  # no error in a strict run: many are encoders, which nobody expects to be packed
            notices.warn(saving.patch, f"{type(model).__name__} scores padded rows, because {reason}")
    return model(**inputs)
