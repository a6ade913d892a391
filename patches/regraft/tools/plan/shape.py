"""A model's sizes, from its configuration. It is built on the meta device, so no weight is loaded."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from regraft.engine import traits
from regraft.tools.plan.settings import Settings


@dataclass(frozen=True)
class Shape:
    """Counts of numbers, not bytes. Widths are for one token in one layer."""

    weights: int
    layer_matrices: int  # what quantisation shrinks
    largest_trained: int
    adapter: int
    adapted: int  # the weights that have an adapter
    ties_head: bool

    layers: int
    vocabulary: int
    hidden: int
    queries: int
    keys: int
    inner: int  # of the MLP; with experts, of all that one token visits
    inner_kept: int  # how many tensors of that width the activation keeps for the backward pass
    norms: int  # the inputs of all norms
    trained_inputs: tuple[tuple[nn.Module, int], ...]  # each trained projection's owner and input width
    packs: bool


def load_config(model: str) -> Any:
    """Raises ValueError. Code that comes with a model is never run."""
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the Hub's client and each config's validation have errors of their own
        raise ValueError(
            f"cannot read the config of {model!r}: {str(error).strip().splitlines()[0]}"
        ) from error
    if config.is_encoder_decoder:
        raise ValueError(f"{model!r} is an encoder-decoder, which runs TRL's own code and is not estimated")
    return config


def measure(config: Any, settings: Settings) -> Shape:
    """Raises ValueError for a model that is no decoder of layers."""
    has_vision = getattr(config, "vision_config", None) is not None
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        try:
            model = auto.from_config(config, trust_remote_code=False)
        except ValueError as error:
            raise ValueError(f"a {config.model_type} model is not a causal language model") from error
        layers, weights = traits.layers(model), sum(weight.numel() for weight in model.parameters())
        if not len(layers):
            raise ValueError(f"the layers of a {config.model_type} model were not found")
        matrices = sum(weight.numel() for weight in layers.parameters() if weight.ndim > 1)
        projections = _projections(layers[-1])
        packs = not traits.read(model).has_convolutions
        if settings.use_peft:
            _add_adapter(model, settings)
            projections = [
                (owner, name) for owner, name in projections if hasattr(getattr(owner, name), "lora_A")
            ]

    text = config.get_text_config()
    hidden, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
    size = getattr(text, "head_dim", None) or hidden // heads
    queries, keys = heads * size, (getattr(text, "num_key_value_heads", None) or heads) * size
    norms = [name for name, module in layers[-1].named_modules() if "Norm" in type(module).__name__]
    gated = any("gate" in name or "w3" in name for name, _ in layers[-1].named_parameters())
    return Shape(
        weights=weights,
        layer_matrices=matrices,
        largest_trained=max(weight.numel() for weight in model.parameters() if weight.requires_grad),
        adapter=sum(weight.numel() for weight in model.parameters()) - weights,
        adapted=sum(m.in_features * m.out_features for m in model.modules() if hasattr(m, "lora_A")),
        ties_head=bool(getattr(config, "tie_word_embeddings", False)),
        layers=len(layers),
        vocabulary=text.vocab_size,
        hidden=hidden,
        queries=queries,
        keys=keys,
        inner=_inner(text),
        inner_kept=3 if gated else 4 if getattr(text, "activation_function", "") == "gelu_new" else 1,
        norms=sum({"q_norm": queries, "k_norm": keys}.get(name.rpartition(".")[2], hidden) for name in norms),
        trained_inputs=tuple((owner, _input_width(getattr(owner, name))) for owner, name in projections),
        packs=packs,
    )


def _add_adapter(model: nn.Module, settings: Settings) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=settings.lora_r, target_modules=settings.lora_target_modules), model)


def _projections(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (owner, name)
        for path, owner in layer.named_modules()
        for name, child in owner.named_children()
        if isinstance(child, nn.Linear | transformers.Conv1D) and ".experts." not in f".{path}."
    ]


def _input_width(projection: Any) -> int:
    return getattr(projection, "in_features", None) or len(projection.weight)


def _inner(text: Any) -> int:
    names = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
    dense = next(filter(None, (getattr(text, name, None) for name in names)), 4 * text.hidden_size)
    dense = max(dense) if isinstance(dense, list) else dense
    visited = getattr(text, "num_experts_per_tok", None)
    if not visited:
        return dense
    expert = getattr(text, "moe_intermediate_size", None) or dense
    shared = getattr(text, "shared_expert_intermediate_size", None) or expert * (
        getattr(text, "n_shared_experts", 0) or 0
    )
    return visited * (expert + text.hidden_size) + shared  # each visit also copies the token, in and out
