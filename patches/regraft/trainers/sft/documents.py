"""Rows that hold several documents each, told apart by positions that start again at zero."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.engine.errors import Unsupported


@dataclass(frozen=True)
class Documents:
    """Moves between the given table and one with a row for each document."""

    places: tuple[Tensor, Tensor]  # of each given token: its document, and its position there
    shape: tuple[int, int]

    @classmethod
    def of(cls, positions: Tensor) -> "Documents":
        starts = positions == 0
        follows = positions.diff(prepend=torch.full_like(positions[:, :1], -1)) == 1
        figures = torch.stack([(starts | follows).all(), starts.sum(), positions.max() + 1])
        is_regular, count, longest = figures.tolist()
        if not is_regular:
            raise Unsupported("its position ids do not count each document's tokens from zero")
        return cls((starts.flatten().cumsum(0).view_as(starts) - 1, positions), (count, longest))

    def apart(self, table: Tensor) -> Tensor:
        """Padded on the right with zeros."""
        return table.new_zeros(self.shape).index_put_(self.places, table)

    def together(self, table: Tensor) -> Tensor:
        return table[self.places]
