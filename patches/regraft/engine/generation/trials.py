"""Generate a few forced tokens with the model's own cache and with ours, and compare the logits."""

import dataclasses
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig

from regraft.core.changes import overriding, overriding_all
from regraft.engine import models, ranks
from regraft.engine.generation.generating import generate
from regraft.engine.generation.prompts import Prompts
from regraft.engine.probe import readings
from regraft.engine.scoring.plan import Plan

_PROMPTS = ("..012345", "..012345", "01234678", ".....987")


def adjusted(model: Any, plan: Plan, device: torch.device, float32: bool) -> Plan:
    """The fastest variant of a packed plan that samples as the model does, or one with a `reason`."""
    window = plan.traits.window
    variants = [dataclasses.replace(plan, replaces_linears=True), plan] if float32 else [plan]
    if window is not None:  # some models apply their window only through their cache
        variants += [dataclasses.replace(variant, decodes_up_to=window) for variant in variants]
    for variant in variants:
        reason = failure(model, variant, device)
        if not (ranks.anyone(reason is not None) if plan.sharded else reason):
            return variant
    return dataclasses.replace(plan, reason=reason or "another rank's probe failed")


def failure(model: Any, plan: Plan, device: torch.device) -> str | None:
    """Why generating by this plan would not sample as the model does, if it would not."""
    language_model, window = models.language_model(model), plan.traits.window
    shows_window = window is not None and plan.decodes_up_to > window
    batch = readings.tiny_batch(language_model, device, _PROMPTS)
    with (
        readings.undisturbed(model, device),
        readings.small_windows(language_model) if shows_window else nullcontext(),
    ):
        return _failure(model, plan, {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask})


def failure_on(prompts: Prompts, model: Any, plan: Plan) -> str | None:
    """As `failure`, on the row with the most pictures, the one with the most padding, and two that share."""
    in_pictures = (prompts.spelling.owners(prompts.spelling.letters) >= 0).sum(1)
    rows = np.unique([in_pictures.argmax(), prompts.starts.argmax(), *prompts.sharing_a_picture()])
    with readings.undisturbed(model, prompts.ids.device):
        return _failure(model, plan, prompts.of(rows))


@torch.no_grad()
def drops_cache(model: Any, recomputing: list[nn.Module], device: torch.device) -> bool:
    """Whether a cache stays empty while these modules are in training mode."""
    ids, cache = readings.tiny_batch(models.language_model(model), device).input_ids, DynamicCache()
    with (
        readings.undisturbed(model, device),
        overriding_all([(module, "training", True) for module in recomputing]),
    ):
        model(input_ids=ids, past_key_values=cache, use_cache=True)
    return cache.get_seq_length() == 0


def _failure(model: Any, plan: Plan, prompts: dict[str, Tensor]) -> str | None:
    language_model, device, autocasts = models.language_model(model), prompts["input_ids"].device, []
    watching = language_model.get_input_embeddings().register_forward_hook(
        lambda *_: autocasts.append(torch.is_autocast_enabled(device.type))
    )
    try:
        # The model's own defaults, such as penalties, would only blur the comparison.
        with watching, overriding(language_model, "generation_config", GenerationConfig()):
            ours, own = _logits(model, plan, prompts), _logits(model, None, prompts)
    except Exception as error:  # an unknown model can fail in any way; stock code then serves
        return readings.describe(error)
    if readings.relative_error(ours, own, 0.1) < readings.tolerance(language_model, device, any(autocasts)):
        return None
    return "its logits would differ from those of the model's own cache"


def _logits(model: Any, plan: Plan | None, prompts: dict[str, Tensor]) -> Tensor:
    ids, seen = prompts["input_ids"], []
    forced = readings.tiny_batch(models.language_model(model), ids.device, _PROMPTS).input_ids[: len(ids)]

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return scores.scatter(1, forced[:, -len(seen), None], 1e9)

    inputs = {
        **prompts,
        "generation_config": GenerationConfig(max_new_tokens=3, pad_token_id=0, disable_compile=True),
        "logits_processor": [force],
    }
    if plan is None:
        model.generate(**inputs)
    else:
        generate(model, plan, inputs)
    return torch.stack(seen).nan_to_num(neginf=0)
