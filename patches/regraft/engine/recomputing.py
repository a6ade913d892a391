"""Keep a pass's overrides in force wherever gradient checkpointing runs a part of it again."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from regraft.core.changes import Override, overriding_all

# Where transformers' layers, and torch's own wrapper, keep the function that checkpoints.
_CHECKPOINTS = "_gradient_checkpointing_func", "checkpoint_fn"


def repeating(owner: nn.Module, changes: list[Override]) -> list[Override]:
    """What to override so that `changes` hold in all that `owner` checkpoints, each time that it runs."""
    return [
        (owner, name, functools.partial(_checkpoint, vars(owner)[name], changes))
        for name in _CHECKPOINTS
        if name in vars(owner)
    ]


def _checkpoint(checkpoint: Callable[..., Any], changes: list[Override], part: Any, *a: Any, **k: Any) -> Any:
    def repeatable(*inputs: Any, **options: Any) -> Any:
        with overriding_all(changes):
            return part(*inputs, **options)

    return checkpoint(repeatable, *a, **k)
