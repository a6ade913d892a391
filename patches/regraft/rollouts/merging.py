"""Generate with LoRA folded into a copy of each weight. The model's own weights are never written."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from regraft.scoring import models

_MOST_BYTES_ON_CPU = 2**30


def merged_adapters(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Overrides for `models.overriding_all`. Only for float32 arithmetic: in half precision a small
    update rounds away when added to its weight, and the rollouts would come from another policy.
    """
    lora = sys.modules.get("peft.tuners.lora.layer")
    layers = [m for m in model.modules() if lora and type(m) is lora.Linear and _is_plain(m)]
    if not layers or not _has_room([layer.base_layer.weight for layer in layers]):
        return []
    return [(layer, models.forward_name(layer), _merged_forward(layer)) for layer in layers]


def _adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _is_plain(layer: Any) -> bool:
    base, names = layer.base_layer, _adapters(layer)
    if layer.disable_adapters or layer.merged or not names or type(base) is not nn.Linear:
        return False
    parts = [base, *(side[name] for side in (layer.lora_A, layer.lora_B) for name in names)]
    return (
        all(type(p.weight) is nn.Parameter and p.weight.dtype == torch.float32 for p in parts)
        and not any("forward" in vars(p) or p._forward_hooks or p._forward_pre_hooks for p in parts)
        and not any(layer.use_dora.get(name) or name in getattr(layer, "lora_variant", {}) for name in names)
        and not any(layer.lora_B[name].bias is not None for name in names)
        and not (layer.training and any(getattr(layer.lora_dropout[name], "p", 0) for name in names))
    )


def _has_room(weights: list[torch.Tensor]) -> bool:
    needed, device = sum(weight.nbytes for weight in weights), weights[0].device
    return needed <= (
        torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _MOST_BYTES_ON_CPU
    )


def _merged_forward(layer: Any) -> Any:
    weight = layer.base_layer.weight
    for name in _adapters(layer):
        weight = torch.addmm(
            weight, layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name]
        )
    return functools.partial(nn.functional.linear, weight=weight, bias=layer.base_layer.bias)
