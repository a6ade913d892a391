"""The reward trainer's model call."""

from torch import Tensor, nn

from regraft.engine.errors import Unsupported
from regraft.trainers.reward import SPEC
from regraft.trainers.shared import calls, classifiers, steps
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream.trainers import Trainer


def rewards(trainer: Trainer, model: nn.Module, /, **inputs: Tensor) -> object:
    texts = {name: value for name, value in inputs.items() if name != "margin"}  # which only the loss reads
    try:
        return classifiers.packed(Assumptions(SPEC, trainer, model), SPEC.packing, model, texts)
    except Unsupported as reason:
        calls.stock(SPEC.name, str(reason))
    return steps.stock_pass(trainer, lambda: model(**inputs))
