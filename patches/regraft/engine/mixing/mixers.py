"""Give each mixer padded rows in the middle of a packed pass.

A mixer carries a state from token to token, so packed rows would leak into each other. Its own `forward`
runs, with whatever kernels that has. The projections at its two ends still see each token only once.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regraft.core.changes import Override, overriding_all
from regraft.engine import models, recomputing
from regraft.engine.mixing.rows import Rows
from regraft.engine.packing.layout import Layout

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Mixer:
    """A module whose output depends on earlier tokens, other than by attention."""

    name: str  # in the language model
    entries: tuple[str, ...] = ()  # the projections in it that are given its input, or a multiple of it
    exit: str | None = None  # the one whose output it returns


@contextmanager
def on_rows(model: nn.Module, mixers: Sequence[Mixer], layout: Layout, least_rows: int = 1) -> Iterator[None]:
    """For the pass in the block, and again wherever checkpointing repeats a part of it."""
    rows_on = functools.cache(lambda device: Rows(layout, device, least_rows))
    changes = {}
    for mixer in mixers:
        changes[mixer.name] = _OnRows(model.get_submodule(mixer.name), mixer, rows_on).changes()
    with overriding_all(recomputing.lasting(model, changes)):
        yield


class _OnRows:
    def __init__(self, module: nn.Module, mixer: Mixer, rows_on: Callable[[torch.device], Rows]) -> None:
        self._rows_on, self._module = rows_on, module
        self._entries = [_current(module.get_submodule(name)) for name in mixer.entries]
        self._exits = [_current(module.get_submodule(mixer.exit))] if mixer.exit else []

    def changes(self) -> list[Override]:
        return _through(self._forward, [_current(self._module)])

    def _forward(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        packed = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        rows = self._rows_on(packed.device)
        spread = rows.spread(packed)

        def as_rows(value: Tensor) -> Tensor | None:
            if value.ndim == 4 and value.shape[:2] == (1, 1):  # attention's mask
                return None
            if value.shape[:2] == (1, rows.tokens):
                return spread if value is packed else rows.spread(value)
            return value

        def enter(project: Forward, hidden: Tensor, *a: Any, **k: Any) -> Tensor:
            if rows.mask is not None:  # what it makes of the padding may count
                return project(hidden, *a, **k)
            hidden = packed if hidden is spread else rows.collect(hidden)
            with overriding_all(self._entries):  # fused adapters work together only while none is wrapped
                return rows.spread(project(hidden, *a, **k))

        def leave(project: Forward, hidden: Tensor, *a: Any, **k: Any) -> Tensor:
            return project(rows.collect(hidden), *a, **k)

        ends = _through(enter, self._entries) + _through(leave, self._exits)
        args, kwargs = tree_map_only(Tensor, as_rows, (args, kwargs))
        if rows.mask is not None:
            args, kwargs = _with_mask(self._module, args, kwargs, rows.mask)
        with overriding_all(ends):
            result = forward(*args, **kwargs)
        # There may be no exit, or a fused kernel may go around it.
        return tree_map_only(Tensor, lambda x: rows.collect(x) if x.shape[:2] == rows.shape else x, result)


def _current(module: nn.Module) -> Override:
    name = models.forward_name(module)
    return module, name, getattr(module, name)


def _through(wrapper: Forward, forwards: list[Override]) -> list[Override]:
    return [(module, name, functools.partial(wrapper, forward)) for module, name, forward in forwards]


def _with_mask(module: nn.Module, args: Any, kwargs: Any, mask: Tensor) -> tuple[Any, Any]:
    for place, name in enumerate(_parameters(type(module).forward)):
        if name.endswith("mask") and place < len(args):
            return (*args[:place], mask, *args[place + 1 :]), kwargs
        if name.endswith("mask"):
            return args, kwargs | {name: mask}
    return args, kwargs


@functools.cache
def _parameters(forward: Forward) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
