"""Pack rows into one sequence in which a prefix that several rows share appears once.

This runs on the host, in NumPy: the device is read once per batch, never once per row.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# A segment costs an attention call, so chance agreements of a token or two are not shared.
LEAST_SHARED_TOKENS = 4


@dataclass(frozen=True)
class Row:
    tokens: np.ndarray
    first_position: int = 0
    outputs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # offsets of those wanted

    @property
    def context(self) -> int:
        """How many tokens come before the first wanted output. Only their keys and values matter."""
        return int(self.outputs[0]) if len(self.outputs) else len(self.tokens)


class CachedPrefix(NamedTuple):
    """A prefix whose keys and values an earlier pass has kept."""

    row: Row
    slots: np.ndarray  # where that cache has each of its tokens


@dataclass
class Segment:
    """A run of tokens that the same rows share: a node of the prefix tree."""

    start: int  # among the packed tokens, or among the reused ones
    stop: int
    parent: "Segment | None"
    is_reused: bool  # its keys and values come from an earlier pass
    seen_from: int  # the packed tokens that attend to it, itself included, are one range
    seen_until: int

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Layout:
    """A packed batch. Keys are numbered as the packed tokens, followed by the reused ones."""

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    segments: list[Segment]  # parents first
    leaves: list[Segment]  # the last segment of each row
    rows: Sequence[Row]
    reused: np.ndarray  # [reused keys]: where the prefix cache has each

    @property
    def key_count(self) -> int:
        return len(self.tokens) + len(self.reused)

    @property
    def computed_segments(self) -> list[Segment]:
        """The segments that have queries, in the order of the packed tokens."""
        return [segment for segment in self.segments if not segment.is_reused]

    def keys_of(self, segment: Segment) -> slice:
        offset = len(self.tokens) if segment.is_reused else 0
        return slice(segment.start + offset, segment.stop + offset)

    def path(self, segment: Segment | None) -> np.ndarray:
        """The keys from the start of a row to the end of this segment."""
        parts = []
        while segment is not None:
            parts.append(np.r_[self.keys_of(segment)])
            segment = segment.parent
        return np.concatenate(parts[::-1])

    @cached_property
    def paths(self) -> list[np.ndarray]:
        return [self.path(leaf) for leaf in self.leaves]

    @cached_property
    def outputs(self) -> np.ndarray:
        """The packed token behind each wanted output, row after row."""
        return np.concatenate([path[row.outputs] for path, row in zip(self.paths, self.rows, strict=True)])

    @cached_property
    def copies(self) -> np.ndarray:
        """How many rows hold each packed token."""
        return np.bincount(np.concatenate(self.paths), minlength=len(self.tokens))[: len(self.tokens)]

    @cached_property
    def longest(self) -> int:
        return max(len(row.tokens) for row in self.rows)

    def visibility(self) -> np.ndarray:
        """[3, keys]: the first query that sees each key, the one after the last, and its depth in its row."""
        first, until, depth = found = np.zeros((3, self.key_count), np.int32)
        for segment in self.segments:
            keys, parent = self.keys_of(segment), segment.parent
            first[keys] = segment.seen_from if segment.is_reused else np.arange(keys.start, keys.stop)
            until[keys] = segment.seen_until
            above = 0 if parent is None else depth[self.keys_of(parent)][-1] + 1
            depth[keys] = np.arange(above, above + len(segment))
        return found


def pack(rows: Sequence[Row], cached: Sequence[CachedPrefix] = ()) -> Layout:
    """Lay out non-empty rows depth first. Prefixes found among `cached` are not laid out again."""
    everyone = [*rows, *(prefix.row for prefix in cached)]
    sort_keys = [_sort_key(row, reusable=row.context if cached else len(row.tokens)) for row in everyone]
    order = sorted(range(len(everyone)), key=lambda index: sort_keys[index].tobytes())
    common = [common_length(sort_keys[a], sort_keys[b]) for a, b in pairwise(order)]

    tokens, positions, slots, segments = [], [], [np.zeros(0, np.int64)], []
    leaves: dict[int, Segment] = {}
    packed = reused = 0
    stack: list[tuple[int, int, int, Segment | None]] = [(0, len(order), 0, None)]
    while stack:
        low, high, depth, parent = stack.pop()
        members = order[low:high]
        if min(members) >= len(rows):
            continue
        row = everyone[members[0]]
        end = min(common[low : high - 1], default=len(row.tokens))
        size = end - depth
        if size > 0 and (len(members) == 1 or size * (len(members) - 1) >= LEAST_SHARED_TOKENS):
            if max(members) >= len(rows):
                slots.append(cached[max(members) - len(rows)].slots[depth:end])
                parent = Segment(reused, reused + size, parent, True, packed, packed)
                reused += size
            else:
                tokens.append(row.tokens[depth:end])
                positions.append(np.arange(depth, end) + row.first_position)
                parent = Segment(packed, packed + size, parent, False, packed, packed + size)
                packed += size
            segments.append(parent)
            depth = end
        if len(members) == 1:
            assert parent is not None
            leaves[members[0]] = parent
        else:
            cuts = [low, *(i + 1 for i in range(low, high - 1) if common[i] == end), high]
            stack += [(a, b, depth, parent) for a, b in pairwise(cuts)][::-1]

    for segment in reversed(segments):
        if segment.parent is not None:
            segment.parent.seen_until = max(segment.parent.seen_until, segment.seen_until)
    ends = [leaves[index] for index in range(len(rows))]
    return Layout(np.concatenate(tokens), np.concatenate(positions), segments, ends, rows, np.hstack(slots))


class TokenCounter:
    """Bounds the tokens that rows pack into as they are added, without laying them out."""

    def __init__(self, cached: Sequence[Row] = ()) -> None:
        self._keys: list[np.ndarray] = []  # sorted, so that a row shares most with one of its neighbours
        self.tokens = 0
        self.add(cached)
        self.tokens = 0

    def add(self, rows: Sequence[Row]) -> None:
        for row in rows:
            key = _sort_key(row, len(row.tokens))
            self.tokens += len(key) - max(0, self._shared(key) - (LEAST_SHARED_TOKENS - 1))
            bisect.insort(self._keys, key, key=np.ndarray.tobytes)

    def has_context_of(self, row: Row) -> bool:
        """Whether an earlier row has all that comes before this one's first output."""
        return self._shared(_sort_key(row, len(row.tokens))) >= max(row.context, 1)

    def _shared(self, key: np.ndarray) -> int:
        at = bisect.bisect(self._keys, key.tobytes(), key=np.ndarray.tobytes)
        return max((common_length(key, other) for other in self._keys[max(0, at - 1) : at + 1]), default=0)


def prefixes_to_cache(layout: Layout, later: list[Row] | None, most: int) -> tuple[list[int], int]:
    """How much of each row to keep for a later pass, and the packed tokens in all, which are at most `most`.

    Where the `later` rows are known, only what one of them begins with is kept.
    """

    def wanted(row: Row) -> int:
        if later is None:
            return row.context
        alike = (x.tokens[: x.context] for x in later if x.first_position == row.first_position)
        return max((common_length(row.tokens[: row.context], other) for other in alike), default=0)

    lengths, depth_of = list(map(wanted, layout.rows)), np.full(len(layout.tokens), -1)
    for path, length in zip(layout.paths, lengths, strict=True):
        depth_of[path[:length]] = np.arange(length)
    depths = np.sort(depth_of[depth_of >= 0])
    if len(depths) <= most:
        return lengths, len(depths)
    limit = int(depths[most])
    return [min(length, limit) for length in lengths], int((depths < limit).sum())


def number_prefixes(table: np.ndarray) -> np.ndarray:
    """[rows, width]: numbers that are equal where two rows are equal up to and including that column."""
    order = sorted(range(len(table)), key=lambda row: table[row].tobytes())
    is_new, numbers = np.ones(table.shape, bool), np.empty(table.shape, np.int64)
    is_new[1:] = np.logical_or.accumulate(table[order[1:]] != table[order[:-1]], axis=1)
    numbers[order] = is_new.cumsum(0) * table.shape[1] + np.arange(table.shape[1])
    return numbers


def _sort_key(row: Row, reusable: int) -> np.ndarray:
    """Numbers that are equal where two rows may share. A token whose output is wanted is never reused."""
    key = (row.tokens.astype(np.int64) << 32) | (row.first_position << 1)
    key[reusable:] |= 1
    return key


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    different = np.flatnonzero(a[:size] != b[:size])
    return int(different[0]) if len(different) else size
