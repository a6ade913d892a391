"""A padded batch to score, and its scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.packed import PrefixCache
from regraft.engine.device import upload_all
from regraft.engine.packing.images import FIRST_IMAGE_KEY, PrefixKeys, first_equals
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
    # If it holds several micro-batches that each have a balancing loss: how many attended rows each has.
    parts: tuple[int, ...] = ()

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

    @property
    def needed(self) -> np.ndarray:
        """[rows]: those that have a scored token, or one that a balancing loss counts."""
        return np.asarray((self.host.attended if self.aux_loss else self.host.predicts).any(1))

    def with_tables(self, host: HostBatch) -> "Batch":
        """A batch like this one, with other rows. Its images and candidates are left to the caller."""
        tables = host.input_ids, host.attended, np.roll(host.predicts, 1, 1), host.no_grad_rows
        ids, mask, scored, no_grad = upload_all(self.input_ids.device, *tables)
        no_grad_rows = None if self.no_grad_rows is None else no_grad
        other = replace(self, input_ids=ids, attention_mask=mask, scored=scored, no_grad_rows=no_grad_rows)
        return other.with_host(host)

    def stands_for(self, other: "Batch") -> bool:
        """Whether this batch's scores are the other's too."""
        shapes = (x.shape for x in (other.input_ids, other.attention_mask, other.scored))
        if self.aux_loss != other.aux_loss or any(shape != self.input_ids.shape for shape in shapes):
            return False
        mine, theirs = self.host, other.host
        is_read = mine.attended | np.roll(mine.predicts, 1, 1)
        return (
            np.array_equal(mine.attended, theirs.attended)
            and np.array_equal(mine.predicts, theirs.predicts)
            and np.array_equal(mine.input_ids[is_read], theirs.input_ids[is_read])
            and not (mine.no_grad_rows & ~theirs.no_grad_rows).any()
            and _same_candidates(self.support_ids, other.support_ids)
            and _same_images(self.prefix_keys, other)
        )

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


def _same_candidates(mine: Tensor | None, theirs: Tensor | None) -> bool:
    if mine is None or theirs is None:
        return mine is theirs
    return torch.equal(mine, theirs[:, -mine.shape[1] :])


def _same_images(used: PrefixKeys | None, batch: Batch) -> bool:
    """Whether rows with these keys show the pixels that the batch has."""
    if used is None or (given := batch.prefix_keys) is None:
        return used is None and not batch.media
    if used.pixels is given.pixels and np.array_equal(used.table, given.table):
        return used.marks_images == given.marks_images
    ours, theirs = used.images_in(used.table), given.images_in(given.table)
    if len(ours) != len(theirs) or used.marks_images != given.marks_images:
        return False
    firsts = first_equals([*ours, *theirs])
    return given.has_adjacent <= used.has_adjacent and firsts[: len(ours)] == firsts[len(ours) :]


def stack(batches: Sequence[Batch], stock_tokens: int) -> Batch:
    """All their rows, padded on the right. Their prefix keys must number the first one's images."""
    first, width = batches[0], max(batch.width for batch in batches)

    def stacked(tables: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.pad(table, ((0, 0), (0, width - table.shape[1]))) for table in tables])

    *tables, no_grad_rows = zip(*(batch.host for batch in batches), strict=True)
    host = HostBatch._make([*map(stacked, tables), np.concatenate(no_grad_rows)])
    keys = first.prefix_keys and replace(first.prefix_keys, table=stacked(batch.keys for batch in batches))
    support_ids = _stacked_candidates(batches, width)
    parts = tuple(int(batch.needed.sum()) for batch in batches) if first.aux_loss else ()
    return replace(
        first, support_ids=support_ids, stock_tokens=stock_tokens, prefix_keys=keys, parts=parts
    ).with_tables(host)


def _stacked_candidates(batches: Sequence[Batch], width: int) -> Tensor | None:
    tables = [(ids, width - batch.width) for batch in batches if (ids := batch.support_ids) is not None]
    if not tables:
        return None
    columns, size = max(ids.shape[1] + after for ids, after in tables), max(ids.shape[2] for ids, _ in tables)

    def padded(ids: Tensor, after: int) -> Tensor:
        margins = 0, size - ids.shape[2], columns - ids.shape[1] - after, after
        return torch.nn.functional.pad(ids, margins, value=-1)

    return torch.cat([padded(*table) for table in tables])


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
    aux_loss: Tensor | None = None  # [parts], if the batch has such
    prefix_cache: PrefixCache | None = None
    tokens: int = 0  # through the layers
    no_grad_rows: int = 0  # scored without a backward pass

    def __getitem__(self, name: str) -> Tensor:
        """[rows, columns - 1]: the value for each token after the first."""
        return self.values[name][self.slots[:, :-1]]


def concatenated(parts: Sequence[Scores]) -> Scores:
    """The scores of batches of one width, as those of all their rows."""
    starts = np.cumsum([0, *(len(part.values["log_probs"]) for part in parts)]).tolist()
    slots = torch.cat(
        [part.slots + start * (part.slots != 0) for part, start in zip(parts, starts, strict=False)]
    )
    values = {name: torch.cat([part.values[name] for part in parts]) for name in parts[0].values}
    return replace(parts[0], values=values, slots=slots, tokens=sum(part.tokens for part in parts))
