"""What regraft reads of PEFT's models and layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from regraft.upstream.views import VersionRange, view

if TYPE_CHECKING:
    from torch import Tensor, nn

# Of every module that has adapters: whether they are off, and which are chosen. The layer of
# `trainable_token_indices` has the first in its `vars` only once it has been switched.
SWITCHES = OFF, ACTIVE = "_disable_adapters", "_active_adapter"


class _Module(Protocol):
    """Torch's own part of a view, which needs no pin."""

    _modules: dict[str, Any]
    training: bool


@view("peft.tuners.lora.layer.Linear")
class LoraLayer(_Module, Protocol):
    forward: Callable[..., "Tensor"]
    base_layer: Any  # a plain or a quantised linear layer
    lora_A: "nn.ModuleDict"
    lora_B: "nn.ModuleDict"
    lora_dropout: "nn.ModuleDict"
    lora_magnitude_vector: "nn.ModuleDict"
    scaling: dict[str, float]
    use_dora: dict[str, bool]
    lora_variant: Annotated[dict[str, object], VersionRange(">=0.16.0")]
    merged_adapters: list[str]
    _active_adapter: str | list[str]
    _disable_adapters: bool


@view("peft.LoraConfig")
class AdapterConfig(Protocol):
    peft_type: str
    is_prompt_learning: bool
    alora_invocation_tokens: Annotated[list[int] | None, VersionRange(">=0.18.0")]  # LoRA's alone


@view("peft.PeftModel")
class PeftModel(Protocol):
    peft_config: dict[str, AdapterConfig]
    get_base_model: Callable[[], "nn.Module"]
    disable_adapter: Callable[[], AbstractContextManager[None]]


def configs(model: object) -> Iterable[AdapterConfig]:
    """Of each adapter that a model has, if any."""
    return getattr(model, "peft_config", {}).values()


def invocation_tokens(config: AdapterConfig) -> list[int] | None:
    """The tokens at which an activated LoRA starts to act."""
    return getattr(config, "alora_invocation_tokens", None)


def adapted(modules: Iterable["nn.Module"]) -> Iterator["nn.Module"]:
    return (module for module in modules if OFF in vars(module))


def adapter_names(layer: "nn.Module") -> set[str]:
    """The adapters that have weights in a layer, active or not."""
    return {name for part in getattr(layer, "adapter_layer_names", ()) for name in getattr(layer, part, ())}


def choices(layers: Iterable[dict[str, Any]]) -> list[tuple[object, ...]]:
    """The active and the merged adapters of each layer, from its `vars`."""
    return [(own.get(ACTIVE), *own.get("merged_adapters", ())) for own in layers]
