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
from regraft.engine.attention.routing import Carrier
from regraft.engine.mixing.rows import Rows
from regraft.engine.packing.layout import Layout

Forward = Callable[..., Any]

_MASK = "attention_mask"


@dataclass(frozen=True)
class Mixer:
    """A module whose output depends on earlier tokens, other than by attention."""

    name: str  # in the language model
    entries: tuple[str, ...] = ()  # the projections in it that are given its input
    exit: str | None = None  # the one whose output it returns


@contextmanager
def on_rows(model: nn.Module, mixers: Sequence[Mixer], layout: Layout, least_rows: int = 1) -> Iterator[None]:
    """For the pass in the block, and again wherever checkpointing repeats a part of it."""
    rows_on = functools.cache(lambda device: Rows(layout, device, least_rows))
    changes: list[Override] = []
    by_owner: dict[nn.Module, list[Override]] = {}
    for mixer in mixers:
        owners = [model]
        for name in mixer.name.split("."):
            owners.append(owners[-1].get_submodule(name))
        own = _OnRows(owners.pop(), mixer, rows_on).changes()
        changes += own
        for owner in owners:
            by_owner.setdefault(owner, []).extend(own)
    repeats = [change for owner, own in by_owner.items() for change in recomputing.repeating(owner, own)]
    with overriding_all(changes + repeats):
        yield


class _OnRows:
    def __init__(self, module: nn.Module, mixer: Mixer, rows_on: Callable[[torch.device], Rows]) -> None:
        self._rows_on, self._whole = rows_on, _current(module)
        self._entries = [_current(module.get_submodule(name)) for name in mixer.entries]
        self._exit = None if mixer.exit is None else _current(module.get_submodule(mixer.exit))

    def changes(self) -> list[Override]:
        module, name, forward = self._whole
        return [(module, name, functools.partial(self._forward, forward))]

    def _forward(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        packed = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        rows = self._rows_on(packed.device)
        spread, collected = rows.spread(packed), []

        def as_rows(value: Tensor) -> Tensor | None:
            if isinstance(value, Carrier):
                return None
            if value.shape[:2] == (1, rows.tokens):
                return spread if value is packed else rows.spread(value)
            return value

        def enter(project: Forward, hidden: Tensor, *a: Any, **k: Any) -> Tensor:
            if hidden is not spread:  # the mixer has masked it
                return project(hidden, *a, **k)
            with overriding_all(self._entries):  # fused adapters work together only while none is wrapped
                return rows.spread(project(packed, *a, **k))

        def leave(project: Forward, hidden: Tensor, *a: Any, **k: Any) -> Tensor:
            collected.append(True)
            return project(rows.collect(hidden), *a, **k)

        ends = [(*place, functools.partial(enter, project)) for *place, project in self._entries]
        if self._exit is not None:
            ends.append((*self._exit[:2], functools.partial(leave, self._exit[2])))
        args, kwargs = tree_map_only(Tensor, as_rows, (args, kwargs))
        if rows.mask is not None:
            args, kwargs = _with_mask(self._whole[0], args, kwargs, rows.mask)
        with overriding_all(ends):  # type: ignore[arg-type]
            result = forward(*args, **kwargs)
        if collected:  # a fused kernel can go around the exit
            return result
        return (rows.collect(result[0]), *result[1:]) if isinstance(result, tuple) else rows.collect(result)


def _current(module: nn.Module) -> Override:
    name = models.forward_name(module)
    return module, name, getattr(module, name)


def _with_mask(module: nn.Module, args: Any, kwargs: Any, mask: Tensor) -> tuple[Any, Any]:
    names = _parameters(type(module))
    if _MASK not in names:
        return args, kwargs
    place = names.index(_MASK)
    if place < len(args):
        return (*args[:place], mask, *args[place + 1 :]), kwargs
    return args, kwargs | {_MASK: mask}


@functools.cache
def _parameters(kind: type[nn.Module]) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]
