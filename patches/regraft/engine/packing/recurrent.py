"""Give state-space, convolution and linear-attention layers padded rows in the middle of a packed pass.

Such a recurrent layer carries a state from token to token, so packed rows would leak into each other. Its own
`forward` runs, with whatever kernels that has. The projections at its two ends still see each token once.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regraft.core.changes import Override, overriding_all
from regraft.engine.device import upload
from regraft.engine.model.wrappers import forward_name, through_recomputation
from regraft.engine.packing.gather import PaddedRows
from regraft.engine.packing.prefix_tree import Layout

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class RecurrentLayer:
    """A module whose output depends on earlier tokens, other than by attention."""

    name: str  # in the language model
    in_projections: tuple[str, ...] = ()  # those in it that are given its input, or a multiple of it
    out_projection: str | None = None  # the one whose output it returns


class _LayoutRows(PaddedRows):
    """A layout's tokens as padded rows. A row that another one contains is left out.

    Each row starts in the column of its first position, so left padding is there only where it counts.
    """

    def __init__(self, layout: Layout, device: torch.device, least: int = 1) -> None:
        """Left-padded rows are repeated until there are `least` of them."""
        paths = [layout.path(end) for end in layout.segments if end.seen_until == end.stop]
        if layout.positions[paths[0][0]] and len(paths) < least:
            paths *= least
        starts = [int(layout.positions[path[0]]) for path in paths]
        width = max(start + len(path) for start, path in zip(starts, paths, strict=True))
        sources, real = np.zeros((len(paths), width), np.int64), np.zeros((len(paths), width), bool)
        for row, (start, path) in enumerate(zip(starts, paths, strict=True)):
            sources[row, start : start + len(path)], real[row, start : start + len(path)] = path, True
        super().__init__(sources, real, len(layout.tokens), device)
        self.mask = upload(real.astype(np.int64), device) if any(starts) else None


def on_padded_rows(
    model: nn.Module, layers: Sequence[RecurrentLayer], layout: Layout, least_rows: int = 1
) -> list[Override]:
    """Overrides for one pass. They also hold wherever checkpointing repeats a part of it."""
    rows_on = functools.cache(lambda device: _LayoutRows(layout, device, least_rows))
    by_name = {}
    for layer in layers:
        module = model.get_submodule(layer.name)
        by_name[layer.name] = _wrap(_OnPaddedRows(module, layer, rows_on), [_current_forward(module)])
    return through_recomputation(model, by_name)


class _OnPaddedRows:
    def __init__(self, module: nn.Module, layer: RecurrentLayer, rows_on: Callable[..., _LayoutRows]) -> None:
        self._rows_on, self._class, last = rows_on, type(module), layer.out_projection
        self._first = [_current_forward(module.get_submodule(name)) for name in layer.in_projections]
        self._last = [_current_forward(module.get_submodule(last))] if last else []

    def __call__(self, forward: Forward, *args: object, **kwargs: object) -> Tensor:
        packed = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        rows = self._rows_on(packed.device)
        padded = rows.unpack(packed)

        def as_rows(value: Tensor) -> Tensor | None:
            if value.ndim == 4 and value.shape[:2] == (1, 1):  # attention's mask
                return None
            if value.shape[:2] == (1, rows.tokens):
                return padded if value is packed else rows.unpack(value)
            return value

        def project_in(project: Forward, hidden: Tensor, *a: object, **k: object) -> Tensor:
            # What it makes of the padding may count, and Zaya also projects a first state of zeros.
            if rows.mask is not None or hidden.shape[:2] != rows.shape:
                return project(hidden, *a, **k)
            hidden = packed if hidden is padded else rows.pack(hidden)
            with overriding_all(self._first):  # fused adapters work together only while none is wrapped
                return rows.unpack(project(hidden, *a, **k))

        def project_out(project: Forward, hidden: Tensor, *a: object, **k: object) -> Tensor:
            return project(rows.pack(hidden), *a, **k)

        args, kwargs = tree_map_only(Tensor, as_rows, (args, kwargs))
        if rows.mask is not None and (found := _mask_parameter(self._class.forward)):
            index, name = found
            if index < len(args):
                args = *args[:index], rows.mask, *args[index + 1 :]
            else:
                kwargs[name] = rows.mask
        with overriding_all(_wrap(project_in, self._first) + _wrap(project_out, self._last)):
            result = forward(*args, **kwargs)
        # There may be no out projection, or a fused kernel may go around it.
        return tree_map_only(Tensor, lambda x: rows.pack(x) if x.shape[:2] == rows.shape else x, result)


def _current_forward(module: nn.Module) -> Override:
    return module, forward_name(module), getattr(module, forward_name(module))


def _wrap(wrapper: Forward, forwards: list[Override]) -> list[Override]:
    return [(module, name, functools.partial(wrapper, forward)) for module, name, forward in forwards]


@functools.cache
def _mask_parameter(forward: Forward) -> tuple[int, str] | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((index, name) for index, name in enumerate(names) if name.endswith("mask")), None)
