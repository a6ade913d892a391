"""Whether a call of `generate` can take the faster forward pass, and how."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from packaging.version import Version

from regraft.core import state
from regraft.engine import adapters, devices, models
from regraft.engine.generation import decoding, generating, obstacles, trials
from regraft.engine.generation.prompts import Prompts
from regraft.engine.media import spelling
from regraft.engine.probe import planner
from regraft.engine.scoring.plan import Plan
from regraft.engine.traits import passing_obstacle
from regraft.engine.unsupported import Unsupported

_ARGUMENTS = {"input_ids", "attention_mask", "generation_config", "disable_compile", "logits_processor"}
_ARGUMENTS |= {"stopping_criteria"}
# Set, these leave the plain sampling loop or need something that only the model's own cache gives.
_OTHER_MODES = (
    *("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "force_words_ids"),
    *("constraints", "token_healing", "return_dict_in_generate", "prefill_chunk_size", "compile_config"),
)


class _Verdicts:
    """What the trials have found for one model, by the plan that was tried."""

    def __init__(self) -> None:
        self.adjusted: dict[tuple[Plan, bool], Plan] = {}
        self.media_failures: dict[tuple[Plan, Hashable], str | None] = {}  # and by the kind of batch
        self.replay_failures: dict[Plan, str | None] = {}


class StockLosesContext(Unsupported):
    """The fault is stock's, and the same run has it too."""


def plan_for(model: Any, inputs: dict[str, Any], float32: bool) -> Plan:
    """Raises Unsupported where this call needs the model's own cache."""
    device = inputs["input_ids"].device
    if models.language_model(model) is not None and (reason := adapters.obstacle(model)):
        raise Unsupported(reason)  # before the probe, which would draw from the adapter's own generator
    with torch.no_grad():
        plan = planner.plan_for(model, device)
    if plan.tier != "packed":
        raise Unsupported(plan.reason)
    if plan.mixers and (reason := _obstacle_to_own_prefill(model, plan)):
        raise Unsupported(reason)
    known = state.part(models.language_model(model), _Verdicts).adjusted
    if (plan, float32) not in known:
        # Merged adapters are a copy of the weights: on a GPU that would raise the peak, to save little.
        merges = float32 and not plan.sharded and not devices.acts_as_gpu(device)
        known[plan, float32] = trials.adjusted(model, plan, device, merges)
    plan = known[plan, float32]
    if _stock_loses_context(model, inputs):  # before whatever depends on this rank's batch
        raise StockLosesContext
    if reason := plan.reason or passing_obstacle(model) or _obstacle(model, plan, inputs):
        raise Unsupported(reason)
    if inputs.keys() & spelling.NAMES and (reason := _obstacle_to_media(model, plan, inputs)):
        raise Unsupported(reason)
    return plan


def with_replay(model: Any, plan: Plan, inputs: dict[str, Any]) -> Plan:
    """The plan with its steps replayed. Raises Unsupported where they cannot be."""
    language_model, device = models.language_model(model), inputs["input_ids"].device
    if plan.sharded:
        raise Unsupported("the weights are sharded")
    if reason := obstacles.to_replaying(language_model, device):
        raise Unsupported(reason)
    replaying = dataclasses.replace(plan, replays=True)
    known = state.part(language_model, _Verdicts).replay_failures
    if plan not in known:
        known[plan] = trials.failure(model, replaying, device)
    if known[plan]:
        raise Unsupported(f"on fixed buffers, {known[plan]}")
    history = decoding.history_of(language_model)
    return plan if history.refusal or history.failure else replaying


def _stock_loses_context(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether `generate` would count on a cache that the layers drop because they are checkpointing."""
    language_model = models.language_model(model)
    defaults = language_model.generation_config
    if inputs["generation_config"].use_cache is False:
        return False
    # transformers 4 lets a model's defaults win only if they were saved by 4.50 or later.
    if defaults.use_cache is False and Version(defaults.transformers_version or "0") >= Version("4.50"):
        return False
    recomputing, device = _recomputing(model), inputs["input_ids"].device
    return bool(recomputing) and state.part(language_model, trials.drops_cache, model, recomputing, device)


def _recomputing(model: Any) -> list[torch.nn.Module]:
    return [m for m in model.modules() if m.training and vars(m).get("gradient_checkpointing")]


def _obstacle_to_own_prefill(model: Any, plan: Plan) -> str | None:
    if plan.sharded:  # it calls the model once more than a rank that generates as stock does
        return "its prompts need the model's own cache, and its weights are sharded"
    if _recomputing(model):
        return "its prompts need the model's own cache, which gradient checkpointing turns off"
    return None


def _obstacle_to_media(model: Any, plan: Plan, inputs: dict[str, Any]) -> str | None:
    if plan.sharded:  # ranks differ in their batches, and a trial needs them all
        return "generate is called with pictures or token types, and the weights are sharded"
    language_model = models.language_model(model)
    prompts = Prompts(language_model, inputs)
    if prompts.spelling.pictures and (reason := _obstacle_to_own_prefill(model, plan)):
        return reason
    kind = prompts.spelling.kind, bool(prompts.sharing_a_picture())  # features are then handed on
    known, key = state.part(language_model, _Verdicts).media_failures, (plan, kind)
    if key not in known:
        known[key] = trials.failure_on(prompts, model, plan)
    return known[key] and f"with pictures or token types, {known[key]}"


def _obstacle(model: Any, plan: Plan, inputs: dict[str, Any]) -> str | None:
    if unknown := inputs.keys() - _ARGUMENTS - spelling.NAMES:
        return f"generate is called with {', '.join(sorted(unknown))}"
    config, mask = inputs["generation_config"], inputs["attention_mask"]
    for settings in (config, models.language_model(model).generation_config):
        chosen = [name for name in _OTHER_MODES if getattr(settings, name, None)]
        scales = ("num_beams", "num_return_sequences", "guidance_scale")
        chosen += [name for name in scales if getattr(settings, name, None) not in (None, 1)]
        if chosen:
            return f"the generation config sets {chosen[0]}"
    if config.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation is {config.cache_implementation!r}"
    if not (mask[:, -1].all() and (mask[:, 1:] >= mask[:, :-1]).all()):
        return "a prompt is empty or not padded on the left"
    longest = generating.longest(model, inputs)
    traits = plan.traits
    limit = min(
        traits.packs_up_to,
        plan.decodes_up_to,
        traits.plain_positions_up_to if traits.rope_follows_length else longest,
    )
    if longest > limit or mask.sum() > traits.packs_up_to:
        return f"the model's attention changes beyond {min(limit, traits.packs_up_to)} tokens"
    return None
