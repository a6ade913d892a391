"""Packed attention for a model loaded with flex attention: one block-sparse call, and no copied key.

transformers' flex backend keeps its soft caps, sinks and biases; only the kernel under it is ours. Its own
compiled kernel shares eight graphs among all callers, and then runs unfused without raising.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention, noop_mask
from transformers.integrations import flex_attention as upstream
from transformers.integrations.flex_attention import compile_friendly_flex_attention  # noqa: F401 (a pin)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from regraft.core import changes, notices
from regraft.engine import isolation
from regraft.engine.attention.dispatch import Backend
from regraft.engine.attention.padded import ON_SEGMENTS, PaddedSegments
from regraft.engine.device import compute_dtype, kernels_of, upload, without_autocast
from regraft.engine.errors import summarize
from regraft.engine.kernels import selfcheck
from regraft.engine.packing.prefix_tree import Layout

NAME, KERNEL = "flex_attention", "block-sparse flex attention"
BLOCK = 128
MOST_GRAPHS = 32  # a model needs a few: with and without gradients or reused keys, for each kind of layer

Kernel = Callable[..., object]


class NotCompiled(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Choice:
    """Passed as `kernel_options`, which the backend hands to its kernel unread."""

    kernel: Kernel
    kernel_options: object


class BlockSparse:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._mask = functools.cache(lambda window: block_mask(layout, window, device))
        self._kernel: Kernel = compiled
        if not kernels_of(device).compiles_flex_attention:
            self._kernel = unfused
            notices.note(selfcheck.TOPIC, "flex attention runs unfused, as a CPU's kernel has no gradients")

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        return with_kernel(self._kernel, backend)(q, k, v, self._mask(window))


class BlockSparseOrPadded:
    """For one pass, in which a kernel that passed its self-check can still need a graph and not get it."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._sparse = BlockSparse(layout, device)
        self._padded = functools.cache(lambda: Padded(layout, device))
        # A layer that checkpointing recomputes must save the same tensors as the first time.
        self._was_sparse: dict[nn.Module, bool] = {}

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if self._was_sparse.setdefault(backend.module, KERNEL not in selfcheck.withdrawn):
            try:
                return self._sparse(backend, q, k, v, window)
            except NotCompiled as failure:
                self._was_sparse[backend.module] = False
                selfcheck.withdrawn[KERNEL] = f"could not be compiled: {failure}"
        notices.fallback(selfcheck.TOPIC, f"{ON_SEGMENTS}, because {KERNEL} {selfcheck.withdrawn[KERNEL]}")
        return self._padded()(backend, q, k, v, window)


class Padded(PaddedSegments):
    """Padded segments for a flex backend. Nothing is compiled."""

    def __call__(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        return super().__call__(with_dense_masks(backend), q, k, v, window)


def with_dense_masks(backend: Backend) -> Backend:
    """A backend that computes what this flex backend does, without compiling."""
    as_sdpa = dataclasses.replace(backend, name="sdpa", function=sdpa_attention_forward)
    is_plain = backend.function is upstream.flex_attention_forward and backend.options.get("softcap") is None
    # SDPA keeps no scores for the backward pass.
    return as_sdpa if is_plain and as_sdpa.is_plain_sdpa else with_kernel(unfused, backend)


def with_kernel(kernel: Kernel, backend: Backend) -> Backend:
    """This backend with `compiled` or `unfused` under it."""
    install()
    choice = _Choice(kernel, backend.options.get("kernel_options"))
    return dataclasses.replace(backend, options=backend.options | {"kernel_options": choice})


def block_mask(layout: Layout, window: int | None, device: torch.device) -> BlockMask:
    """Built from each key's range of queries; `create_block_mask` would look at every pair."""
    queries, keys = len(layout.tokens), layout.key_count
    first, until, depth = np.pad(layout.visibility(), ((0, 0), (0, -keys % BLOCK)))  # no query sees padding
    reach = depth + (window or layout.longest)

    def per_block(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = np.pad(values, (0, -len(values) % BLOCK), mode="edge").reshape(-1, BLOCK)
        return blocks.min(1), blocks.max(1)

    def counts_and_indices(chosen: np.ndarray) -> list[Tensor]:
        tables = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
        return [upload(table[None, None].astype(np.int32, order="C"), device) for table in tables]

    starts = np.arange(0, queries, BLOCK)[:, None]
    shallowest, deepest = (x[:, None] for x in per_block(depth[:queries]))
    firsts, untils, reaches = (per_block(x[:keys]) for x in (first, until, reach))
    some = (firsts[0] < starts + BLOCK) & (starts < untils[1]) & (shallowest < reaches[1])
    full = (firsts[1] <= starts) & (starts + BLOCK <= untils[0]) & (deepest < reaches[0])
    full[:, keys // BLOCK :] = False
    first_of, until_of, depth_of, reach_of = (upload(x, device) for x in (first, until, depth, reach))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_of[key] <= query) & (query < until_of[key]) & (depth_of[query] < reach_of[key])

    partial = some & ~full
    tables = [table for chosen in (partial, full, partial.T, full.T) for table in counts_and_indices(chosen)]
    return BlockMask((queries, keys), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[arg-type, misc]


def compiled(*qkv: Tensor, **options: object) -> object:
    """The kernel, compiled for any length. Raises NotCompiled where it would otherwise run unfused."""
    from torch._dynamo import config, exc
    from torch.fx.experimental import _config as shapes

    # A layer that is recomputed must run as it did the first time, so it gets a graph whatever the count.
    is_recomputed = torch._C._current_graph_task_id() != -1
    limit = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    # Set for each call, because torch keeps these for each thread.
    with (
        isolation.dynamo_resumed(),
        config.patch({limit: MOST_GRAPHS * (1 + is_recomputed), "specialize_float": True}),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]  # sizes are equal only by chance
    ):
        try:
            return _compile()(*qkv, **options)
        except exc.FailOnRecompileLimitHit as failure:
            raise NotCompiled("it needs more graphs than Dynamo allows") from failure
        except exc.TorchDynamoException as failure:
            raise NotCompiled(summarize(failure)) from failure


@functools.cache
def _compile() -> Kernel:
    return torch.compile(_only_compiled, dynamic=True, fullgraph=True)


def _only_compiled(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> object:
    """Dynamo counts graphs by function, so this one has a count of its own."""
    if not torch.compiler.is_dynamo_compiling():
        raise NotCompiled("torch.compile is turned off, or has given up")
    return flex_attention(query, key, value, **options)


def unfused(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> object:
    """Torch's definition of the kernel, in plain operators. Its own eager form needs Dynamo for gradients."""
    from torch._higher_order_ops.flex_attention import math_attention

    dtype, sees = compute_dtype(query), getattr(options.get("block_mask"), "mask_mod", noop_mask)
    states = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    with without_autocast(query.device):
        output, log2_total = math_attention(*states, options["score_mod"], (sees,), scale, {})[:2]
    if options.get("return_aux") is not None:
        return output, SimpleNamespace(lse=log2_total * math.log(2))
    return (output, log2_total * math.log(2)) if options.get("return_lse") else output


def install() -> None:
    """Wrap transformers' compiled kernel, so that a call can choose another."""
    name = "compile_friendly_flex_attention"
    changes.wrap(vars(upstream), name, f"{name} is wrapped", lambda own: functools.partial(_dispatch, own))


def _dispatch(stock: Kernel, *qkv: Tensor, training: bool = False, **options: object) -> object:
    if torch.compiler.is_dynamo_compiling():
        return stock(*qkv, training=training, **options)
    if isinstance(choice := options.get("kernel_options"), _Choice):
        return choice.kernel(*qkv, **options | {"kernel_options": choice.kernel_options})
    if isolation.is_dynamo_paused() and qkv[1].shape[2] <= BLOCK:
        return cast(Kernel, unfused)(*qkv, **options)
    with isolation.dynamo_resumed():  # too long for the probe, so it is another thread's real work
        return stock(*qkv, training=training, **options)
