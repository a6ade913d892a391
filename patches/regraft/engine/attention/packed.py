"""Attention over a packed layout: each token sees what it would see in its own row."""

import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.attention import selector
from regraft.engine.attention.bidirectional import Bidirectional
from regraft.engine.attention.dispatch import Attend, Backend, KvNumbering, WindowRule
from regraft.engine.device import kernels_of, upload
from regraft.engine.errors import Unsupported
from regraft.engine.kernels import Context
from regraft.engine.packing.prefix_tree import CachedPrefix, Layout, Row


@dataclass
class PrefixCache:
    """Keys and values that one pass keeps, without gradients, for a later pass to reuse."""

    prefixes: list[CachedPrefix]
    tokens: Tensor  # the packed tokens that they belong to
    pixels: Tensor | None = None  # of the batch that made it. Other images would have the same prefix keys
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each [1, heads, tokens, size]

    @classmethod
    def for_prefixes(
        cls, layout: Layout, lengths: list[int], device: torch.device, pixels: Tensor | None = None
    ) -> "PrefixCache":
        """An empty cache for so many of each row's first tokens."""
        paths = [path[:length] for path, length in zip(layout.paths, lengths, strict=True)]
        kept = np.unique(np.concatenate(paths))
        prefixes = [
            CachedPrefix(Row(row.tokens[: len(path)], row.first_position), np.searchsorted(kept, path))
            for row, path in zip(layout.rows, paths, strict=True)
        ]
        return cls(prefixes, upload(kept, device), pixels)

    def layer(self, number: int) -> tuple[Tensor, Tensor]:
        return self.layers[number]


States = dict[
    tuple[nn.Module, int], Tensor
]  # each attention layer's keys and values: [1, heads, tokens, size]


@dataclass
class TrainedPrefix(PrefixCache):
    """One prompt's keys and values as leaves, which collect the gradient of the passes that reuse them.

    A pass over a part of the prompt itself fills them in, or else sends on what they have collected.
    """

    states: States = field(default_factory=dict)
    span: slice | None = None  # the prompt's tokens that the pass computes
    gradients: States | None = None  # of those tokens. None while they are being filled in
    _filled: set[tuple[nn.Module, int]] = field(default_factory=set, init=False)

    @classmethod
    def for_prompt(cls, row: Row) -> "TrainedPrefix":
        return cls([CachedPrefix(row, np.arange(len(row.tokens)))], torch.arange(len(row.tokens)))

    def for_span(self, span: slice, sends_gradients: bool) -> "TrainedPrefix":
        """The cache for a pass that computes these of the prompt's tokens, and reuses those before them."""
        [(row, slots)] = self.prefixes
        before = CachedPrefix(Row(row.tokens[: span.start], row.first_position), slots[: span.start])
        grads = {key: leaf.grad[:, :, span] for key, leaf in self.states.items() if leaf.grad is not None}
        prefixes = [before] if span.start else []
        return replace(self, prefixes=prefixes, span=span, gradients=grads if sends_gradients else None)

    def extended(self, module: nn.Module, which: int, own: Tensor, reused: int) -> Tensor:
        """A layer's keys (0) or values (1), followed by the prompt's first `reused`."""
        key = module, which
        if self.span and self.gradients is None:
            if key in self._filled:  # checkpointing would not tell which of its calls it repeats
                raise Unsupported("its attention layers cannot be told apart")
            self._filled.add(key)
            if key not in self.states:
                shape = *own.shape[:2], len(self.tokens), own.shape[3]
                self.states[key] = own.new_zeros(shape, requires_grad=True)
            self.states[key].detach()[:, :, self.span] = own
        elif self.gradients and key in self.gradients and own.requires_grad:
            own = _AddGradient.apply(own, self.gradients[key])
        return torch.cat([own, self.states[key][:, :, :reused]], 2) if reused else own


class _AddGradient(torch.autograd.Function):
    """Unlike a second output of the layer, it also works inside a checkpoint."""

    @staticmethod
    def forward(ctx: Context, states: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0] + ctx.gradient, None


class PackedAttention:
    """The attention handler for one pass. Checkpointed layers call it again during the backward pass."""

    def __init__(
        self,
        layout: Layout,
        window_of: WindowRule,
        reuse: PrefixCache | None = None,
        fill: PrefixCache | None = None,
        bidirectional: Bidirectional | None = None,
        last_layer: Collection[nn.Module] = (),
    ) -> None:
        """In the modules of `last_layer`, only the layout's wanted outputs need to be right."""
        self.calls, self._numbering = 0, KvNumbering()
        self._layout, self._window_of, self._bidirectional = layout, window_of, bidirectional
        self._reuse, self._fill, self._last_layer = reuse, fill, last_layer
        self._reused_on = functools.cache(lambda device: upload(layout.reused, device))
        self._prepare = functools.cache(lambda form, *device: form(layout, *device))
        self._chosen: dict[Hashable, Attend] = {}

    def end_forward(self) -> None:
        """Layers that run again in the backward pass have nothing new to keep."""
        self._fill = None

    def __call__(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
        if not query.shape[2] == key.shape[2] == len(self._layout.tokens):
            raise ValueError("its attention does not have one query and one key per token")
        if getattr(backend.options.get("position_bias"), "shape", ())[-2:] == (query.shape[2], key.shape[2]):
            raise Unsupported("it adds a bias for each pair of tokens to its attention scores")
        self.calls += 1
        if self._fill and self._numbering.of(key) == len(self._fill.layers):
            kept = self._fill.tokens.to(key.device)
            self._fill.layers.append((key.detach()[:, :, kept], value.detach()[:, :, kept]))
        if isinstance(self._reuse, TrainedPrefix):
            key = self._reuse.extended(backend.module, 0, key, len(self._layout.reused))
            value = self._reuse.extended(backend.module, 1, value, len(self._layout.reused))
        elif self._reuse and len(self._layout.reused):
            slots, (keys, values) = self._reused_on(key.device), self._reuse.layer(self._numbering.of(key))
            key, value = torch.cat([key, keys[:, :, slots]], 2), torch.cat([value, values[:, :, slots]], 2)
        window, only_outputs = self._window_of(backend), backend.module in self._last_layer
        has_images = self._bidirectional and self._bidirectional.applies(window, only_outputs)
        if window is not None and window >= self._layout.longest:
            window = None
        causal = functools.partial(self._causal, backend, window, only_outputs)
        if self._bidirectional and has_images:
            return self._bidirectional(backend, window, causal, query, key, value)
        return causal(query, key, value)

    def _causal(self, backend: Backend, window: int | None, only_outputs: bool, *qkv: Tensor) -> Tensor:
        query, key, value = qkv
        looped: Callable | None = kernels_of(query.device).looped_attention
        if looped and backend.name in ("sdpa", "eager"):
            return self._prepare(looped)(backend, *qkv, window, only_outputs)
        # All that the choice reads and that can differ between the layers of one pass.
        kind = (
            *(backend.function, backend.is_plain_sdpa, backend.options.get("softcap"), window is None),
            *(query.device, query.dtype, query.shape, key.dtype, value.dtype, value.shape),
            *(backend.options.get("position_bias") is None, selector.needs_gradients(backend, qkv)),
        )
        if (attend := self._chosen.get(kind)) is None:
            form = selector.choose(self._layout, backend, qkv, window is not None)
            attend = self._chosen[kind] = self._prepare(form, query.device)
        return attend(backend, query, key, value, window)
