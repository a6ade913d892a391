"""Attention over a packed layout: each token sees what it would see in its own row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention import batched, looped
from regraft.engine.attention.routing import Backend
from regraft.engine.attention.sharing import KeyNumbers
from regraft.engine.attention.two_way import TwoWay
from regraft.engine.packing.layout import Layout, Loan, Row

WindowRule = Callable[[Backend], int | None]


@dataclass
class KeyStore:
    """Keys and values that one pass keeps, without gradients, for a later pass."""

    loans: list[Loan]
    kept: Tensor  # the packed tokens that they belong to
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # [1, heads, kept, size]
    pixels: Tensor | None = None  # of the lender's batch. Other pictures would have the same letters

    @classmethod
    def for_prefixes(cls, layout: Layout, lengths: list[int], device: torch.device) -> "KeyStore":
        paths = [path[:length] for path, length in zip(layout.paths, lengths, strict=True)]
        kept = np.unique(np.concatenate(paths))
        loans = [
            (Row(row.tokens[: len(path)], row.first_position), np.searchsorted(kept, path))
            for row, path in zip(layout.rows, paths, strict=True)
        ]
        return cls(loans, devices.upload(kept, device))


class PackedAttention:
    """The handler for one pass. Checkpointed layers call it again during the backward pass."""

    def __init__(self, layout: Layout, window_of: WindowRule, lender: KeyStore | None = None) -> None:
        self.layout = layout
        self.calls = 0
        self.keep_in: KeyStore | None = None
        self.only_reads = False  # set around the last layer, whose other outputs nothing uses
        self.two_way: TwoWay | None = None
        self._window_of, self._keys = window_of, KeyNumbers()
        self._lender = lender if len(layout.borrowed) else None
        self._borrowed: Tensor | None = None
        self._on_cpu = looped.Looped(layout)
        self._batched = batched.Batched(layout)

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not query.shape[2] == key.shape[2] == len(self.layout.tokens):
            raise ValueError("its attention does not have one query and one key per token")
        number, is_new = self._keys.of(key) if self.keep_in or self._lender else (0, False)
        if self.keep_in is not None and is_new:
            kept = self.keep_in.kept.to(key.device)
            self.keep_in.layers.append((key.detach()[:, :, kept], value.detach()[:, :, kept]))
        if self._lender is not None:
            if self._borrowed is None or self._borrowed.device != key.device:
                self._borrowed = devices.upload(self.layout.borrowed, key.device)
            lent_key, lent_value = self._lender.layers[number]
            key = torch.cat([key, lent_key[:, :, self._borrowed]], dim=2)
            value = torch.cat([value, lent_value[:, :, self._borrowed]], dim=2)
        self.calls += 1
        window = self._window_of(backend)
        two_way = self.two_way if self.two_way and self.two_way.applies(window, self.only_reads) else None
        if window is not None and window >= self.layout.longest:
            window = None
        form = self._on_cpu if loops_on(query.device) and backend.name in ("sdpa", "eager") else self._batched
        if two_way is None:
            return form(backend, query, key, value, window, self.only_reads)
        causal = functools.partial(form, backend, window=window, only_reads=self.only_reads)
        return two_way(backend, query, key, value, window, causal)


def loops_on(device: torch.device) -> bool:
    """A call per segment wastes no work, but only a CPU starts an operation for nothing."""
    return not devices.acts_as_gpu(device)
