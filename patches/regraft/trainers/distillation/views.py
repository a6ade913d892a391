"""Views of the distillation trainer and its config, and what differs between their releases."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Protocol

from regraft.upstream.configs import Args
from regraft.upstream.trainers import Inputs, Trainer
from regraft.upstream.views import VersionRange, view

if TYPE_CHECKING:
    from torch import nn

STABLE = ">=1.10.0"
TOOLS_SINCE = "1.11.0"
PROJECTS_PADDING = ">=1.16.0"  # its divergence does, where Triton does not run
SEVERAL_TEACHERS = ">=1.20.0"


@view("trl.DistillationConfig")
class DistillationArgs(Args, Protocol):
    use_vllm: bool


@view("trl.DistillationTrainer")
class DistillationTrainer(Trainer, Protocol):
    args: DistillationArgs
    teacher_model: Annotated["nn.Module", VersionRange("<1.20.0")]
    teacher_models: Annotated[dict[str | None, "nn.Module"], VersionRange(SEVERAL_TEACHERS)]
    tools: Annotated[list[Callable[..., object]], VersionRange(f">={TOOLS_SINCE}")]
    _step: int
    _buffered_inputs: list[Inputs]  # None before the first generation
