"""A model's plan: searched for at first use, and kept for as long as the model runs in the same way."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn

from regraft.core import notices, state
from regraft.engine.attention import dispatch
from regraft.engine.device import kernels_of
from regraft.engine.errors import Unsupported
from regraft.engine.kernels import fusion
from regraft.engine.model import info, user_hooks
from regraft.engine.model.wrappers import find_language_model, unwrap, without_ddp, wrapper_names
from regraft.engine.probe import readings
from regraft.engine.probe.readings import Reader, TrainersHead
from regraft.engine.probe.search import Search
from regraft.engine.scoring.plan import Plan
from regraft.upstream import peft


@dataclass(frozen=True)
class Demotion:
    """What the live check leaves of every plan of a model."""

    to: Literal["unfused", "rows", "stock"]
    reason: str

    def apply(self, plan: Plan) -> Plan:
        if self.to == "unfused" or plan.tier == "stock":
            return replace(plan, fusion=fusion.FusionPlan())
        return replace(plan, tier=self.to, reason=self.reason, trims_columns=False)


class _Demotions(list[Demotion]):
    pass


class _Plans(dict[object, Plan]):
    """One model's, by all that the probe's findings depend on."""


def plan_for(
    model: nn.Module,
    device: torch.device,
    aux_loss: bool = False,
    trainers_head: TrainersHead | None = None,
    reader: type[Reader] = Reader,
) -> Plan:
    """The plan for this model in the current gradient mode. Raises Unsupported if its own code must run."""
    language_model, model = unwrap(model), without_ddp(model)
    # One base model can serve several trainers in turn, each with adapters of another kind.
    adapters = repr([(type(config), peft.invocation_tokens(config)) for config in peft.configs(model)])
    setting = (
        *(device, id(kernels_of(device)), language_model.dtype, info.settings_key(language_model), adapters),
        *(dispatch.backends_key(language_model), user_hooks.custom_forwards(language_model)),
        *(frozenset(wrapper_names(model)), aux_loss, trainers_head, reader),
    )
    plans, key = state.part(language_model, _Plans), (setting, torch.is_grad_enabled())
    if key not in plans:
        # Once the trainer's head has agreed, another trial would come on top of the policy's activations.
        head = None if (setting, True) in plans and plans[setting, True].tier != "stock" else trainers_head
        temperature, restore_layers = trainers_head.temperature if trainers_head else 1.0, _save_layers(model)
        try:
            with readings.undisturbed(model, device):
                plan = Search(reader(model, device, aux_loss, temperature), head).run()
        except notices.RegraftError:
            raise
        except Exception as failure:  # no probe may end a run that stock completes
            plan = Plan("stock", info.ModelInfo(), readings.describe(failure))
        if restore_layers():
            plan = replace(plan, tier="stock", reason="the model replaces its own layers as it runs")
        plans[key] = plan
    return _unless_stock(_demoted(language_model, plans[key]))


def demote(model: nn.Module, plan: Plan, demotion: Demotion) -> Plan:
    """This plan, slower, as all of this model's are from now on. Raises Unsupported if nothing is left."""
    state.part(unwrap(model), _Demotions).append(demotion)
    if demotion.to == "unfused":  # a lower tier is told by the call that takes it
        notices.fallback(fusion.TOPIC, f"nothing is fused, because {demotion.reason}")
    return _unless_stock(demotion.apply(plan))


def is_demoted(model: nn.Module) -> bool:
    """Whether the live check has ruled out packing."""
    return any(demotion.to != "unfused" for demotion in state.part(unwrap(model), _Demotions))


def _demoted(language_model: nn.Module, plan: Plan) -> Plan:
    for demotion in state.part(language_model, _Demotions):
        plan = demotion.apply(plan)
    return plan


def _unless_stock(plan: Plan) -> Plan:
    if plan.tier == "stock":
        raise Unsupported(plan.reason)
    return plan


def plans_of(model: nn.Module) -> list[Plan]:
    """What the probe has found for this model so far."""
    if (language_model := find_language_model(model)) is None:
        return []
    return [_demoted(language_model, plan) for plan in state.part(language_model, _Plans).values()]


def never_packs(model: nn.Module) -> bool:
    """Whether the model has been probed, and each time found unfit for packing."""
    plans = plans_of(model)
    return bool(plans) and all(plan.tier != "packed" for plan in plans)


def _save_layers(model: nn.Module) -> Callable[[], bool]:
    """Return a function that puts replaced layers back, and says whether there were any.

    BigBird replaces its layers for good at its first short batch. After a probe the run would go on with
    other layers than stock's, and without the random numbers that stock draws to build them.
    """
    saved = [(module, dict(module._modules), dict(vars(module))) for module in model.modules()]

    def restore() -> bool:
        if all(module._modules == children for module, children, _ in saved):
            return False
        for module, children, settings in saved:
            module._modules.clear()
            module._modules.update(children)
            vars(module).update({k: v for k, v in settings.items() if type(v) in (str, bool, int, float)})
        return True

    return restore
