"""Run a gated MLP on a tile of tokens at a time, so that its wide tensors never exist for a whole row."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.core.changes import Override
from regraft.engine.kernels import Context, Function, swiglu
from regraft.engine.model import structure
from regraft.engine.model.wrappers import (
    CHECKPOINT_FUNCTIONS,
    Checkpoint,
    checkpoint_with,
    forward_name,
    stops_early,
)

TILE = 6144  # tokens at most. Smaller tiles would save little more, and each costs the host a whole MLP
LONG_ROW = 16384

Forward = Callable[..., Tensor]


class Mlp(NamedTuple):
    module: nn.Module
    forward: Forward  # for one tile
    parts: list[Override]  # that fuse its projections
    layer: nn.Module | None


class Tiles:
    """The overrides for one pass over a long row. `closing` is the result of `closing_modules`."""

    def __init__(self, mlps: Mapping[str, Mlp], closing: Sequence[str]) -> None:
        self._mlps, self._closing = mlps, closing
        # Whether this pass saves memory at the price of recomputing. A lone layer has no other to go by.
        self._recomputes = (
            len(closing) == 1 and closing[0] in mlps and _is_checkpointed(mlps[closing[0]].layer)
        )

    def in_checkpoint(self, prefix: str, checkpoint: Checkpoint) -> list[Override]:
        """For the MLPs whose names start so, while this function runs them."""
        recomputed = self._closing if stops_early(checkpoint) else ()
        inside = (name for name in self._mlps if name.startswith(prefix))
        return [
            self._override(name, self._recomputed if name in recomputed else self._kept) for name in inside
        ]

    def outside_checkpoints(self) -> list[Override]:
        return [self._override(x, self._last if x in self._closing[-1:] else self._kept) for x in self._mlps]

    def _override(self, name: str, way: Forward) -> Override:
        mlp = self._mlps[name]
        return mlp.module, forward_name(mlp.module), functools.partial(way, mlp)

    def _kept(self, mlp: Mlp, *inputs: Tensor, **more: object) -> Tensor:
        """Autograd keeps each tile's activations, but their gradients exist for one tile at a time."""
        if not _is_long(inputs, more):
            return mlp.forward(*inputs, **more)
        return torch.cat([mlp.forward(tile) for tile in _tiles(inputs[0])], -2)

    def _recomputed(self, mlp: Mlp, *inputs: Tensor, **more: object) -> Tensor:
        if not (_is_long(inputs, more) and inputs[0].requires_grad and torch.is_grad_enabled()):
            return self._kept(mlp, *inputs, **more)
        self._recomputes = True
        return _checkpointed_by_tile(mlp, inputs[0])

    def _last(self, mlp: Mlp, *inputs: Tensor, **more: object) -> Tensor:
        """The last layer runs outside its checkpoint, and must not need more memory than those inside."""
        return (self._recomputed if self._recomputes else self._kept)(mlp, *inputs, **more)


def can_be_tiled(module: nn.Module) -> bool:
    """Whether it is a gated MLP whose parts nobody watches. ZeRO-3 needs as many calls on every rank."""
    if not structure.runs_own_forward(module) or swiglu.wiring_of(module) is None:
        return False
    return all(structure.can_be_bypassed(part) for part in module.modules() if part is not module)


def closing_modules(modules: Mapping[str, nn.Module], run: Callable[[], object]) -> tuple[str, ...]:
    """The last module that each numbered layer calls in the pass `run`, if that has parts of its own."""
    names, called = {module: name for name, module in modules.items()}, list[str]()
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: called.append(names.get(module, ""))
    ):
        run()
    pairs = itertools.pairwise(called)  # a module's hook comes right after that of its last part
    closing = (part for part, owner in pairs if part.rpartition(".")[0] == owner and _is_layer(owner))
    return tuple(dict.fromkeys(name for name in closing if modules[name]._modules))


def _is_layer(name: str) -> bool:
    return name.removesuffix("._checkpoint_wrapped_module").rpartition(".")[2].isdigit()


def _is_checkpointed(layer: nn.Module | None) -> bool:
    own = vars(layer) if layer else {}
    return bool(own.get("training") and own.get("gradient_checkpointing")) and stops_early(
        own[CHECKPOINT_FUNCTIONS[0]]
    )


def _checkpointed_by_tile(mlp: Mlp, hidden: Tensor) -> Tensor:
    """Save only the input, and compute each tile again in its own backward pass.

    That input is all that a checkpoint around the layer sees saved. If the layer saves nothing after it, the
    layer's recomputation stops before the MLP, so the MLP still runs only twice.
    """
    tiles = dict(enumerate(_SavedTiles.apply(hidden)))
    node, run = tiles[0].grad_fn, checkpoint_with(checkpoint, mlp.parts)

    def compute(index: int, _: Tensor) -> Tensor:
        return mlp.forward(tiles.pop(index) if index in tiles else _SavedTiles.restored(node, index))

    marker = hidden.new_empty(0)  # tells torch whose random numbers and autocast to restore
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):  # or it would be saved too
        outputs = [run(compute, index, marker, use_reentrant=False) for index in range(len(tiles))]
    return torch.cat(cast(list[Tensor], outputs), -2)


def _is_long(inputs: tuple[Tensor, ...], more: dict[str, object]) -> bool:
    return len(inputs) == 1 and not more and inputs[0].ndim > 1 and inputs[0].shape[-2] >= LONG_ROW


def _tiles(hidden: Tensor) -> tuple[Tensor, ...]:
    return hidden.chunk(-(hidden.shape[-2] // -TILE), -2)


class _SavedTiles(Function):
    """Splits a tensor and saves it once for all tiles."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(hidden)
        ctx.tiles = None
        return _tiles(hidden)

    @staticmethod
    def restored(ctx: Context, index: int) -> Tensor:
        if ctx.tiles is None:  # a checkpoint or an offloader hands a saved tensor out only once
            ctx.tiles = _tiles(ctx.saved_tensors[0].detach())
        return ctx.tiles[index].detach().requires_grad_()

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> Tensor:
        ctx.tiles = None
        return torch.cat(grads, -2)
