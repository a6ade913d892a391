"""A backward pass that runs after the loss's own, and how it is completed if it runs out of memory.

A weight's gradient arrives whole or not at all. So the rows are scored again in smaller passes, and only the
weights that the failed pass had not reached take their gradient. No loss, metric or collective is repeated.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_outputs import CausalLMOutputWithPast

from regraft.core.changes import overriding, substituting
from regraft.engine.kernels import Context

Result = TypeVar("Result")
Seeds = list[tuple[Tensor, Tensor]]  # a pass's outputs, each with its gradient
Table = dict[Any, Any]  # a module's `_parameters`, or other leaves that collect gradients

_IN_PARTS = (
    "A backward pass ran out of memory and cannot be completed, because reentrant checkpointing gives a "
    "weight that layers share its gradient in parts. Set use_reentrant=False, or REGRAFT_SPARE_MEMORY=0."
)


@dataclass
class Backward:
    seeds: Seeds  # empty once the pass's activations have been given up
    repeat: Callable[[], Iterator[Seeds]]  # passes of stock's size that add up to the same gradient
    leaves: Table = field(default_factory=dict)  # besides the weights


def run(seeds: Seeds) -> None:
    """Send the gradients back. It empties the list, so that nothing keeps the activations if it fails."""
    try:
        if outputs := [output for output, _ in seeds if output.requires_grad]:
            torch.autograd.backward(outputs, [grad for output, grad in seeds if output.requires_grad])
    finally:
        seeds.clear()


class Accumulated:
    """The gradients of some tables' leaves as they are now."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        leaves = (leaf for table in tables for leaf in table.values() if leaf is not None)
        self._before = {leaf: _version(leaf) for leaf in leaves if leaf.requires_grad}

    def complete(self, passes: Iterable[Seeds]) -> Seeds:
        """Add the passes' gradient to each leaf that has got none since.

        The seeds that it returns add zeros to those leaves. Only then do their hooks fire, DDP's among them.
        """
        done = {leaf for leaf, version in self._before.items() if _version(leaf) != version}
        reached: dict[Tensor, None] = {}
        with self._substituted(done) as arrivals:
            for seeds in passes:
                run(seeds)
                if any(times > 1 and leaf in done for leaf, times in arrivals.items()):
                    raise torch.OutOfMemoryError(_IN_PARTS)
                reached |= dict.fromkeys(leaf for leaf in arrivals if leaf not in done)
                arrivals.clear()
        if not reached:
            return []
        output = _Zeros.apply(*reached)
        return [(output, torch.zeros_like(output))]

    @contextmanager
    def _substituted(self, done: set[Tensor]) -> Iterator[Counter[Tensor]]:
        """Each substitute accumulates in its leaf's own gradient, so that no second copy exists."""
        arrivals: Counter[Tensor] = Counter()

        def arrive(leaf: Tensor, substitute: Tensor) -> None:
            arrivals[leaf] += 1
            if leaf in done:
                substitute.grad = None
            else:
                leaf.grad = substitute.grad

        substitutes = {leaf: nn.Parameter(leaf.detach()) for leaf in self._before}
        for leaf, substitute in substitutes.items():
            substitute.grad = None if leaf in done else leaf.grad
            substitute.register_post_accumulate_grad_hook(functools.partial(arrive, leaf))
        try:
            with substituting(self._tables, substitutes):
                yield arrivals
        finally:
            for substitute in substitutes.values():
                substitute.grad = None


def _version(leaf: Tensor) -> tuple[int, int] | None:
    return None if (grad := leaf.grad) is None else (id(grad), grad._version)


class _Zeros(torch.autograd.Function):
    """A scalar whose gradient for each input is zeros that take no memory."""

    @staticmethod
    def forward(ctx: Context, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves
        return leaves[0].new_zeros(())

    @staticmethod
    def backward(ctx: Context, *_: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(leaf.new_zeros(()).expand_as(leaf) for leaf in ctx.leaves)


def enter_ddp(model: nn.Module, device: torch.device) -> None:
    """Make the collectives of DDP's forward call, for a pass that goes around DDP and may be repeated."""
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            _call_ddp(model, torch.empty(0, device=device))


def without_broadcast(model: nn.Module, call: Callable[[], Result]) -> Result:
    """For a call that one rank repeats alone, after DDP has broadcast the buffers for it."""
    if not isinstance(model, DistributedDataParallel):
        return call()
    with overriding(model, "will_sync_module_buffers", lambda: False):
        return call()


def reduce_after(model: nn.Module, seeds: Seeds) -> None:
    """DDP reduces the gradients of a backward pass only if its own forward call has made the outputs."""
    if isinstance(model, DistributedDataParallel):
        _call_ddp(model, seeds[0][0])


def _call_ddp(model: DistributedDataParallel, result: Tensor) -> None:
    output = CausalLMOutputWithPast(logits=result)  # type: ignore[arg-type]
    with overriding(model.module, "forward", lambda *_, **__: output):
        model(input_ids=torch.empty(0, device=result.device))
