"""A wide LM head, read in blocks of the vocabulary with a running softmax.

A tile as wide as the vocabulary has too few rows to repay reading the weight, and is still large.
"""

from dataclasses import replace

import torch
from torch import Tensor

from regraft.engine.kernels.logprobs import Values, apply_transform
from regraft.engine.scoring.lm_head import LogProbHead, join_values

ROWS, COLUMNS = 256, 8192
_CACHED_LOGITS = 2**19


def suits(vocabulary: int, itemsize: int) -> bool:
    """Not in half precision, which would round the two terms of the gradient before they cancel."""
    return vocabulary > COLUMNS and itemsize >= 4


def statistics(
    head: LogProbHead,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    jacobian: Tensor | None,
) -> Values | None:
    """Each token's values, or None if blocks do not suit. `jacobian` gets `d log_probs / d hidden`."""
    if head.targets.ndim > 1 or not suits(len(weight), dtype.itemsize):
        return None
    parts = []
    for tile in (slice(start, start + ROWS) for start in range(0, len(hidden), ROWS)):
        out = None if jacobian is None else jacobian[tile]
        parts.append(
            _tile(replace(head, targets=head.targets[tile]), hidden[tile].to(dtype), weight, bias, out)
        )
    return join_values(parts)


def _tile(
    head: LogProbHead, hidden: Tensor, weight: Tensor, bias: Tensor | None, jacobian: Tensor | None
) -> Values:
    """The Jacobian is `(1 - p) * weight` of the target, less `p * weight` of every other token."""
    targets, temperature = head.targets, head.request.temperature
    of_targets = weight.index_select(0, targets).to(hidden.dtype)  # refuses a target that no block holds
    of_others, picked = torch.zeros_like(hidden), hidden.new_empty(len(hidden))
    sums, buffer = _RunningSoftmax(hidden, head.request.extras), hidden.new_empty(len(hidden) * COLUMNS)
    for start in range(0, len(weight), COLUMNS):
        block = weight[start : start + COLUMNS].to(hidden.dtype)
        logits = buffer[: len(hidden) * len(block)].view(len(hidden), len(block))
        if bias is None:
            torch.mm(hidden, block.T, out=logits)
        else:
            torch.addmm(bias[start : start + COLUMNS].to(hidden.dtype), hidden, block.T, out=logits)
        logits, derivative = apply_transform(logits, head.transform, temperature, jacobian is not None)
        rows = ((start <= targets) & (targets < start + COLUMNS)).nonzero()[:, 0]
        own = rows, targets[rows] - start
        picked[rows] = logits[own]
        odds, rescale = sums.add(logits, start)
        if jacobian is not None:
            odds[own] = 0
            of_others *= rescale[:, None]
            if isinstance(derivative, Tensor):
                of_targets[rows] *= derivative[own][:, None]
                of_others.addmm_(odds.mul_(derivative), block)
            else:
                of_targets[rows] *= derivative
                of_others.addmm_(odds, block, alpha=derivative)
        del block, derivative
    values = sums.values(picked, targets, len(weight))
    if jacobian is not None:
        jacobian.copy_(of_targets * -values["log_probs"].expm1()[:, None] - of_others / sums.total[:, None])
    return values


class _RunningSoftmax:
    """Each row's sums over the blocks so far, of each token's odds against the top one."""

    def __init__(self, hidden: Tensor, extras: frozenset[str]) -> None:
        self._extras = extras
        # Finite, so that a first block that is wholly masked has odds of zero.
        self.top = hidden.new_full((len(hidden),), torch.finfo(hidden.dtype).min)
        self.total, self._weighted, self._squares, self._logits = self.top.new_zeros(4, len(hidden))
        self._top_token = torch.zeros_like(self.top, dtype=torch.long)

    def add(self, logits: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """The block's odds, in its logits' place, and the factor by which earlier odds have shrunk."""
        top = torch.maximum(self.top, logits.amax(-1))
        rise, self.top = top - self.top, top
        if self._extras & {"top_token", "is_top1"}:  # argmax is slow, and few rows have a new top
            rows = (rise > 0).nonzero()[:, 0]
            self._top_token[rows] = logits[rows].argmax(-1) + start
        if "mean_logits" in self._extras:
            self._logits += logits.sum(-1)
        self.total *= (rescale := torch.exp(-rise))
        logits.sub_(top[:, None])
        if "entropy" in self._extras:  # a few rows at a time, which stay in the cache and need no second tile
            parts = logits.split(max(torch.get_num_threads(), _CACHED_LOGITS // logits.shape[1]))
            copy = torch.empty_like(parts[0])
            weighted = torch.cat(
                [copy[: len(part)].copy_(part).mul_(part.exp_()).nansum(-1) for part in parts]
            )
            self._weighted = self._weighted * rescale - self.total * rise + weighted
        else:
            logits.exp_()
        self.total += logits.sum(-1)
        if "log_sum_sq_probs" in self._extras:
            self._squares = self._squares * rescale**2 + torch.linalg.vector_norm(logits, dim=-1) ** 2
        return logits, rescale

    def values(self, picked: Tensor, targets: Tensor, vocabulary: int) -> Values:
        log_total = self.total.log()
        extras = {
            "entropy": log_total - self._weighted / self.total,
            "mean_logits": self._logits / vocabulary,
            "top_token": self._top_token,
            "is_top1": self._top_token == targets,
            "log_sum_sq_probs": self._squares.log() - 2 * log_total,
        }
        always = {"log_probs": picked - self.top - log_total, "log_normaliser": self.top + log_total}
        return always | {name: value for name, value in extras.items() if name in self._extras}
