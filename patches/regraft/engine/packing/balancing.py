"""The experts' balancing loss of each of several micro-batches that share a pass.

It is not a sum over tokens, so the model's own function is called once for each, on that one's tokens.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import Override
from regraft.core.threads import thread
from regraft.engine.device import upload_all
from regraft.engine.errors import require_shape
from regraft.engine.packing.prefix_tree import Layout

_FUNCTION = "load_balancing_loss_func"
_PARAMETERS = "num_experts", "top_k", "attention_mask"  # after the logits


def can_split(model: nn.Module) -> bool:
    """Whether the model's `forward` hands its routers' logits to transformers' usual function."""
    forward = inspect.unwrap(type(model).forward)
    function = getattr(forward, "__globals__", {}).get(_FUNCTION)
    if not callable(function) or _FUNCTION not in forward.__code__.co_names:
        return False
    return tuple(inspect.signature(function).parameters)[1:] == _PARAMETERS


def by_parts(model: nn.Module, layout: Layout, rows: Sequence[int], device: torch.device) -> list[Override]:
    """Under these overrides the model's `aux_loss` is [parts]. Each part is so many of the layout's rows."""
    home, tables = sys.modules[inspect.unwrap(type(model).forward).__globals__["__name__"]], []
    for start, stop in itertools.pairwise(np.cumsum([0, *rows])):
        paths = np.concatenate([np.zeros(0, np.int64), *layout.paths[start:stop]])
        tables.append(np.stack(np.unique(paths, return_counts=True)))
    parts = upload_all(device, *tables)
    return [(home, _FUNCTION, functools.partial(_each, getattr(home, _FUNCTION), parts, len(layout.tokens)))]


def _each(
    function: Callable[..., Tensor],
    parts: list[Tensor],
    length: int,
    logits: Sequence[Tensor],
    num_experts: int,
    top_k: int,
    attention_mask: object = None,
) -> Tensor:
    """A part is [2, tokens]: its packed tokens, and how many of its rows hold each."""
    if thread.is_background:  # another model of this family is sampling
        return function(logits, num_experts, top_k, attention_mask)
    for layer in logits:
        require_shape(layer.shape[:1], (length,))

    def loss(tokens: Tensor, copies: Tensor) -> Tensor:
        own = tuple(layer.index_select(0, tokens.to(layer.device)) for layer in logits)
        return function(own, num_experts, top_k, copies[None])

    return torch.stack([loss(*part) for part in parts])
