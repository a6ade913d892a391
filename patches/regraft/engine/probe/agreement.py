"""Tell rounding from a fault, in readings of several tiny batches.

Rounding scatters values to both sides, and a wrong scale moves them all one way. So beside the size of the
difference, which rounding alone makes large in half precision, its slope is held to its standard error.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from regraft.engine.probe.readings import Reading, relative_error

LOG_PROBS, GRADIENTS, BALANCE = "its log-probs", "its gradients", "its balancing loss"
LEAST_SPREAD = 0.1  # of log-probs: a model that rates all tokens alike still rounds
GRADIENT_ALLOWANCE = 3  # gradients gather more rounding than values
MOST_BATCHES = 8

_LEAST_BATCHES_TO_REFUSE = 3  # in one or two, a token can have gone to another expert
_MOST_ERROR = {LOG_PROBS: 0.2, GRADIENTS: 0.6, BALANCE: 0.2}  # however much the model magnifies rounding
_LEAST_SLOPE = 0.01  # a constant that is rounded to bfloat16 is off by up to 0.4%
_SHARP_SLOPE = 0.03  # once the limit is this low, no more batches are read
_STANDARD_ERRORS = 5
_INDEPENDENT_ROWS = 25  # about as many as a tiny batch has tokens


def errors(found: Reading, own: Reading) -> dict[str, float]:
    sizes = {LOG_PROBS: relative_error(found.log_probs, own.log_probs, LEAST_SPREAD)}
    if own.gradient is not None and found.gradient is not None:
        sizes[GRADIENTS] = relative_error(found.gradient, own.gradient)
    if own.aux_loss is not None and found.aux_loss is not None:
        sizes[BALANCE] = relative_error(found.aux_loss, own.aux_loss)
    elif own.aux_loss is not found.aux_loss:
        sizes[BALANCE] = math.inf
    return sizes


@dataclass(frozen=True)
class Verdict:
    excess: float  # the largest difference as a share of its limit
    quantity: str
    settled: bool  # more batches would not change it


class Evidence:
    """Medians over the batches decide, so that no single one does."""

    def __init__(self, limits: dict[str, float]) -> None:
        self._limits, self._batches = limits, 0
        self._errors: defaultdict[str, list[float]] = defaultdict(list)
        self._noise: defaultdict[str, list[float]] = defaultdict(list)
        self._fits: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, found: Reading, own: Reading) -> None:
        self._batches += 1
        for name, error in errors(found, own).items():
            self._errors[name].append(error)
        for name, fit in _fits(found, own).items():
            self._fits[name].append(fit if math.isfinite(sum(fit)) else (math.inf, 0.0))

    def add_noise(self, rounded_otherwise: Reading, own: Reading) -> None:
        """Some models magnify rounding more than others."""
        for name, error in errors(rounded_otherwise, own).items():
            self._noise[name].append(error)

    def sizes(self) -> dict[str, tuple[float, float]]:
        """Each quantity's error, and its limit."""
        noise = {name: min(2 * median(found), _MOST_ERROR[name]) for name, found in self._noise.items()}
        return {
            name: (median(found), max(self._limits[name], noise.get(name, 0)))
            for name, found in self._errors.items()
        }

    def slopes(self) -> dict[str, tuple[float, float]]:
        """How far each quantity's scale is from one, and its limit."""
        found = {}
        for name, fits in self._fits.items():
            slope = median(slope for slope, _ in fits)
            between = 1.5 * median(abs(other - slope) for other, _ in fits) if math.isfinite(slope) else 0
            scatter = max(between, median(within for _, within in fits))
            found[name] = abs(slope), _LEAST_SLOPE + _STANDARD_ERRORS * scatter / math.sqrt(len(fits))
        return found

    def verdict(self) -> Verdict:
        slopes = self.slopes()
        measures = (*self.sizes().items(), *slopes.items())
        excess, quantity = max((found / limit, name) for name, (found, limit) in measures)
        if excess < 1:
            settled = all(limit <= _SHARP_SLOPE for _, limit in slopes.values())
        else:
            settled = excess > 2 and self._batches >= _LEAST_BATCHES_TO_REFUSE
        return Verdict(excess, quantity, settled)


def _fits(found: Reading, own: Reading) -> dict[str, tuple[float, float]]:
    """Each quantity's slope, and the standard error of that.

    A change is fitted to the middle of both readings: fitted to one, that one's rounding would tilt it.
    """
    fits = {}
    if own.leverage is not None:
        change = found.log_probs - own.log_probs
        slope, rest = _fit(change, own.leverage + change / 2)
        fits[LOG_PROBS] = float(slope), float(rest) / math.sqrt(len(change) - 1)
    if own.gradient is not None and found.gradient is not None:
        middle = (found.gradient + own.gradient) / 2
        # Token by token, because one token's gradient is often larger than all the others'.
        if (reached := (middle != 0).any(-1)).any():
            slope, rest = _fit((found.gradient - own.gradient)[reached], middle[reached])
            fits[GRADIENTS] = float(slope.median()), float(rest.median()) / math.sqrt(_INDEPENDENT_ROWS)
    if own.aux_loss is not None and found.aux_loss is not None:
        ours, theirs = (loss.float().cpu().reshape(-1) for loss in (found.aux_loss, own.aux_loss))
        fits[BALANCE] = float(_fit(ours - theirs, (ours + theirs) / 2)[0]), 0.0
    return fits


def _fit(change: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
    """By least squares over the last axis: the slope, and the relative size of what it leaves."""
    size = along.square().sum(-1).clamp(min=torch.finfo(along.dtype).tiny)
    slope = (change * along).sum(-1) / size
    return slope, ((change - slope[..., None] * along).square().sum(-1) / size).sqrt()
