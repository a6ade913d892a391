"""Whether a call of `generate` can take the faster forward pass, and whether with CUDA graphs.

The probe for it generates a few forced tokens with the model's own cache and with ours, and compares logits.
"""

from collections.abc import Hashable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import cast

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, GenerationMixin

from regraft.core import notices, state
from regraft.core.changes import overriding, overriding_all
from regraft.engine.device import has_pluggable_allocator, kernels_of, upload_all
from regraft.engine.errors import Unsupported, is_out_of_memory
from regraft.engine.generation.decode import history_of
from regraft.engine.generation.generate import Episode, generate
from regraft.engine.generation.prefill import Prompts, max_length
from regraft.engine.isolation import CPU
from regraft.engine.kernels import fusion
from regraft.engine.model import adapters, info, structure
from regraft.engine.model.distributed import any_rank
from regraft.engine.model.protocols import Inputs, LanguageModel
from regraft.engine.model.wrappers import unwrap
from regraft.engine.packing.gather import pad_rows
from regraft.engine.packing.images import MEDIA_INPUTS, prefix_keys
from regraft.engine.probe import live, planner, readings
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan

_ARGUMENTS = {"input_ids", "attention_mask", "generation_config", "disable_compile", "logits_processor"}
_ARGUMENTS |= {"stopping_criteria", *MEDIA_INPUTS}
# Set, these leave the plain sampling loop or need something that only the model's own cache gives.
_OTHER_MODES = (
    *("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "force_words_ids"),
    *("constraints", "token_healing", "return_dict_in_generate", "prefill_chunk_size", "compile_config"),
)
_MUST_BE_ONE = ("num_beams", "num_return_sequences", "guidance_scale")
_PROMPTS = ("..012345", "..012345", "01234678", ".....987")
_TOKENS, _REPLY_LENGTHS = 3, (5, 1, 2, 6)


class StockLosesContext(Unsupported):
    """The fault is stock's, and the same run has it too."""


@dataclass
class _Findings:
    """One model's, by the plan that was tried."""

    plans: dict[tuple[Plan, bool], Plan] = field(default_factory=dict)
    failures: dict[Hashable, str | None] = field(default_factory=dict)  # with graphs, turns or images


def plan_for(model: nn.Module, inputs: Inputs, in_float32: bool, run: live.Progress | None = None) -> Plan:
    """The plan for this call of `generate`. Raises Unsupported where it needs the model's own cache."""
    device = inputs["input_ids"].device
    if reason := adapters.obstacle(model):  # before the probe, which would draw from the adapter's generator
        raise Unsupported(reason)
    with torch.no_grad():
        plan, has_media = planner.plan_for(model, device), bool(inputs.keys() & MEDIA_INPUTS)
        if run and not (any_rank(has_media) if plan.is_sharded else has_media):
            mask = inputs["attention_mask"]
            plan = live.check(model, plan, Batch(inputs["input_ids"], mask, mask), run, "prompts")
    if plan.tier != "packed" or plan.pads_attention:
        raise Unsupported(plan.reason)
    if plan.recurrent_layers and (reason := _obstacle_to_own_cache(model, plan)):
        raise Unsupported(reason)
    known = state.part(unwrap(model), _Findings).plans
    if (plan, in_float32) not in known:
        known[plan, in_float32] = _fastest_variant(model, plan, device, in_float32)
    plan = known[plan, in_float32]
    if _stock_loses_context(model, inputs):  # before whatever depends on this rank's batch
        raise StockLosesContext
    if reason := plan.reason or info.training_obstacle(model) or _obstacle_in_call(model, plan, inputs):
        raise Unsupported(reason)
    if inputs.keys() & MEDIA_INPUTS and (reason := _obstacle_in_media(model, plan, inputs)):
        raise Unsupported(reason)
    return plan


def with_graphs(model: nn.Module, plan: Plan, device: torch.device) -> Plan:
    """The plan with its steps replayed. Raises Unsupported where they cannot be."""
    language_model = unwrap(model)
    devices = {tensor.device for tensor in chain(language_model.parameters(), language_model.buffers())}
    hooks = (vars(module).get("_hf_hook") for module in structure.of(language_model).modules.values())
    if plan.is_sharded:
        raise Unsupported("the weights are sharded")
    if has_pluggable_allocator(device):
        raise Unsupported("a pluggable allocator does not keep a CUDA graph's memory apart")
    if torch.device("meta") in devices or any(getattr(hook, "offload", False) for hook in hooks):
        raise Unsupported("some weights are offloaded")
    if devices != {device}:
        raise Unsupported("the model is on several devices")
    graphed, known = replace(plan, uses_graphs=True), state.part(language_model, _Findings).failures
    if graphed not in known:
        known[graphed] = _failure_on_text(model, graphed, device)
    if known[graphed]:
        raise Unsupported(f"with a static cache, {known[graphed]}")
    history = history_of(language_model)
    return plan if history.refusal or history.failure else graphed


def obstacle_to_turns(model: nn.Module, plan: Plan, inputs: Inputs) -> str | None:
    """Why a later call could not go on from this one's KV cache, if it could not."""
    if plan.is_sharded:
        return "the weights are sharded"
    language_model, device = unwrap(model), inputs["input_ids"].device
    prompts = Prompts(language_model, inputs) if inputs.keys() & MEDIA_INPUTS else None
    known, key = (
        state.part(language_model, _Findings).failures,
        (plan, Episode, prompts and prompts.keys.kind),
    )
    try:
        if key not in known and prompts:
            with readings.undisturbed(model, device):
                known[key] = _failure(model, plan, prompts.inputs_for(_telling_rows(prompts)), in_turns=True)
        elif key not in known:
            known[key] = _failure_on_text(model, plan, device, in_turns=True)
    except Unsupported as reason:
        return str(reason)
    return known[key]


def _obstacle_in_call(model: nn.Module, plan: Plan, inputs: Inputs) -> str | None:
    if unknown := inputs.keys() - _ARGUMENTS:
        return f"generate is called with {', '.join(sorted(unknown))}"
    config, mask = inputs["generation_config"], inputs["attention_mask"]
    for settings in (config, unwrap(model).generation_config):
        chosen = [name for name in _OTHER_MODES if getattr(settings, name, None)]
        chosen += [name for name in _MUST_BE_ONE if getattr(settings, name, None) not in (None, 1)]
        if chosen:
            return f"the generation config sets {chosen[0]}"
    if config.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation is {config.cache_implementation!r}"
    if not (mask[:, -1].all() and (mask[:, 1:] >= mask[:, :-1]).all()):
        return "a prompt is empty or not padded on the left"
    limits = [plan.info.max_packed_tokens, plan.max_decoded_length]
    limit = min(limits + [plan.info.max_plain_position] * plan.info.has_dynamic_rope)
    if max_length(model, inputs) > limit or mask.sum() > plan.info.max_packed_tokens:
        return f"the model's attention changes beyond {limit} tokens"
    return None


def _obstacle_in_media(model: nn.Module, plan: Plan, inputs: Inputs) -> str | None:
    if plan.is_sharded:  # ranks differ in their batches, and a probe needs them all
        return "generate is called with images or token types, and the weights are sharded"
    prompts = Prompts(unwrap(model), inputs)
    if prompts.keys.images and (reason := _obstacle_to_own_cache(model, plan)):
        return reason
    sharing = prompts.rows_sharing_an_image()  # features are then handed on
    known, key = state.part(unwrap(model), _Findings).failures, (plan, prompts.keys.kind, bool(sharing))
    if key not in known:
        rows = _telling_rows(prompts, *sharing)
        with readings.undisturbed(model, prompts.ids.device):
            known[key] = _failure(model, plan, prompts.inputs_for(rows))
    return known[key] and f"with images or token types, {known[key]}"


def _telling_rows(prompts: Prompts, *more: int) -> np.ndarray:
    """The row with the most image tokens, and the one with the most padding."""
    most_images = (prompts.keys.image_of(prompts.keys.table) >= 0).sum(1).argmax()
    return np.unique([most_images, prompts.starts.argmax(), *more])


def _obstacle_to_own_cache(model: nn.Module, plan: Plan) -> str | None:
    if plan.is_sharded:  # it calls the model once more than a rank that generates as stock does
        return "its prompts need the model's own cache, and its weights are sharded"
    if _checkpointing_layers(model):
        return "its prompts need the model's own cache, which gradient checkpointing turns off"
    return None


def _checkpointing_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if m.training and vars(m).get("gradient_checkpointing")]


def _stock_loses_context(model: nn.Module, inputs: Inputs) -> bool:
    """Whether `generate` would count on a cache that the layers drop because they are checkpointing."""
    defaults = unwrap(model).generation_config
    # transformers 4 lets a model's defaults win only if they were saved by 4.50 or later.
    is_off = defaults.use_cache is False and Version(defaults.transformers_version or "0") >= Version("4.50")
    layers = _checkpointing_layers(model)
    if is_off or inputs["generation_config"].use_cache is False or not layers:
        return False
    return state.part(unwrap(model), _drops_cache, model, layers, inputs["input_ids"].device)


@torch.no_grad()
def _drops_cache(model: nn.Module, layers: list[nn.Module], device: torch.device) -> bool:
    ids, cache = readings.tiny_batch(unwrap(model), device).input_ids, DynamicCache()
    with readings.undisturbed(model, device), overriding_all([(layer, "training", True) for layer in layers]):
        model(input_ids=ids, past_key_values=cache, use_cache=True)
    return cache.get_seq_length() == 0


def _fastest_variant(model: nn.Module, plan: Plan, device: torch.device, in_float32: bool) -> Plan:
    """One that samples as the model does, or else the plan with a `reason`."""
    may_replace = in_float32 and not plan.is_sharded and kernels_of(device).decode_linears
    variants = [replace(plan, replaces_linears=True), plan] if may_replace else [plan]
    if may_fuse := bool(plan.fusion.kinds and not plan.is_sharded and kernels_of(device).joined_linear):
        variants.insert(0, replace(plan, fuses_decoding=True))
    if (window := plan.info.sliding_window) is not None:  # some models apply it only through their cache
        variants += [replace(variant, max_decoded_length=window) for variant in variants]
    reason = None
    for variant in variants:
        before, reason = reason, _failure_on_text(model, variant, device)
        if not (any_rank(reason is not None) if plan.is_sharded else reason):
            if may_fuse and not variant.fuses_decoding:
                notices.fallback(fusion.TOPIC, f"decoding does not join its kernels, because then {before}")
            return variant
    return replace(plan, reason=reason or "another rank's probe failed")


def _failure_on_text(
    model: nn.Module, plan: Plan, device: torch.device, in_turns: bool = False
) -> str | None:
    window, batch = plan.info.sliding_window, readings.tiny_batch(unwrap(model), device, _PROMPTS)
    shows_window = window is not None and plan.max_decoded_length > window
    with (
        readings.undisturbed(model, device),
        readings.small_windows(unwrap(model)) if shows_window else nullcontext(),
    ):
        prompts = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        return _failure(model, plan, prompts, in_turns)


def _failure(model: nn.Module, plan: Plan, prompts: Inputs, in_turns: bool = False) -> str | None:
    """Why this plan would not sample as the model does. Raises Unsupported if that is not known."""
    language_model, device = unwrap(model), prompts["input_ids"].device
    watching = readings.seeing_autocast(language_model.get_input_embeddings(), device)
    try:
        # The model's own defaults, such as penalties, would only blur the comparison.
        with watching as seen, overriding(language_model, "generation_config", GenerationConfig()):
            calls = [prompts, *(_later_turns(language_model, prompts) if in_turns else ())]
            ours, own = _forced_logits(model, plan, calls), _forced_logits(model, None, calls)
    except Exception as error:  # an unknown model can fail in any way; stock code then serves
        if (
            is_out_of_memory(error) and not plan.is_sharded
        ):  # no verdict is kept, unless ranks must agree on it
            raise Unsupported("the probe ran out of memory. The next generation tries again") from None
        return readings.describe(error)
    if readings.relative_error(ours, own, 0.1) < readings.tolerance(language_model, device, any(seen)):
        return None
    return "its logits would differ from those of the model's own cache"


def _later_turns(model: LanguageModel, first: Inputs) -> Iterator[Inputs]:
    """Each row gets its forced tokens and some text. Where there are images, a turn with more follows."""
    ids, mask = first["input_ids"], first["attention_mask"]
    keys, text = (
        prefix_keys(model, ids, mask, first),
        readings.tiny_batch(model, CPU, _PROMPTS).input_ids.numpy(),
    )
    rows = prompts = [row[start:] for row, start in zip(keys.table, (mask == 0).sum(1).tolist(), strict=True)]
    replies = [text[0, 2 : 2 + length] for length in _REPLY_LENGTHS]
    for added in [replies, prompts][: 1 + bool(keys.images)]:
        rows = [np.concatenate([row, text[n, ::-1][:_TOKENS], added[n]]) for n, row in enumerate(rows)]
        table, is_real = pad_rows(rows, left=True)
        table = np.where(is_real, table, text[0, 0])
        tables = {"input_ids": keys.token_ids(table), "attention_mask": is_real} | keys.token_types(table)
        on_device = dict(zip(tables, upload_all(ids.device, *tables.values()), strict=True))
        yield on_device | keys.inputs_for(keys.images_in(table))


def _forced_logits(model: nn.Module, plan: Plan | None, calls: list[Inputs]) -> Tensor:
    ids, seen = calls[0]["input_ids"], list[Tensor]()
    forced = readings.tiny_batch(unwrap(model), ids.device, _PROMPTS).input_ids[: len(ids)]

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return scores.scatter(1, forced[:, -1 - (len(seen) - 1) % _TOKENS, None], 1e9)

    config = GenerationConfig(max_new_tokens=_TOKENS, pad_token_id=0, disable_compile=True)
    with closing(Episode()) as episode:
        for prompts in calls:
            inputs = prompts | {"generation_config": config, "logits_processor": [force]}
            if plan is None:
                cast(GenerationMixin, model).generate(**inputs)
            else:
                generate(model, plan, inputs, episode if len(calls) > 1 else None)
    return torch.stack(seen).nan_to_num(neginf=0)
