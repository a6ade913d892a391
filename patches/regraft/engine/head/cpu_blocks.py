"""A wide head on a CPU, read in blocks of the vocabulary with a running softmax.

A tile as wide as the vocabulary has too few rows to repay reading the weight, and is still large.
"""

import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.head import softmax
from regraft.engine.head.softmax import LogitTransform, Request, Values

ROWS, COLUMNS = 256, 8192


def serves(vocabulary: int, device: torch.device, itemsize: int) -> bool:
    """Not in half precision, which would round the two terms of the gradient before they cancel."""
    return vocabulary > COLUMNS and itemsize >= 4 and not devices.acts_as_gpu(device)


def statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    request: Request,
    jacobian: Tensor | None,
) -> Values:
    """As `softmax.statistics`, with products in `hidden`'s type. `jacobian` gets `d log_probs / d hidden`.

    That is `(1 - p) * slope * weight` of the target, less `p * slope * weight` of every other token.
    """
    of_targets = weight.index_select(0, targets).to(hidden.dtype)  # refuses a target that no block holds
    of_others, picked = torch.zeros_like(hidden), hidden.new_empty(len(hidden))
    sums, buffer = _RunningSoftmax(hidden, request.extras), hidden.new_empty(len(hidden) * COLUMNS)
    for start in range(0, len(weight), COLUMNS):
        block = weight[start : start + COLUMNS].to(hidden.dtype)
        raw = buffer[: len(hidden) * len(block)].view(len(hidden), len(block))
        if bias is None:
            torch.mm(hidden, block.T, out=raw)
        else:
            torch.addmm(bias[start : start + COLUMNS].to(hidden.dtype), hidden, block.T, out=raw)
        logits, slope = softmax.tempered(raw, transform, request.temperature, jacobian is not None)
        rows = ((start <= targets) & (targets < start + COLUMNS)).nonzero()[:, 0]
        own = rows, targets[rows] - start
        picked[rows] = logits[own]
        odds, fade = sums.add(logits, start)
        if jacobian is not None:
            odds[own] = 0
            of_others *= fade[:, None]
            if isinstance(slope, Tensor):
                of_targets[rows] *= slope[own][:, None]
                of_others.addmm_(odds.mul_(slope), block)
            else:
                of_targets[rows] *= slope
                of_others.addmm_(odds, block, alpha=slope)
        del block, slope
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
        if self._extras & {"top_token", "is_top1"}:  # a CPU's argmax is slow, and few rows have a new top
            rows = (rise > 0).nonzero()[:, 0]
            self._top_token[rows] = logits[rows].argmax(-1) + start
        if "mean_logits" in self._extras:
            self._logits += logits.sum(-1)
        fade = torch.exp(-rise)
        self.total *= fade
        logits.sub_(top[:, None])
        if "entropy" in self._extras:
            odds, weighted = softmax.exp_and_weighted_sum(logits)
            self._weighted = self._weighted * fade - self.total * rise + weighted
        else:
            odds = logits.exp_()
        self.total += odds.sum(-1)
        if "log_sum_sq_probs" in self._extras:
            self._squares = self._squares * fade**2 + torch.linalg.vector_norm(odds, dim=-1) ** 2
        return odds, fade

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
