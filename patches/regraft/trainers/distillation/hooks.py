"""Distillation's calls of a backbone, and of TRL's divergence. Its rollouts' hook is that of `online`."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

import torch
from torch import Tensor, nn

from regraft.core import authors, notices
from regraft.engine.device import is_accelerator
from regraft.engine.errors import Unsupported
from regraft.engine.model import info
from regraft.engine.model.protocols import Inputs
from regraft.engine.model.wrappers import find_language_model
from regraft.engine.packing.images import MEDIA_INPUTS
from regraft.engine.probe import images as image_probe
from regraft.engine.probe import live, planner
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan
from regraft.trainers.distillation import SPEC as SPEC
from regraft.trainers.distillation import backbone as backbones
from regraft.trainers.distillation import optimizations, views
from regraft.trainers.distillation.views import DistillationTrainer
from regraft.trainers.online import rollouts
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.spec import Optimization
from regraft.upstream import releases

Result = TypeVar("Result")

_HANDLED = {"input_ids", "attention_mask", "use_cache", "logits_to_keep", *MEDIA_INPUTS}
_STUDENT = "the student"


class _OfTeacher(Assumptions):
    """Code on a teacher costs only that teacher's packing: it does not generate, and the student is apart."""

    def __init__(self, trainer: DistillationTrainer, model: nn.Module, role: str) -> None:
        super().__init__(SPEC, trainer, model)
        self._role = role

    def announce(self, culprit: str, optimizations: list[Optimization]) -> None:
        if culprit in (self._hooks.in_layers(), self._hooks.at_head()):
            culprit, optimizations = f"{culprit}, in {self._role}", [SPEC.packing]
        super().announce(culprit, optimizations)


def episode(trainer: DistillationTrainer, sample: Callable[[], Result]) -> Result:
    return rollouts.in_turns(sample) if trainer.tools else sample()


@torch.compiler.disable  # under torch_compile, TRL's whole loss is traced
def packed(
    trainer: DistillationTrainer,
    unwrapped: nn.Module,
    backbone: nn.Module,
    completion_width: int,
    inputs: Inputs,
) -> SimpleNamespace | None:
    """The backbone's output in the columns that TRL keeps, or None if the call must be stock's."""
    role, model = _role(trainer, unwrapped)
    assumptions = Assumptions(SPEC, trainer, model) if role == _STUDENT else _OfTeacher(trainer, model, role)
    try:
        calls.refuse_together(model, _refusal(assumptions, model, inputs))
        scored = inputs["attention_mask"].clone()
        scored[:, :-completion_width] = 0
        batch = Batch(inputs["input_ids"], inputs["attention_mask"], scored, calls.media(inputs))
        plan, batch = _checked(trainer, model, backbone, batch)
    except Unsupported as reason:
        calls.stock(SPEC.name, str(reason) and f"in {role}, {reason}")
        return None
    states, tokens = backbones.hidden_states(model, backbone, plan, batch, completion_width + 1)
    calls.count(SPEC.name, model, plan, "packed", batch.stock_size, tokens)
    notices.count(SPEC.name, f"packed passes of {role}")
    calls.refuse_second_derivatives(SPEC.name, states)
    return SimpleNamespace(last_hidden_state=states)


def divergence(
    trainer: DistillationTrainer,
    stock: Callable[..., Result],
    student: Tensor,
    teacher: Tensor,
    student_head: Tensor,
    teacher_head: Tensor,
    mask: Tensor,
    /,
    *arguments: object,
    **options: object,
) -> Result:
    """TRL's own, on one row of the tokens that count. On a GPU it leaves out the others by itself."""
    may_drop = not (is_accelerator(student.device) or authors.is_users(stock)) and bool(mask.any())
    if may_drop and Assumptions(SPEC, trainer, trainer.model).hold(optimizations.PADDING_IN_DIVERGENCE):
        student, teacher, mask = (table[mask != 0][None] for table in (student, teacher, mask))
        notices.count(SPEC.name, "divergences without padding")
    return stock(student, teacher, student_head, teacher_head, mask, *arguments, **options)


def _role(trainer: DistillationTrainer, unwrapped: nn.Module) -> tuple[str, nn.Module]:
    """What the user calls this model, and the model with the wrappers that TRL has taken off."""
    teachers = (
        trainer.teacher_models if releases.has(views.SEVERAL_TEACHERS) else {None: trainer.teacher_model}
    )
    roles = [(_STUDENT, trainer.model_wrapped)]
    roles += [("the teacher" + f" {name!r}" * (name is not None), model) for name, model in teachers.items()]
    own = find_language_model(unwrapped)
    known = (
        (role, model) for role, model in roles if model is not None and find_language_model(model) is own
    )
    return next(known, ("another model", unwrapped))


def _refusal(assumptions: Assumptions, model: nn.Module, inputs: Inputs) -> str | None:
    """Empty if the user has been told why."""
    if not assumptions.hold(SPEC.packing):
        return ""
    reader = vars(sys.modules[SPEC.target.rpartition(".")[0]]).get("_chunked_divergence_loss")
    is_replaced = reader is not None and authors.is_users(reader)
    if other := authors.name(reader) if is_replaced else authors.caller(unless_from=("_compute_loss",)):
        assumptions.announce(f"{other}, which may read the hidden states at padding", [SPEC.packing])
        return ""
    if unknown := set(inputs) - _HANDLED:
        return f"the model is called with {', '.join(sorted(unknown))}"
    return calls.odd_mask(inputs) or info.training_obstacle(model)


def _checked(
    trainer: DistillationTrainer, model: nn.Module, backbone: nn.Module, batch: Batch
) -> tuple[Plan, Batch]:
    """After the probe and the live check. Raises Unsupported unless they allow packing."""
    with backbones.for_checks(model, backbone) as readable:
        plan = planner.plan_for(readable, batch.input_ids.device)
        plan, batch = image_probe.prepare(readable, plan, batch)
    calls.refuse_together(model, scorer.obstacle(plan, batch))
    with backbones.for_checks(model, backbone) as readable:
        plan = live.check(readable, plan, batch, trainer.state)
    if plan.tier != "packed":
        raise Unsupported(plan.reason)
    return plan, batch
