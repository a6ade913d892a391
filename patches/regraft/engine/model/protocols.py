"""What the engine reads of transformers' models, layers, configs and outputs."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Inputs = dict[str, Any]  # a model's keyword arguments


class Config(Protocol):
    """Settings that only some families have are read with `getattr`."""

    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    pad_token_id: int | None
    sliding_window: int | None
    is_encoder_decoder: bool
    output_hidden_states: bool
    output_attentions: bool
    per_layer_config: "list[Config]"  # only where `is_heterogeneous`
    get_text_config: "Callable[[], Config]"
    to_dict: Callable[[], dict[str, object]]


class GenerationSettings(Protocol):
    use_cache: bool | None
    max_length: int
    max_new_tokens: int | None
    transformers_version: str | None


class Output(Protocol):
    logits: Tensor
    last_hidden_state: Tensor

    def get(self, name: str) -> Tensor | None: ...
    def __setitem__(self, name: str, value: Tensor) -> None: ...


Forward = Callable[..., Output]


class AttentionLayer(Protocol):
    config: Config
    layer_idx: int


class Pretrained(Protocol):
    config: Config
    generation_config: GenerationSettings
    dtype: torch.dtype
    device: torch.device
    base_model: nn.Module
    is_gradient_checkpointing: bool
    loss_function: Callable[..., Tensor]
    get_decoder: Callable[[], nn.Module]
    get_input_embeddings: Callable[[], nn.Module]
    get_output_embeddings: Callable[[], nn.Linear]  # or a module in its place; None on a classifier
    _prepare_generation_config: Callable[..., tuple[GenerationSettings, Inputs]]


class LanguageModel(nn.Module, Pretrained):
    """The type of a transformers model. It is never instantiated."""
