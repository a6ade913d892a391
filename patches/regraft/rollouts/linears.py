"""Linear layers as decoding wants them. The model's own weights are never written."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.scoring import lora

_MOST_MERGED_BYTES_ON_CPU = 2**30
_FEW_ROWS = 64
# CPU BLAS spreads two rows over its threads but not one, and works in blocks of 16: some rows go in twice.
_FASTER_COUNT = {1: 2} | dict.fromkeys(range(11, 16), 16)


def overrides(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """For `models.overriding_all`, and only where the arithmetic is float32.

    LoRA is folded into a copy of each weight. In half precision a small update would round away there,
    and the rollouts would come from another policy.
    """
    adapted = [(layer, name) for layer, name in lora.plain_layers(model) if _can_merge(layer, name)]
    if adapted and not _has_room([layer.base_layer.weight for layer, _ in adapted]):
        adapted = []
    matrices = [(layer, _merged(layer, name), layer.base_layer.bias) for layer, name in adapted]
    plain: Iterable[Any] = filter(lora.is_matrix, model.modules())
    matrices += [(m, m.weight, m.bias) for m in plain if m.weight.is_cpu and m.weight.dtype == torch.float32]
    return [(layer, "forward", functools.partial(_linear, weight, bias)) for layer, weight, bias in matrices]


def _linear(weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
    shape = hidden.shape
    if not (len(shape) == 3 and shape[1] == 1 and shape[0] <= _FEW_ROWS and hidden.is_cpu):
        return nn.functional.linear(hidden, weight, bias)
    # With a few rows, CPU BLAS is two to four times faster when the weights are on the left.
    rows = shape[0]
    columns = _FASTER_COUNT.get(rows, rows)
    hidden = hidden.contiguous() if columns == rows else torch.cat([hidden, hidden[: columns - rows]])
    product = torch.mm(weight, hidden.as_strided((shape[2], columns), (1, shape[2])))
    product = product.as_strided((rows, 1, product.shape[0]), (1, 1, columns))
    return product if bias is None else product + bias


def _has_room(weights: list[Tensor]) -> bool:
    needed, device = sum(weight.nbytes for weight in weights), weights[0].device
    room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _MOST_MERGED_BYTES_ON_CPU
    return needed <= room


def _can_merge(layer: Any, name: str) -> bool:
    drops_out = layer.training and getattr(layer.lora_dropout[name], "p", 0)
    return not drops_out and layer.base_layer.weight.dtype == layer.lora_A[name].weight.dtype == torch.float32


def _merged(layer: Any, name: str) -> Tensor:
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    return layer.base_layer.weight.addmm(up, down, alpha=layer.scaling[name])
