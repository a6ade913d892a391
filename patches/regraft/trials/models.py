"""A small model with random weights, of any type that transformers knows."""

import math
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from regraft.trials import gpu
from regraft.trials.case import Case
from regraft.trials.data import EOS, PAD, RESERVED

_folders: dict[str, Path] = {}


def load_model(case: Case) -> Any:
    """From a folder, because TRL loads a reference model from wherever the policy came from."""
    if case.on_device:
        return _made_on_device(case)
    source = case.pretrained or model_folder(case)
    model_class = _auto_class(transformers.AutoConfig.from_pretrained(source), case)
    chosen = {"attn_implementation": case.attention} if case.attention else {}
    labels = {"num_labels": 1} if case.spec.classifies else {}
    model = model_class.from_pretrained(source, **chosen, **labels)
    if getattr(model, "use_kernels", False) and not case.hub_kernels:
        model.use_kernels = False  # from transformers 5.26, `train()` on a GPU would download them
    return model.to(getattr(torch, case.dtype))


def _made_on_device(case: Case) -> Any:
    config, before = small_config(case.model_type, case, dict(case.traits)), torch.get_default_dtype()
    chosen = {"attn_implementation": case.attention} if case.attention else {}
    torch.manual_seed(case.seed)
    torch.set_default_dtype(getattr(torch, case.dtype))  # a float32 model first would need twice the room
    try:
        with gpu.device():
            model = _auto_class(config, case).from_config(config, **chosen).eval()
    finally:
        torch.set_default_dtype(before)
    if case.hub_kernels:  # as `from_pretrained` does
        model.use_kernels = True
    return model


def model_folder(case: Case) -> Path:
    stops = case.completion[1] if case.spec.samples else None
    sizes = (case.hidden, case.layers, case.vocabulary, case.spread)
    key = repr((case.model_type, case.traits, sizes, case.seed, stops, case.spec.classifies))
    if key not in _folders:
        config = small_config(case.model_type, case, dict(case.traits))
        with torch.random.fork_rng():
            torch.manual_seed(case.seed)
            model = _auto_class(config, case).from_config(config).float().eval()
            if stops:
                _make_completions_ragged(model, case.vocabulary, chance=min(0.5, 2 / stops))
        folder = Path(tempfile.mkdtemp(dir=_scratch().name))
        model.save_pretrained(folder, is_main_process=True)
        _folders[key] = folder
    return _folders[key]


def small_config(model_type: str, case: Case, overrides: dict[str, Any]) -> Any:
    """The type's own defaults, with each size that it has made small, and no dropout."""
    defaults = transformers.AutoConfig.for_model(model_type)
    stored = defaults.to_dict()
    values: dict[str, Any] = {}
    for name, size in _sizes(case).items():
        name = defaults.attribute_map.get(name, name)
        if name in stored and not isinstance(stored[name], list):
            values[name] = size
    values |= {name: 0.0 for name in stored if "drop" in name and isinstance(stored[name], float)}
    values |= {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None, "tie_word_embeddings": False}
    if case.spec.classifies:
        values["num_labels"] = 1
    if defaults.is_encoder_decoder:
        values["decoder_start_token_id"] = PAD
    if "text_config" in stored:
        inner = overrides.pop("text_config", {})
        values["text_config"] = small_config(defaults.text_config.model_type, case, inner).to_dict()
    return transformers.AutoConfig.for_model(model_type, **values | overrides)


def _sizes(case: Case) -> dict[str, Any]:
    heads = max(4, case.hidden // 64)
    head, wide = case.hidden // heads, 4 * case.hidden
    by_value = [
        (case.vocabulary, "vocab_size vocab_size_per_layer_input"),
        (
            case.hidden,
            "hidden_size word_embed_proj_dim moe_intermediate_size shared_expert_intermediate_size",
        ),
        (wide, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_ff"),
        (case.layers, "num_hidden_layers num_decoder_layers"),
        (heads, "num_attention_heads linear_num_value_heads linear_num_key_heads"),
        (2, "num_key_value_heads num_experts_per_tok"),
        (head, "head_dim d_kv linear_key_head_dim linear_value_head_dim state_size"),
        (4, "num_local_experts num_experts n_routed_experts"),
        (4096, "max_position_embeddings"),
        (case.spread, "initializer_range"),
    ]
    return {name: value for value, names in by_value for name in names.split()}


def _auto_class(config: Any, case: Case) -> Any:
    if case.spec.classifies:
        return transformers.AutoModelForSequenceClassification
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if getattr(config, "vision_config", None) is not None:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def _make_completions_ragged(model: Any, vocabulary: int, chance: float) -> None:
    """Make the end token about equally likely after any text, so that lengths vary as real ones do."""
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    embeddings += 3 * embeddings.std() * torch.randn(embeddings.shape[1])  # a part common to all states
    texts = torch.randint(len(RESERVED), vocabulary, (2, 16))
    states: list[torch.Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        model(input_ids=texts, use_cache=False)
    if not states:  # the model multiplies by the head's weight itself
        return
    common = states[0].flatten(0, -2).mean(0)
    head.weight[EOS] = head.weight.mean(0)
    for _ in range(6):
        log_chances = model(input_ids=texts, use_cache=False).logits.log_softmax(-1)[..., EOS]
        shortfall = (math.log(chance) - log_chances.exp().mean().log()).clamp(-8, 8)
        head.weight[EOS] += shortfall * common / common.square().sum()


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="regraft-models-")
