"""A model's plan: searched for at first use, and kept for as long as the model runs in the same way."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from regraft.core import notices, state
from regraft.engine import devices, models, traits, user_code
from regraft.engine.attention import routing
from regraft.engine.probe import readings, rebuilding
from regraft.engine.probe.search import CallersHead as CallersHead
from regraft.engine.probe.search import Search
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported
from regraft.upstream import peft


class _Plans(dict[Any, Plan]):
    """One model's, by all that the probe's findings depend on."""


def plan_for(
    model: nn.Module,
    device: torch.device,
    aux_loss: bool = False,
    callers_head: CallersHead | None = None,
    search: type[Search] = Search,
) -> Plan:
    """The plan for this model in the current gradient mode."""
    language_model = models.language_model(model)
    if language_model is None:
        raise Unsupported("the model is not a transformers model")
    model = models.without_ddp(model)
    place = device, devices.acts_as_gpu(device), language_model.dtype
    code = routing.backends(language_model), frozenset(models.wrappers(model)), _adapters(model)
    described = traits.settings(language_model), user_code.forwards(language_model)
    setting = place, code, described, aux_loss, callers_head, search
    key = setting, torch.is_grad_enabled()
    plans = state.part(language_model, _Plans)
    plan = plans.get(key)
    if plan is None:
        original = rebuilding.Original(model)
        try:
            with readings.undisturbed(model, device):
                trial = search(model, device, aux_loss, callers_head)
                if (setting, True) in plans and plans[setting, True].tier != "stock":
                    trial.head = None  # it has agreed, and would now come on top of the policy's activations
                plan = trial.run()
        except notices.RegraftError:
            raise
        except Exception as failure:  # no probe may end a run that stock completes
            plan = Plan("stock", traits.Traits(), readings.describe(failure))
        if original.restore():
            plan = replace(plan, tier="stock", reason="the model replaces its own layers as it runs")
        plans[key] = plan
    if plan.tier == "stock":
        raise Unsupported(plan.reason)
    return plan


def plans_of(model: nn.Module) -> list[Plan]:
    """What the probe has found for this model so far."""
    language_model = models.language_model(model)
    return [] if language_model is None else list(state.part(language_model, _Plans).values())


def never_packs(model: nn.Module) -> bool:
    """Whether the model has been probed, and each time found unfit for packing."""
    plans = state.part(models.language_model(model), _Plans)
    return bool(plans) and all(plan.tier != "packed" for plan in plans.values())


def _adapters(model: nn.Module) -> str:
    """One base model can serve several trainers in turn, each with adapters of another kind."""
    return repr([(type(config), peft.invocation_tokens(config)) for config in peft.configs(model)])
