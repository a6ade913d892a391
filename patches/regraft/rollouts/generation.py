"""`model.generate`, with the same arguments and the same result, on the faster forward pass."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from regraft.rollouts import linears
from regraft.rollouts.decoding import Decoder
from regraft.scoring import laboratory, models, probe, ranks
from regraft.scoring.plan import Plan, Unsupported
from regraft.scoring.traits import passing_obstacle

_PROMPTS = ("..012345", "..012345", "01234678", ".....987")
_ARGUMENTS = {"input_ids", "attention_mask", "generation_config", "disable_compile", "logits_processor"}
_ARGUMENTS |= {"stopping_criteria"}
# Set, these leave the plain sampling loop or need something that only the model's own cache gives.
_OTHER_MODES = (
    *("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "force_words_ids"),
    *("constraints", "token_healing", "return_dict_in_generate", "prefill_chunk_size", "compile_config"),
)

_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Plan, str | None]] = weakref.WeakKeyDictionary()


def plan_for(model: Any, inputs: dict[str, Any], float32: bool) -> Plan:
    """Raises Unsupported where this call needs the model's own cache."""
    device = inputs["input_ids"].device
    with torch.no_grad():
        plan = probe.plan_for(model, device)
    if plan.tier != "packed":
        raise Unsupported(plan.reason)
    verdicts = _verdicts.setdefault(models.language_model(model), {})
    if plan not in verdicts:
        verdicts[plan] = _rehearse(model, plan, device, float32)
    if reason := verdicts[plan] or passing_obstacle(model) or _obstacle(model, plan, inputs):
        raise Unsupported(reason)
    return plan


@torch.no_grad()
def generate(model: Any, plan: Plan, inputs: dict[str, Any], float32: bool) -> tuple[Any, int]:
    """The result of `model.generate(**inputs)`, and the number of tokens that were computed for it."""
    config = copy.deepcopy(inputs["generation_config"])
    config.use_cache, config.cache_implementation = False, None
    ends = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
    language_model = models.language_model(model)
    decoder = Decoder(language_model, plan, inputs["attention_mask"], ends)
    faster = linears.overrides(language_model) if float32 and not plan.sharded else []
    with decoder.installed(), models.overriding_all(faster):
        return model.generate(**inputs | {"generation_config": config}), decoder.tokens


def _obstacle(model: Any, plan: Plan, inputs: dict[str, Any]) -> str | None:
    if unknown := set(inputs) - _ARGUMENTS:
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
    longest = mask.shape[1] + config.max_new_tokens if config.max_new_tokens else config.max_length
    traits = plan.traits
    limit = min(traits.packs_up_to, traits.plain_positions_up_to if traits.rope_follows_length else longest)
    if longest > limit or mask.sum() > traits.packs_up_to:
        return f"the model's attention changes beyond {min(limit, traits.packs_up_to)} tokens"
    return None


def _rehearse(model: Any, plan: Plan, device: torch.device, float32: bool) -> str | None:
    """Generate a few forced tokens both ways, and compare the logits."""
    language_model = models.language_model(model)
    batch = laboratory.tiny_batch(language_model, device, _PROMPTS)
    autocasts = False

    def logits(fast: bool) -> Tensor:
        seen = []

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            seen.append(scores.clone())
            return scores.scatter(1, batch.input_ids[:, -len(seen), None], 1e9)

        config = GenerationConfig(max_new_tokens=3, min_new_tokens=0, do_sample=False, pad_token_id=0)
        inputs = {
            "input_ids": batch.input_ids,
            "attention_mask": batch.attention_mask,
            "generation_config": config,
        }
        config.disable_compile, inputs["logits_processor"] = True, [force]
        generate(model, plan, inputs, float32) if fast else model.generate(**inputs)
        return torch.stack(seen).nan_to_num(neginf=0)

    def notice_autocast(*_: Any) -> None:
        nonlocal autocasts
        autocasts |= torch.is_autocast_enabled(device.type)

    reason = None
    with (
        laboratory.undisturbed(model, device),
        language_model.get_input_embeddings().register_forward_hook(notice_autocast),
        # The model's own defaults, such as penalties, would only blur the comparison.
        models.overriding(language_model, "generation_config", GenerationConfig()),
    ):
        try:
            error = laboratory.relative_error(logits(fast=True), logits(fast=False), least_spread=0.1)
            if not error < laboratory.tolerance(language_model, device, autocasts):
                reason = "its logits would differ from those of the model's own cache"
        except Exception as failure:  # an unknown model can fail in any way; stock code then serves
            reason = f"the probe failed ({type(failure).__name__}: {str(failure).strip().splitlines()[:1]})"
    if ranks.anyone(reason is not None):
        return reason or "another rank's probe failed"
    return None
