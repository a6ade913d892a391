"""The reward trainer's model call."""

from typing import Any

from torch import nn

from regraft.engine.unsupported import Unsupported
from regraft.trainers.reward import SPEC
from regraft.trainers.shared import calls, classifiers
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import Trainer


def rewards(trainer: Trainer, model: nn.Module, /, **inputs: Any) -> Any:
    texts = {name: value for name, value in inputs.items() if name != "margin"}  # which only the loss reads
    try:
        return classifiers.packed(Assumptions(SPEC, trainer, model), SPEC.packing, model, texts)
    except Unsupported as reason:
        calls.stock(SPEC.name, str(reason))
    return model(**inputs)
