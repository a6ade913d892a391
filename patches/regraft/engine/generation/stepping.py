"""The model's forward pass for one new token in each row."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from regraft.engine.generation.prefill import Prefilled


class Stepper:
    """It holds what rows carry from step to step, other than their keys and values."""

    def __init__(
        self,
        forward: Callable[..., Any],
        options: dict[str, Any],
        mask: Tensor | None,
        token_types: Iterable[str],
        start: Prefilled,
    ) -> None:
        """`mask` carries the cache of keys and values. A model without attention has none."""
        self._forward, self._options, self._mask = forward, options, mask
        self._token_types, self._shifts, self._states = list(token_types), start.shifts, start.states

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Both are [rows, 1], and a row's positions count its tokens. Returns the logits."""
        inputs = self._options | {name: torch.zeros_like(tokens) for name in self._token_types}
        if self._mask is not None:
            inputs["attention_mask"] = self._mask
            inputs["position_ids"] = positions if self._shifts is None else positions + self._shifts
        if self._states is None:
            return self._forward(input_ids=tokens, **inputs).logits
        logits = self._forward(input_ids=tokens, **inputs | self._states.inputs(positions)).logits
        self._states.settle()
        return logits

    def keep(self, rows: Tensor) -> None:
        """Only these rows go on, in this order."""
        if self._shifts is not None:
            self._shifts = self._shifts.index_select(-2, rows)
        if self._states is not None:
            self._states.keep(rows)

    def saved(self) -> Callable[[], None]:
        """A function that undoes the steps from now on."""
        return (lambda: None) if self._states is None else self._states.saved()
