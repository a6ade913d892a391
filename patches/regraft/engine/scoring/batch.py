"""A padded batch to score, and its scores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.packed import PrefixCache
from regraft.engine.packing.images import FIRST_IMAGE_KEY, PrefixKeys
from regraft.engine.packing.prefix_tree import Row


class HostBatch(NamedTuple):
    """A batch's tables on the host."""

    input_ids: np.ndarray  # [rows, width]
    attended: np.ndarray  # [rows, width]
    predicts: np.ndarray  # [rows, width]: the columns that predict a scored token
    no_grad_rows: np.ndarray  # [rows]


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [rows, width]
    attention_mask: Tensor  # [rows, width]
    scored: Tensor  # [rows, width]: the tokens whose log-prob is wanted
    media: dict[str, Tensor] = field(default_factory=dict)  # images and token types, as the model takes them
    aux_loss: bool = False
    no_grad_rows: Tensor | None = None  # [rows]: no gradient will reach these
    support_ids: Tensor | None = None  # [rows, last columns, K]: each token's candidates, padded with -1
    stock_tokens: int | None = None  # of stock's padded pass, if that is not this batch
    prefix_keys: PrefixKeys | None = None  # of its media, for packing

    @cached_property
    def host(self) -> HostBatch:
        """Read in one transfer."""
        ids, no_grad = self.input_ids, self.no_grad_rows
        no_grad = torch.zeros_like(ids) if no_grad is None else no_grad[:, None].expand_as(ids)
        tables = [x.to(ids.device, torch.int64) for x in (ids, self.attention_mask, self.scored, no_grad)]
        tokens, attended, scored, by_row = torch.stack(tables).cpu().numpy()
        predicts = np.pad(scored[:, 1:] != 0, ((0, 0), (0, 1)))
        return HostBatch(tokens, attended != 0, predicts, by_row[:, 0] != 0)

    def with_host(self, host: HostBatch) -> "Batch":
        """This batch, which then needs no transfer of its own."""
        vars(self)["host"] = host
        return self

    @property
    def width(self) -> int:
        return self.input_ids.shape[1]

    @property
    def stock_size(self) -> int:
        return self.stock_tokens or self.input_ids.numel()

    @property
    def keys(self) -> np.ndarray:
        """[rows, width]: the ids, in which the tokens of different images differ."""
        return self.prefix_keys.table if self.prefix_keys else self.host.input_ids

    def corner(self, rows: int, width: int, support_ids: Tensor | None, stock_tokens: int) -> "Batch":
        """The first rows, without the columns that only the others use."""
        ids, mask, scored = (x[:rows, :width] for x in (self.input_ids, self.attention_mask, self.scored))
        no_grad = None if self.no_grad_rows is None else self.no_grad_rows[:rows]
        keys = self.prefix_keys and replace(self.prefix_keys, table=self.keys[:rows, :width])
        part = Batch(ids, mask, scored, self.media, self.aux_loss, no_grad, support_ids, stock_tokens, keys)
        tables = (table[:rows, :width] for table in self.host[:3])
        return part.with_host(HostBatch._make([*tables, self.host.no_grad_rows[:rows]]))

    def token_counter(self, prompt_width: int) -> Callable[[slice], int]:
        """A function that bounds the tokens that some of these rows pack into."""
        lengths = (part.sum(1).tolist() for part in np.split(self.host.attended, [prompt_width], axis=1))
        rows = list(zip(equal_rows(self.keys[:, :prompt_width]), *lengths, strict=True))

        def count(part: slice) -> int:
            prompts = {group: prompt for group, prompt, _ in rows[part]}
            return sum(prompts.values()) + sum(completion for _, _, completion in rows[part])

        return count

    def obstacle_to_packing(self) -> str | None:
        if self.media and not self.prefix_keys:
            return f"the batch has {', '.join(sorted(self.media))}"
        if (np.diff(self.host.attended.astype(np.int8), prepend=0) == 1).sum(1).max() > 1:
            return "a row has padding between its tokens"
        if (self.host.predicts & ~self.host.attended).any():
            return "a scored token follows padding"
        return None

    def rows(self, chosen: np.ndarray, counts_padding: bool) -> list[Row]:
        """These rows without their padding and, unless a balancing loss counts them, their unread ends."""
        keys, host, rows = self.keys, self.host, []
        for index in np.flatnonzero(chosen):
            present, outputs = np.flatnonzero(host.attended[index]), np.flatnonzero(host.predicts[index])
            first, last = int(present[0]), present[-1] if self.aux_loss else outputs[-1]
            last = np.flatnonzero(keys[index] >= FIRST_IMAGE_KEY).max(initial=last)  # no image is cut
            rows.append(Row(keys[index, first : last + 1], first if counts_padding else 0, outputs - first))
        return rows


def equal_rows(table: np.ndarray) -> list[int]:
    """A number for each row, which equal rows share."""
    rows = [tuple(row) for row in table.tolist()]
    numbers = {row: number for number, row in enumerate(sorted(set(rows)))}
    return [numbers[row] for row in rows]


@dataclass(frozen=True)
class Scores:
    values: dict[str, Tensor]  # each [1 + scored tokens]; the first entry is a zero for all that is unscored
    slots: Tensor  # [rows, columns]: where `values` has what each column predicts
    tier: str
    reason: str = ""  # why the tier is no better
    vocabulary: int = 0
    aux_loss: Tensor | None = None
    prefix_cache: PrefixCache | None = None
    tokens: int = 0  # through the layers
    no_grad_rows: int = 0  # scored without a backward pass

    def __getitem__(self, name: str) -> Tensor:
        """[rows, columns - 1]: the value for each token after the first."""
        return self.values[name][self.slots[:, :-1]]
