"""Latent attention, as in DeepSeek's models: the cache holds what keys and values are expanded from.

The expansion is linear. So a query can be carried into the latent space and the result out of it, and a
step never expands the cache.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from regraft.core.changes import Override
from regraft.engine.attention.dispatch import Backend
from regraft.engine.model import structure

_EXPAND = "expand_kv"


class Expansion(NamedTuple):
    """One layer's way from its latents, joined along their last axis, to its keys and values."""

    function: Callable[..., tuple[Tensor, Tensor]]
    sizes: list[int]

    def __call__(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        return self.function(*(part.contiguous() for part in latents.split(self.sizes, -1)))

    def attend(self, backend: Backend, query: Tensor, attend: Callable[[Backend, Tensor], Tensor]) -> Tensor:
        """`attend` gets queries of the latents' size, and attends with the latents as keys and as values."""
        # Whatever the layer's projection is made of, an adapter or 4-bit weights, this gives its matrices.
        basis = torch.eye(sum(self.sizes), dtype=query.dtype, device=query.device)
        to_keys, to_values = (states[0] for states in self(basis[None, None]))
        absorbed = query[:, :, 0].transpose(0, 1).to(to_keys.dtype) @ to_keys.mT  # [heads, rows, latent]
        output = attend(as_plain(backend, query), absorbed.transpose(0, 1)[:, :, None])
        return (output[:, 0].transpose(0, 1).to(to_values.dtype) @ to_values).transpose(0, 1)[:, None]


def as_plain(backend: Backend, query: Tensor) -> Backend:
    """The layer's own backend would repeat the one latent head for each query head."""
    scale = backend.options.get("scaling") or query.shape[-1] ** -0.5
    options = {"scaling": scale, "dropout": backend.options.get("dropout")}
    return replace(backend, name="sdpa", function=sdpa_attention_forward, args=(), options=options)


class Latents:
    """While its `overrides` are in place, it sees what each layer expands."""

    def __init__(self, model: nn.Module) -> None:
        self._last: dict[nn.Module, tuple[Expansion, tuple[Tensor, ...]]] = {}
        layers = (m for m in structure.of(model).modules.values() if hasattr(type(m), _EXPAND))
        self.overrides: list[Override] = [
            (layer, _EXPAND, functools.partial(_expanding, self._last, layer, getattr(layer, _EXPAND)))
            for layer in layers
        ]

    def take(self, layer: nn.Module) -> tuple[Expansion, tuple[Tensor, ...]] | tuple[None, None]:
        """What this layer's newest keys and values were made from, each part [rows, 1, tokens, size]."""
        return self._last.pop(layer, (None, None))


def _expanding(last: dict, layer: nn.Module, expand: Callable, *parts: Tensor, **more: object) -> object:
    if not more and all(isinstance(part, Tensor) and part.shape[1:-2] == (1,) for part in parts):
        last[layer] = Expansion(expand, [part.shape[-1] for part in parts]), parts
    return expand(*parts, **more)
