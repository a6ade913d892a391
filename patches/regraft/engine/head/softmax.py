"""What is read from one tile of logits, and the gradient of it. Always in float32."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from regraft.engine import devices

Values = dict[str, Tensor]  # each [tokens]
Upstream = tuple[Tensor, ...]  # the loss's gradient for each token's log-prob, and for its entropy

# Beside `log_probs` and `log_normaliser`, which are always there.
EXTRAS = frozenset({"entropy", "mean_logits", "is_top1", "top_token", "log_sum_sq_probs"})

_CACHED_LOGITS = 2**19


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        return raw * self.scale if self.cap is None else torch.tanh(raw * (self.scale / self.cap)) * self.cap


@dataclass(frozen=True)
class Request:
    temperature: float = 1.0
    extras: frozenset[str] = frozenset()
    entropy_gradient: bool = False
    float32: bool = False  # project in float32 even under autocast
    room: float = field(default=math.inf, compare=False)  # bytes that the head may hold beyond TRL's
    stock_scored: int = field(default=0, compare=False)  # sizes the tiles, if TRL's head has fewer tokens


def statistics(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, gain: float | None = None
) -> tuple[Values, Tensor | None]:
    """Per-token values of the head's [tokens, vocabulary] output, which is overwritten.

    With a `gain`, also `gain * d log_probs / d raw`.
    """
    logits, slope = tempered(raw, transform, request.temperature, with_slope=gain is not None)
    extras, index, values = request.extras, targets[:, None], {}
    if "mean_logits" in extras:
        values["mean_logits"] = logits.mean(-1)
    if "top_token" in extras:
        top, values["top_token"] = logits.max(-1)
    else:
        top = logits.amax(-1)
    picked = logits.sub_(top[:, None]).gather(1, index)[:, 0]
    if "is_top1" in extras:
        values["is_top1"] = _is_first_top(logits, targets, picked)
    weights, weighted = exp_and_weighted_sum(logits) if "entropy" in extras else (logits.exp_(), None)
    total = weights.sum(-1)
    log_total = total.log()
    values |= {"log_probs": picked - log_total, "log_normaliser": top + log_total}
    if weighted is not None:
        values["entropy"] = log_total - weighted / total
    if "log_sum_sq_probs" in extras:
        values["log_sum_sq_probs"] = 2 * (torch.linalg.vector_norm(weights, dim=-1).log() - log_total)
    if gain is None:
        return values, None
    if not isinstance(slope, Tensor):
        gain *= slope
    gradient = weights.mul_((-gain / total)[:, None]).scatter_add_(
        1, index, torch.full_like(total, gain)[:, None]
    )
    return values, gradient.mul_(slope) if isinstance(slope, Tensor) else gradient


def gradient(
    raw: Tensor, targets: Tensor, transform: LogitTransform, request: Request, upstream: Upstream
) -> Tensor:
    """The loss's gradient for the head's output, which is overwritten, from its gradient per token."""
    of_log_probs, of_entropy = upstream
    logits, slope = tempered(raw, transform, request.temperature, with_slope=True)
    if request.entropy_gradient:
        log_probs = logits.log_softmax(-1)
        probs = torch.exp(log_probs, out=logits)
        entropy = -(probs * log_probs).sum(-1, keepdim=True)
        result = probs.mul_(log_probs.add_(entropy).mul_(-of_entropy[:, None]).sub_(of_log_probs[:, None]))
    else:
        result = logits.softmax(-1).mul_(-of_log_probs[:, None])
    result.scatter_add_(1, targets[:, None], of_log_probs[:, None])
    return result.mul_(slope) if isinstance(slope, Tensor) or slope != 1 else result


def _is_first_top(lowered: Tensor, targets: Tensor, picked: Tensor) -> Tensor:
    """Of logits that tie, as they often do in half precision, only the first counts. Each row's top is 0."""
    if devices.acts_as_gpu(lowered.device):
        return lowered.argmax(-1) == targets
    hits = picked == 0  # a CPU's argmax is many times slower than its amax
    for row in hits.nonzero()[:, 0].tolist():
        if target := int(targets[row]):
            hits[row] = lowered[row, :target].amax() < 0
    return hits


def exp_and_weighted_sum(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`exp(logits)`, and each row's sum of `logits * exp(logits)`. The logits are overwritten."""
    if devices.acts_as_gpu(logits.device):
        weights = logits.exp()
        return weights, logits.mul_(weights).nansum(-1)
    # A few rows at a time, which stay in the cache. A second tile would double the head's memory.
    blocks = logits.split(max(torch.get_num_threads(), _CACHED_LOGITS // logits.shape[1]))
    copy = torch.empty_like(blocks[0])
    return logits, torch.cat([copy[: len(rows)].copy_(rows).mul_(rows.exp_()).nansum(-1) for rows in blocks])


def tempered(
    raw: Tensor, transform: LogitTransform, temperature: float, with_slope: bool
) -> tuple[Tensor, Tensor | float]:
    """The logits, and their slope against the head's output, which is overwritten."""
    logits, slope = raw.to(torch.promote_types(raw.dtype, torch.float32)), transform.scale / temperature
    if transform.cap is None:
        return logits if slope == 1 else logits.mul_(slope), slope
    bent = logits.mul_(transform.scale / transform.cap).tanh_()
    slopes = bent.square().sub_(1).mul_(-slope) if with_slope else slope
    return bent.mul_(transform.cap / temperature), slopes
