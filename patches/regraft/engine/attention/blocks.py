"""Packed attention for a model loaded with flex attention: one block-sparse call, and no copied key."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from regraft.core import notices
from regraft.engine import devices
from regraft.engine.attention import flex, sight
from regraft.engine.attention.buckets import ON_SEGMENTS, Buckets
from regraft.engine.attention.flex import BLOCK
from regraft.engine.attention.routing import Backend
from regraft.engine.devices import selfcheck
from regraft.engine.packing.layout import Layout

KERNEL = "block-sparse flex attention"


class Blocks:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._masks: dict[int | None, BlockMask] = {}
        self._kernel = flex.fused
        if devices.stands_in(device):
            self._kernel = flex.unfused
            notices.note(selfcheck.TOPIC, "flex attention runs unfused, as a CPU's kernel has no gradients")

    def __call__(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = block_mask(self._layout, window, self._device)
        return flex.on(self._kernel, backend)(query, key, value, self._masks[window])  # type: ignore[arg-type]


class Segments(Buckets):
    """Padded segments for a flex backend. Nothing is compiled."""

    def __call__(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        return super().__call__(with_dense_masks(backend), query, key, value, window)


def with_dense_masks(backend: Backend) -> Backend:
    """What a flex backend computes, without compiling."""
    as_sdpa = dataclasses.replace(backend, name="sdpa", function=sdpa_attention_forward)
    is_plain = backend.function is flex_attention_forward and backend.options.get("softcap") is None
    # SDPA keeps no scores for the backward pass.
    return as_sdpa if is_plain and as_sdpa.is_plain_sdpa else flex.on(flex.unfused, backend)


class BlocksOrSegments:
    """For one pass, in which a kernel that passed its self-check can still need a graph and not get it."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._blocks = Blocks(layout, device)
        self._segments = functools.cache(lambda: Segments(layout, device))
        # A layer that checkpointing recomputes must save the same tensors as the first time.
        self._was_fused: dict[nn.Module, bool] = {}

    def __call__(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        if self._was_fused.setdefault(backend.module, KERNEL not in selfcheck.withdrawn):
            try:
                return self._blocks(backend, query, key, value, window)
            except flex.NotFused as failure:
                self._was_fused[backend.module] = False
                selfcheck.withdrawn[KERNEL] = f"could not be compiled: {failure}"
        notices.fallback(selfcheck.TOPIC, f"{ON_SEGMENTS}, because {KERNEL} {selfcheck.withdrawn[KERNEL]}")
        return self._segments()(backend, query, key, value, window)


def block_mask(layout: Layout, window: int | None, device: torch.device) -> BlockMask:
    """Built from each key's range of queries; `create_block_mask` would look at every pair."""
    queries, keys = len(layout.tokens), len(layout.tokens) + len(layout.borrowed)
    first, until, depth = np.pad(sight.ranges(layout), ((0, 0), (0, -keys % BLOCK)))  # no query sees padding
    reach = depth + (window or layout.longest)

    def per_block(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = np.pad(values, (0, -len(values) % BLOCK), mode="edge").reshape(-1, BLOCK)
        return blocks.min(1), blocks.max(1)

    starts = np.arange(0, queries, BLOCK)[:, None]
    shallowest, deepest = (x[:, None] for x in per_block(depth[:queries]))
    firsts, untils, reaches = (per_block(x[:keys]) for x in (first, until, reach))
    some = (firsts[0] < starts + BLOCK) & (starts < untils[1]) & (shallowest < reaches[1])
    full = (firsts[1] <= starts) & (starts + BLOCK <= untils[0]) & (deepest < reaches[0])
    full[:, keys // BLOCK :] = False

    first_of, until_of, depth_of, reach_of = (devices.upload(x, device) for x in (first, until, depth, reach))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_of[key] <= query) & (query < until_of[key]) & (depth_of[query] < reach_of[key])

    partial = some & ~full
    tables = [table for chosen in (partial, full, partial.T, full.T) for table in _listed(chosen, device)]
    return BlockMask((queries, keys), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[arg-type, misc]


def _listed(chosen: np.ndarray, device: torch.device) -> list[Tensor]:
    """For each row of blocks: how many are chosen, and their numbers first."""
    counts, order = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
    return [devices.upload(x[None, None].astype(np.int32, order="C"), device) for x in (counts, order)]
