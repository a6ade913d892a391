"""PEFT's LoRA layer with fewer passes over its output.

The scaling is applied to the narrow product and the frozen product is added in place. The frozen product
also comes last, so that checkpointing can stop before the largest one of a layer when it recomputes.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from regraft.scoring import masks, models

_CHECKPOINT = "_gradient_checkpointing_func"


def plain_layers(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """Layers that compute `W x + scaling B A dropout(x)` and nothing else, with their adapter's name."""
    if lora := sys.modules.get("peft.tuners.lora.layer"):
        for layer in model.modules():
            if type(layer) is lora.Linear and (name := _plain_adapter(layer)):
                yield layer, name


def is_matrix(module: Any) -> bool:
    plain = type(module) is nn.Linear and "forward" not in vars(module)
    return plain and type(module.weight) is nn.Parameter and module.weight.is_floating_point()


def fused(model: nn.Module) -> AbstractContextManager[None]:
    """For one forward pass, and again wherever transformers' checkpointing repeats a part of it."""
    changes = {
        layer: (layer, "forward", functools.partial(_forward, layer, name))
        for layer, name in plain_layers(model)
    }
    repeats = [
        (owner, _CHECKPOINT, functools.partial(_checkpoint, vars(owner)[_CHECKPOINT], owner, changes))
        for owner in (model.modules() if changes else ())
        if _CHECKPOINT in vars(owner)
    ]
    return models.overriding_all([*changes.values(), *repeats])


def _plain_adapter(layer: Any) -> str | None:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or layer.merged or len(names) != 1 or "forward" in vars(layer):
        return None
    name = names[0]
    is_variant = layer.use_dora.get(name) or name in getattr(layer, "lora_variant", {})
    parts = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    is_watched = any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in parts)
    return (
        None
        if is_variant or is_watched or not all(map(is_matrix, parts)) or parts[2].bias is not None
        else name
    )


def _forward(layer: Any, name: str, hidden: Tensor) -> Tensor:
    base, down, up = layer.base_layer, layer.lora_A[name].weight, layer.lora_B[name].weight
    flat = hidden.reshape(-1, hidden.shape[-1])
    narrow = nn.functional.linear(layer.lora_dropout[name](flat).to(masks.compute_dtype(down)), down)
    bias = None if base.bias is None else base.bias.to(up.dtype)
    dtype = masks.compute_dtype(base.weight)
    output = nn.functional.linear(narrow * layer.scaling[name], up, bias).to(dtype)
    return output.addmm_(flat.to(dtype), base.weight.to(dtype).T).view(*hidden.shape[:-1], len(up))


def _checkpoint(
    checkpoint: Callable[..., Any],
    owner: nn.Module,
    changes: dict[Any, Any],
    part: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def repeatable(*inputs: Any, **options: Any) -> Any:
        with models.overriding_all([changes[module] for module in owner.modules() if module in changes]):
            return part(*inputs, **options)

    return checkpoint(repeatable, *args, **kwargs)
