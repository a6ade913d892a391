"""Keep a pass's overrides in force wherever gradient checkpointing runs a part of it again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from regraft.core.changes import Override, overriding_all

# Where transformers' layers, and torch's own wrapper, keep the function that checkpoints.
_CHECKPOINTS = "_gradient_checkpointing_func", "checkpoint_fn"


def lasting(module: nn.Module, changes: Mapping[str, list[Override]]) -> list[Override]:
    """The changes, given by the name of the part that they act in, with what repeats them."""
    inner: defaultdict[str, dict[str, list[Override]]] = defaultdict(dict)
    for name in filter(None, changes):
        child, _, rest = name.partition(".")
        inner[child][rest] = changes[name]
    found = list(changes.get("", ()))
    for child, its in inner.items():
        found += lasting(module.get_submodule(child), its)  # checkpoints can be nested
    return found + [
        (module, name, repeating(vars(module)[name], found)) for name in _CHECKPOINTS if name in vars(module)
    ]


def repeating(checkpoint: Callable[..., Any], changes: list[Override]) -> Callable[..., Any]:
    """A function that checkpoints as the given one does, and runs its part under the changes each time."""

    def changed(part: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        with overriding_all(changes):
            return part(*inputs, **options)

    return lambda part, *inputs, **options: checkpoint(functools.partial(changed, part), *inputs, **options)
