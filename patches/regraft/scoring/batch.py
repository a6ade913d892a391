"""A padded batch to score, and its scores."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.scoring.attention import KeyStore
from regraft.scoring.packing import Row


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [rows, width]
    attention_mask: Tensor  # [rows, width]
    scored: Tensor  # [rows, width]: the tokens whose log-prob is wanted
    media: dict[str, Any] = field(default_factory=dict)  # images and the like, for the model as they are
    aux_loss: bool = False
    idle: Tensor | None = None  # [rows]: no gradient will reach these

    @cached_property
    def on_host(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Ids, attended tokens, columns that predict a scored token, and idle rows, in one transfer."""
        ids = self.input_ids
        idle = torch.zeros_like(ids) if self.idle is None else self.idle[:, None].expand_as(ids)
        parts = torch.stack(
            [x.to(ids.device, torch.int64) for x in (ids, self.attention_mask, self.scored, idle)]
        )
        tokens, attended, scored, idle_rows = parts.cpu().numpy()
        predicts = np.pad(scored[:, 1:] != 0, ((0, 0), (0, 1)))
        return tokens, attended != 0, predicts, idle_rows[:, 0] != 0

    def obstacle_to_packing(self) -> str | None:
        if self.media:
            return f"the batch has {', '.join(sorted(self.media))}"
        _, attended, predicts, _ = self.on_host
        if (np.diff(attended.astype(np.int8), prepend=0) == 1).sum(1).max() > 1:
            return "a row has padding between its tokens"
        if (predicts & ~attended).any():
            return "a scored token follows padding"
        return None

    def rows(self, chosen: np.ndarray, counts_padding: bool) -> list[Row]:
        """Rows without their padding and, unless a balancing loss counts them, their unread ends."""
        tokens, attended, predicts, _ = self.on_host
        rows = []
        for index in np.flatnonzero(chosen):
            present, reads = np.flatnonzero(attended[index]), np.flatnonzero(predicts[index])
            first, last = int(present[0]), present[-1] if self.aux_loss else reads[-1]
            rows.append(Row(tokens[index, first : last + 1], first if counts_padding else 0, reads - first))
        return rows


@dataclass(frozen=True)
class Scores:
    values: dict[str, Tensor]  # each [1 + scored tokens]; the first entry is a zero for all that is unscored
    slots: Tensor  # [rows, columns]: where `values` has what each column predicts
    tier: str
    reason: str = ""  # why the tier is no better
    vocabulary: int = 0
    aux_loss: Tensor | None = None
    keys: KeyStore | None = None
    tokens: int = 0  # through the layers
    idle_rows: int = 0  # scored without a backward pass

    def __getitem__(self, name: str) -> Tensor:
        """[rows, columns - 1]: the value for each token after the first."""
        return self.values[name][self.slots[:, :-1]]
