"""The decoding step: the model's forward pass for one new token in each row of the KV cache."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.dispatch import carrier_mask
from regraft.engine.device import upload
from regraft.engine.generation.kv_cache import KVCache
from regraft.engine.generation.prefill import Prefilled, Prompts
from regraft.engine.model.protocols import Forward, LanguageModel
from regraft.engine.scoring.forward import plain_options


class DecodeStep:
    """A `graphs.replay.Step`. Its inputs are `tokens` and the cache's table."""

    def __init__(
        self, model: LanguageModel, forward: Forward, cache: KVCache, prompts: Prompts, start: Prefilled
    ) -> None:
        self.cache, self.recurrent = cache, start.recurrent_state
        self.shifts = start.position_shifts  # of all rows, by name
        self._forward, self._device = forward, prompts.ids.device
        self._options, self._token_types = plain_options(model), list(prompts.token_types)
        self._mask = carrier_mask(model, cache, 1, self._device) if start.states.layers else None
        self.make_inputs()

    def __call__(self) -> Tensor:
        """The logits, [rows, 1, vocabulary]."""
        inputs = self._options | {name: torch.zeros_like(self.tokens) for name in self._token_types}
        positions = self.cache.positions
        if self._mask is not None:
            shifted = positions if self._shifts is None else positions + self._shifts
            inputs |= {"attention_mask": self._mask, "position_ids": shifted}
        if self.recurrent:
            inputs |= self.recurrent.inputs(positions)
        with self.cache.step():
            logits = self._forward(input_ids=self.tokens, **inputs).logits
        if self.recurrent:
            self.recurrent.after_step()
        return logits

    def make_inputs(self) -> None:
        """New tensors, for the rows that the cache now has in front."""
        self.tokens = torch.zeros(self.cache.rows, 1, dtype=torch.int64, device=self._device)
        self._shifts = self.shifts_of(self.cache.names[: self.cache.rows])

    def shifts_of(self, names: np.ndarray) -> Tensor | None:
        """[..., rows, 1]: what the model adds to these rows' counts of tokens."""
        return None if self.shifts is None else self.shifts.index_select(-2, upload(names, self._device))

    def set_shifts(self, names: np.ndarray, shifts: Tensor) -> bool:
        """`shifts` are [rows, 1]. Returns whether the step reads the same tensors as before."""
        index = upload(names, self._device)
        if self.shifts is None or self._shifts is None:
            self.shifts = shifts.new_zeros(self.cache.names.max() + 1, 1).index_copy_(0, index, shifts)
            self.make_inputs()
            return False
        self.shifts = self.shifts.clone()
        self.shifts[..., index, :] = shifts
        self._shifts[...] = self.shifts.index_select(
            -2, upload(self.cache.names[: self.cache.rows], self._device)
        )
        return True

    def save(self, before_replay: bool) -> Callable[[], None]:
        parts = [self.recurrent.save()] if self.recurrent else []
        if before_replay:  # a replay with a frozen table writes where the step before it did
            parts.append(self.cache.save_previous_tokens())

        def undo() -> None:
            for restore in parts:
                restore()

        return undo

    def comparable(self, output: Tensor) -> Tensor:
        has_ended = upload(~self.cache.is_live[: self.cache.rows], output.device)
        return output.float().nan_to_num(0, 0, 0).masked_fill_(has_ended[:, None, None], 0)
