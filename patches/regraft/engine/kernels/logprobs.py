"""Log-probs and other statistics of one tile of logits, and their gradient. The arithmetic is float32.

`logits` are always the LM head's [tokens, vocabulary] output before its transform, and are overwritten. The
kernel makes no float32 copy of them, so its gradients have their own type.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from regraft.core import notices
from regraft.engine.device import kernels_of
from regraft.engine.kernels import selfcheck

Values = dict[str, Tensor]  # each [tokens]
Grads = tuple[Tensor, ...]  # the loss's gradient for each token's log-prob, and for its entropy

# The columns that the kernel writes. All but the first two are computed on request, as `top_token` is.
COLUMNS = ("log_probs", "log_normaliser", "is_top1", "entropy", "mean_logits", "log_sum_sq_probs")
_OTHERWISE = "the LM head's softmax runs in torch"
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # of a gradient, by its type


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class Request:
    """What a trainer wants of the LM head."""

    temperature: float = 1.0
    extras: frozenset[str] = frozenset()
    entropy_gradient: bool = False
    float32: bool = False  # project in float32 even under autocast
    spare_bytes: float = field(default=math.inf, compare=False)  # that the head may hold beyond TRL's
    stock_scored: int = field(default=0, compare=False)  # sizes the tiles, if TRL's head has fewer tokens


def statistics(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None = None
) -> tuple[Values, Tensor | None]:
    """Each token's values. With a `gain`, also `gain * d log_probs / d logits`."""
    is_trusted = _is_trusted(_check_statistics, logits, transform, request, gain)
    way = _kernel_statistics if is_trusted else reference_statistics
    return way(logits, targets, transform, request, gain)


def gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, grads: Grads
) -> Tensor:
    """The loss's gradient for the logits, from its gradient for each token's values."""
    is_trusted = _is_trusted(_check_gradient, logits, transform, request)
    way = _kernel_gradient if is_trusted else reference_gradient
    return way(logits, targets, transform, request, grads)


def reference_statistics(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None = None
) -> tuple[Values, Tensor | None]:
    logits, derivative = apply_transform(logits, transform, request.temperature, gain is not None)
    extras, index, values = request.extras, targets[:, None], {}
    if "mean_logits" in extras:
        values["mean_logits"] = logits.mean(-1)
    if extras & {"top_token", "is_top1"}:  # of logits that tie, as they often do, only the first counts
        top, top_token = logits.max(-1)
        values |= {"top_token": top_token} if "top_token" in extras else {}
        values |= {"is_top1": top_token == targets} if "is_top1" in extras else {}
    else:
        top = logits.amax(-1)
    picked = logits.sub_(top[:, None]).gather(1, index)[:, 0]
    weights = logits.exp() if "entropy" in extras else logits.exp_()
    total = weights.sum(-1)
    log_total = total.log()
    values |= {"log_probs": picked - log_total, "log_normaliser": top + log_total}
    if "entropy" in extras:
        values["entropy"] = log_total - logits.mul_(weights).nansum(-1) / total
    if "log_sum_sq_probs" in extras:
        values["log_sum_sq_probs"] = 2 * (torch.linalg.vector_norm(weights, dim=-1).log() - log_total)
    if gain is None:
        return values, None
    if not isinstance(derivative, Tensor):
        gain *= derivative
    grad = weights.mul_((-gain / total)[:, None])
    grad.scatter_add_(1, index, torch.full_like(total, gain)[:, None])
    return values, grad.mul_(derivative) if isinstance(derivative, Tensor) else grad


def reference_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, grads: Grads
) -> Tensor:
    grad_log_probs, grad_entropy = (grad[:, None] for grad in grads)
    logits, derivative = apply_transform(logits, transform, request.temperature, with_derivative=True)
    if request.entropy_gradient:
        log_probs = logits.log_softmax(-1)
        probs = torch.exp(log_probs, out=logits)
        entropy = -(probs * log_probs).sum(-1, keepdim=True)
        grad = probs.mul_(log_probs.add_(entropy).mul_(-grad_entropy).sub_(grad_log_probs))
    else:
        grad = logits.softmax(-1).mul_(-grad_log_probs)
    grad.scatter_add_(1, targets[:, None], grad_log_probs)
    return grad.mul_(derivative) if isinstance(derivative, Tensor) or derivative != 1 else grad


def apply_transform(
    logits: Tensor, transform: LogitTransform, temperature: float, with_derivative: bool
) -> tuple[Tensor, Tensor | float]:
    """The float32 logits after the model's transform and the temperature, and the derivative of that."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    factor = transform.scale / temperature
    if transform.cap is None:
        return logits if factor == 1 else logits.mul_(factor), factor
    tanh = logits.mul_(transform.scale / transform.cap).tanh_()
    derivative = tanh.square().sub_(1).mul_(-factor) if with_derivative else factor
    return tanh.mul_(transform.cap / temperature), derivative


def _kernel_statistics(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None = None
) -> tuple[Values, Tensor | None]:
    gains = None if gain is None else logits.new_full((len(logits),), gain, dtype=torch.float32)
    return _launch(logits, targets, transform, request, gains, None), None if gain is None else logits


def _kernel_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, grads: Grads
) -> Tensor:
    grad_entropy = grads[1] if request.entropy_gradient else None
    _launch(logits, targets, transform, Request(request.temperature), grads[0], grad_entropy)
    return logits


def _launch(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, *grads: Tensor | None
) -> Values:
    columns = logits.new_empty(len(logits), len(COLUMNS), dtype=torch.float32)
    top_tokens = logits.new_empty(len(logits), dtype=torch.int64)
    kernel = kernels_of(logits.device).logprobs
    assert kernel is not None
    given = [None if grad is None else grad.float().contiguous() for grad in grads]
    kernel((logits, targets.contiguous(), columns, top_tokens), given, transform, request)
    values = dict(zip(COLUMNS, columns.unbind(1), strict=True)) | {"top_token": top_tokens}
    if "is_top1" in request.extras:
        values["is_top1"] = values["is_top1"] != 0
    return {name: values[name] for name in ("log_probs", "log_normaliser", *request.extras)}


def _is_trusted(check: Callable[..., None], logits: Tensor, transform: LogitTransform, *more: object) -> bool:
    kernels = kernels_of(logits.device)
    if kernels.lacks_triton:
        notices.warn(selfcheck.TOPIC, f"{_OTHERWISE}, because Triton is not installed: pip install triton")
    if not (kernels.logprobs and logits.dtype in _TOLERANCE and logits.is_contiguous() and len(logits)):
        return False
    variant = check, logits.device, logits.dtype, logits.shape[1], transform, more

    def run() -> None:
        check(*_sample(logits, transform), transform, *more)

    return selfcheck.passes("the log-prob kernel", _OTHERWISE, variant, run)


def _sample(like: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """Rows from flat to peaked, with targets at both ends of the vocabulary and at the top."""
    size, spreads = like.shape[1], torch.tensor([[0.5], [2.0], [4.0], [8.0]])
    if transform.cap is not None:  # where the cap saturates, rounding alone would choose the top token
        spreads *= min(1.0, transform.cap / abs(transform.scale) / 16)
    logits = (torch.randn(4, size, generator=torch.Generator().manual_seed(0)) * spreads).to(like.dtype)
    targets = torch.tensor([0, int(logits[1].argmax()), size // 2, size - 1])
    return logits.to(like.device), targets.to(like.device)


def _check_statistics(
    logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None
) -> None:
    wanted, wanted_grad = reference_statistics(logits.clone(), targets, transform, request, gain)
    found, grad = _kernel_statistics(logits.clone(), targets, transform, request, gain)
    for name, value in wanted.items():
        if value.is_floating_point():  # as a distance from -1, since a mean logit is near zero
            selfcheck.compare(name, (found[name] - value).abs() + value.abs() + 1, value.abs() + 1, 2e-5)
        elif not torch.equal(found[name], value):
            raise selfcheck.Mismatch(f"{name} differs")
    if grad is not None and wanted_grad is not None:
        selfcheck.compare("the gradient", grad, wanted_grad, _TOLERANCE[logits.dtype])


def _check_gradient(logits: Tensor, targets: Tensor, transform: LogitTransform, request: Request) -> None:
    grads = torch.tensor([[1.0, -2.0, 0.5, 3.0], [2.0, 4.0, -3.0, 1.0]], device=logits.device).unbind()
    ways = _kernel_gradient, reference_gradient
    found, wanted = (way(logits.clone(), targets, transform, request, grads) for way in ways)
    selfcheck.compare("the gradient", found, wanted, _TOLERANCE[logits.dtype])
