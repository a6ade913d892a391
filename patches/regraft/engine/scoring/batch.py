"""A padded batch to score, and its scores."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention.packed import KeyStore
from regraft.engine.media.spelling import FIRST_LETTER, Spelling
from regraft.engine.packing.layout import Row


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [rows, width]
    attention_mask: Tensor  # [rows, width]
    scored: Tensor  # [rows, width]: the tokens whose log-prob is wanted
    media: dict[str, Any] = field(default_factory=dict)  # images and the like, for the model as they are
    aux_loss: bool = False
    idle: Tensor | None = None  # [rows]: no gradient will reach these
    support: Tensor | None = None  # [rows, last columns, K]: what each token was drawn from, padded with -1
    stock_tokens: int | None = None  # of stock's padded pass, if that is not this batch
    spelling: Spelling | None = None  # of its media, for packing

    @property
    def stock_size(self) -> int:
        return self.stock_tokens or self.input_ids.numel()

    def corner(self, rows: int, width: int, **changes: Any) -> "Batch":
        """The first rows, without the columns that only the others use. It needs no transfer of its own.

        The caller gives it its support.
        """
        part = dataclasses.replace(
            self,
            input_ids=self.input_ids[:rows, :width],
            attention_mask=self.attention_mask[:rows, :width],
            scored=self.scored[:rows, :width],
            idle=None if self.idle is None else self.idle[:rows],
            **changes,
        )
        if self.spelling:
            vars(part)["spelling"] = dataclasses.replace(self.spelling, letters=self.letters[:rows, :width])
        *tables, idle = self.on_host
        vars(part)["on_host"] = (*(table[:rows, :width] for table in tables), idle[:rows])
        return part

    def lending_pictures_to(self, other: "Batch") -> "Batch | None":
        """The other batch, spelt as if each row had the pictures of this one's. None if it cannot have."""
        if self.spelling is None:
            return other
        letters, in_picture = other.on_host[0].copy(), self.letters >= FIRST_LETTER
        wanted = letters == self.spelling.image_token
        if not np.array_equal(wanted.sum(1), in_picture.sum(1)):
            return None
        letters[wanted] = self.letters[in_picture]
        spelt = dataclasses.replace(other, spelling=dataclasses.replace(self.spelling, letters=letters))
        vars(spelt)["on_host"] = other.on_host
        return spelt

    def above(self, other: "Batch") -> "Batch":
        """These rows and then the other's, which show the same pictures. It needs no transfer of its own."""
        width = max(self.input_ids.shape[1], other.input_ids.shape[1])

        def stacked(*tables: np.ndarray) -> np.ndarray:
            return np.concatenate([np.pad(table, ((0, 0), (0, width - table.shape[1]))) for table in tables])

        *tables, idle = zip(self.on_host, other.on_host, strict=True)
        tokens, attended, predicts = (stacked(*pair) for pair in tables)
        ids, mask, scored = devices.upload_all(
            self.input_ids.device, tokens, attended, np.roll(predicts, 1, 1)
        )
        both = Batch(ids, mask, scored, self.media, stock_tokens=self.stock_size)
        if self.spelling:
            spelling = dataclasses.replace(self.spelling, letters=stacked(self.letters, other.letters))
            both = dataclasses.replace(both, spelling=spelling)
        vars(both)["on_host"] = tokens, attended, predicts, np.concatenate(idle)
        return both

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

    @property
    def letters(self) -> np.ndarray:
        """The ids, in which the tokens of different pictures differ."""
        return self.spelling.letters if self.spelling else self.on_host[0]

    def token_counter(self, prompt_width: int) -> Callable[[slice], int]:
        """A bound on the tokens that some of these rows pack into."""
        tokens, attended = self.letters, self.on_host[1]
        lengths = (part.sum(1).tolist() for part in np.split(attended, [prompt_width], axis=1))
        rows = list(zip(equal_rows(tokens[:, :prompt_width]), *lengths, strict=True))
        return lambda part: (
            sum({group: prompt for group, prompt, _ in rows[part]}.values())
            + sum(row[2] for row in rows[part])
        )

    def obstacle_to_packing(self) -> str | None:
        if self.media and not self.spelling:
            return f"the batch has {', '.join(sorted(self.media))}"
        _, attended, predicts, _ = self.on_host
        if (np.diff(attended.astype(np.int8), prepend=0) == 1).sum(1).max() > 1:
            return "a row has padding between its tokens"
        if (predicts & ~attended).any():
            return "a scored token follows padding"
        return None

    def rows(self, chosen: np.ndarray, counts_padding: bool) -> list[Row]:
        """Rows without their padding and, unless a balancing loss counts them, their unread ends."""
        tokens, (_, attended, predicts, _) = self.letters, self.on_host
        rows = []
        for index in np.flatnonzero(chosen):
            present, reads = np.flatnonzero(attended[index]), np.flatnonzero(predicts[index])
            first, last = int(present[0]), present[-1] if self.aux_loss else reads[-1]
            last = np.flatnonzero(tokens[index] >= FIRST_LETTER).max(initial=last)  # no picture is cut
            rows.append(Row(tokens[index, first : last + 1], first if counts_padding else 0, reads - first))
        return rows


def equal_rows(table: np.ndarray) -> list[int]:
    """A number for each row, which equal rows share. Older torch has no `unique` by rows on MPS."""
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
    keys: KeyStore | None = None
    tokens: int = 0  # through the layers
    idle_rows: int = 0  # scored without a backward pass

    def __getitem__(self, name: str) -> Tensor:
        """[rows, columns - 1]: the value for each token after the first."""
        return self.values[name][self.slots[:, :-1]]
