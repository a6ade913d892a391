"""`softmax.statistics` and `softmax.gradient`, by the Triton kernel where it runs and has proved right.

The kernel makes no float32 copy of a tile, so its gradients have the tile's own type.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from regraft.core import notices
from regraft.engine import devices
from regraft.engine.devices import selfcheck
from regraft.engine.head import kernel_launch, softmax
from regraft.engine.head.softmax import LogitTransform, Request, Upstream, Values

_WAY_OUT = "the head's softmax runs in torch"
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # of a gradient, by its type


def statistics(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None = None
) -> tuple[Values, Tensor | None]:
    fused = _trusted(_try_statistics, raw, transform, request, gain)
    return (_statistics if fused else softmax.statistics)(raw, targets, transform, request, gain)


def gradient(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, upstream: Upstream
) -> Tensor:
    fused = _trusted(_try_gradient, raw, transform, request)
    return (_gradient if fused else softmax.gradient)(raw, targets, transform, request, upstream)


def _statistics(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None = None
) -> tuple[Values, Tensor | None]:
    gains = None if gain is None else raw.new_full((len(raw),), gain, dtype=torch.float32)
    return kernel_launch.launch(raw, targets, transform, request, gains), None if gain is None else raw


def _gradient(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, upstream: Upstream
) -> Tensor:
    entropy = upstream[1] if request.entropy_gradient else None
    kernel_launch.launch(raw, targets, transform, Request(request.temperature), upstream[0], entropy)
    return raw


def _trusted(trial: Callable[..., None], raw: Tensor, transform: LogitTransform, *settings: object) -> bool:
    if not (raw.dtype in _TOLERANCE and raw.is_contiguous() and len(raw)):
        return False
    if not devices.has_triton(raw.device):
        if devices.is_cuda(raw.device):
            notices.warn(selfcheck.TOPIC, f"{_WAY_OUT}, because Triton is not installed: pip install triton")
        return False
    variant = trial, raw.device, raw.dtype, raw.shape[1], transform, settings
    return selfcheck.holds(
        "the Triton kernel", _WAY_OUT, variant, lambda: trial(*_sample(raw, transform), transform, *settings)
    )


def _sample(like: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """Rows from flat to peaked, with targets at both ends of the vocabulary and at the top."""
    size = like.shape[1]
    spreads = torch.tensor([[0.5], [2.0], [4.0], [8.0]])
    if transform.cap is not None:  # where the cap saturates, rounding alone would choose the top token
        spreads *= min(1.0, transform.cap / abs(transform.scale) / 16)
    raw = (torch.randn(4, size, generator=torch.Generator().manual_seed(0)) * spreads).to(like.dtype)
    targets = torch.tensor([0, int(raw[1].argmax()), size // 2, size - 1])
    return raw.to(like.device), targets.to(like.device)


def _try_statistics(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None
) -> None:
    wanted, wanted_slope = softmax.statistics(raw.clone(), targets, transform, request, gain)
    found, slope = _statistics(raw.clone(), targets, transform, request, gain)
    for name, value in wanted.items():
        if value.is_floating_point():  # as a distance from -1, since a mean logit is near zero
            selfcheck.compare(name, (found[name] - value).abs() + value.abs() + 1, value.abs() + 1, 2e-5)
        elif not torch.equal(found[name], value):
            raise selfcheck.Mismatch(f"{name} differs")
    if slope is not None and wanted_slope is not None:
        selfcheck.compare("the gradient", slope, wanted_slope, _TOLERANCE[raw.dtype])


def _try_gradient(raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request) -> None:
    upstream = torch.tensor([[1.0, -2.0, 0.5, 3.0], [2.0, 4.0, -3.0, 1.0]], device=raw.device).unbind()
    found, wanted = (
        way(raw.clone(), targets, transform, request, upstream) for way in (_gradient, softmax.gradient)
    )
    selfcheck.compare("the gradient", found, wanted, _TOLERANCE[raw.dtype])
