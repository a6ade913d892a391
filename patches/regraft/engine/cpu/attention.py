"""Packed attention as a loop over segments, which wastes no work. Memory grows only with the tokens."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention.dispatch import Backend
from regraft.engine.attention.padded import Masks, additive_mask, causal
from regraft.engine.device import compute_dtype
from regraft.engine.kernels import Context
from regraft.engine.packing.prefix_tree import Layout

_QUERIES_PER_CALL = 256

Block = tuple[slice, slice, bool]  # queries, keys, and whether the queries start with those keys


class Looped:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._masks: Masks = {}

    def __call__(
        self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, window: int | None, only_outputs: bool
    ) -> Tensor:
        """With `only_outputs`, the tokens before a segment's first wanted output are left out."""
        if backend.is_plain_sdpa and window is None and k.shape[-1] == v.shape[-1]:
            qkv = (_by_key_head(x.to(compute_dtype(v)), k.shape[1]) for x in (q, k, v))
            blocks = self._output_blocks if only_outputs else self._blocks
            return _MergedBlocks.apply(*qkv, blocks, backend.options.get("scaling")).flatten(1, 2)[None]
        # The model's own backend attends, so that soft caps, sinks and dropout are its own.
        segments, parts, mask = self._layout.computed_segments, [], self._mask(window, q)
        paths = [self._layout.path(segment) for segment in segments]
        everyone, lengths = torch.from_numpy(np.concatenate(paths)), [len(path) for path in paths]
        all_keys, all_values = (x.index_select(2, everyone).split(lengths, dim=2) for x in (k, v))
        all_queries = q.split([len(segment) for segment in segments], dim=2)
        for segment, queries, keys, values in zip(segments, all_queries, all_keys, all_values, strict=True):
            before = keys.shape[2] - len(segment)
            skipped = self._first_output(segment.start, segment.stop) - segment.start if only_outputs else 0
            if skipped:
                parts.append(v.new_zeros(1, skipped, q.shape[1], v.shape[-1]))
            for start in range(skipped, len(segment), _QUERIES_PER_CALL):
                stop = min(start + _QUERIES_PER_CALL, len(segment))
                seen = slice(0 if window is None else max(0, before + start - window + 1), before + stop)
                corner = mask[:, :, start - stop :, seen.start - seen.stop :]
                parts.append(backend(queries[:, :, start:stop], keys[:, :, seen], values[:, :, seen], corner))
        return torch.cat(parts, dim=1)

    @cached_property
    def _blocks(self) -> list[Block]:
        layout = self._layout
        return [
            (slice(s.seen_from, s.seen_until), layout.keys_of(s), not s.is_reused) for s in layout.segments
        ]

    @cached_property
    def _output_blocks(self) -> list[Block]:
        blocks = []
        for queries, keys, is_causal in self._blocks:
            first = self._first_output(queries.start, queries.stop)
            if is_causal and first < keys.stop - 1:
                blocks.append((queries, keys, True))
            elif first < queries.stop:
                blocks.append((slice(first, queries.stop), keys, False))
        return blocks

    @cached_property
    def _sorted_outputs(self) -> np.ndarray:
        return np.append(np.unique(self._layout.outputs), len(self._layout.tokens))

    def _first_output(self, start: int, stop: int) -> int:
        return min(stop, int(self._sorted_outputs[np.searchsorted(self._sorted_outputs, start)]))

    def _mask(self, window: int | None, query: Tensor) -> Tensor:
        """Every call's mask is the bottom right corner of this one."""
        if (kind := (window, compute_dtype(query))) not in self._masks:
            longest = self._layout.longest
            allowed = causal(min(_QUERIES_PER_CALL, longest), longest, window, query.device)
            self._masks[kind] = additive_mask(allowed, kind[1])[None, None]
        return self._masks[kind]


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """[1, heads, tokens, size] as [key heads, group, tokens, size]."""
    states = states if states.stride(-1) == 1 else states.contiguous()  # the kernel would misread it silently
    return states.squeeze(0).unflatten(0, (key_heads, -1))


class _MergedBlocks(torch.autograd.Function):
    """SDPA's own CPU kernel, once per segment for all the tokens that see it: no mask and no copied key.

    Partial softmaxes merge through their log-normalisers. Given the merged output and normaliser,
    the kernel's backward pass gives each block's exact share of the gradient.
    It takes what `_by_key_head` gives, and returns [tokens, key heads, group, size].
    """

    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float
    ) -> Tensor:
        (heads, group, length, size), exact = query.shape, torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(length, heads, group, size, dtype=exact).movedim(0, 2)
        normaliser = query.new_full((heads, group, length), -torch.inf, dtype=exact)
        key, value = (x.expand(-1, group, -1, -1) for x in (key, value))
        for queries, keys, is_causal in blocks:
            part, part_normaliser = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], is_causal=is_causal, scale=scale
            )
            so_far = normaliser[:, :, queries]
            output[:, :, queries].lerp_(part.to(exact), torch.sigmoid(part_normaliser - so_far)[..., None])
            torch.logaddexp(so_far, part_normaliser, out=so_far)
        output = output.to(query.dtype).movedim(2, 0)
        ctx.save_for_backward(query, key, value, output, normaliser)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normaliser = ctx.saved_tensors
        grad, output = grads[0].movedim(0, 2), output.movedim(0, 2)
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key[:, :1], value[:, :1]))
        for queries, keys, is_causal in ctx.blocks:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(grad[:, :, queries], query[:, :, queries], key[:, :, keys], value[:, :, keys]),
                *(output[:, :, queries], normaliser[:, :, queries], 0.0, is_causal),
                scale=ctx.scale,
            )
            grad_query[:, :, queries].add_(parts[0])
            grad_key[:, 0, keys], grad_value[:, 0, keys] = (part.sum(1) for part in parts[1:])
        return grad_query, grad_key, grad_value, None, None
