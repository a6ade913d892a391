"""A forward pass and its backward pass as two CUDA graphs, which autograd sees as one operator.

The weights' gradients leave through autograd, so they accumulate and reach DDP's hooks as they always do.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors

from regraft.core.changes import substituting
from regraft.engine.device import Graph, kernels_of, synchronize, without_autocast
from regraft.engine.graphs import replay
from regraft.engine.isolation import save_rng
from regraft.engine.kernels import Context, Function, selfcheck

Grads = Sequence[Tensor | None]
Load = Callable[[], None]  # fills the tables that a pass reads


class Pool:
    """What the graphs of one set of weights share. Its memory has the activations of one pass at a time."""

    def __init__(self, modules: Sequence[nn.Module], with_gradients: bool) -> None:
        self._tables = [module._parameters for module in modules if with_gradients]
        weights = (w for table in self._tables for w in table.values() if w is not None and w.requires_grad)
        self.trained: list[Tensor] = list(dict.fromkeys(weights))
        self.reached: list[Tensor] | None = None  # those of them that get a gradient
        self.newest: Graph | None = None
        self.occupant: object = None
        self._buffers: list[tuple[Tensor, list[Tensor]]] = []  # for each type, with its weights

    @contextmanager
    def new_leaves(self) -> Iterator[list[Tensor]]:
        """Put others on the trained weights' memory in their places, so that no hook of theirs is called."""
        leaves = {weight: nn.Parameter(weight.detach()) for weight in self.trained}
        with substituting(self._tables, leaves):
            yield list(leaves.values())

    def store(self, grads: Grads) -> None:
        """Copy the gradients of `trained` to buffers that stay where they are."""
        found = {weight: grad for weight, grad in zip(self.trained, grads, strict=True) if grad is not None}
        if self.reached is None:
            by_type = defaultdict(list)
            for weight in found:
                by_type[weight.dtype].append(weight.detach())
            order = list(by_type)
            self.reached = sorted(found, key=lambda weight: order.index(weight.dtype))
            self._buffers = [(x[0].new_empty(sum(map(Tensor.numel, x))), x) for x in by_type.values()]
        if self.reached:
            torch.ops.aten._foreach_copy_(
                self._split(Tensor.detach), [found[weight] for weight in self.reached]
            )

    def copies(self) -> list[Tensor]:
        """The gradients of `reached`. A weight may keep what it is given, so these are new tensors.

        Unlike a view, each counts its own changes, by which a failed backward pass tells what it has reached.
        """
        return [part.data for part in self._split(Tensor.clone)]

    def _split(self, take: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [part for flat, like in self._buffers for part in _unflatten_dense_tensors(take(flat), like)]


class Timing(NamedTuple):
    from_python: float
    replayed: float  # the device's time alone


class CapturedPass:
    """A function from [1, tokens, any] to [1, tokens, any], which takes any fewer tokens too."""

    def __init__(self, pool: Pool, like: Tensor, tokens: int, draws: bool) -> None:
        self._pool, self._draws, self._device = pool, draws, like.device
        self._input = like.new_zeros(1, tokens, *like.shape[2:])
        self._input_needs_grad = like.requires_grad and torch.is_grad_enabled()
        self._graphs: list[Graph] = []

    def capture(self, run: Callable[[Tensor], Tensor]) -> None:
        """On whatever the tables hold. Raises NotCapturable."""
        # The kernels' self-checks wait for the device, and have variants with gradients.
        self._output = torch.empty_like(self._from_python(run)[0])
        waiting: deque[Callable[[], Grads]] = deque()  # a step runs once before it is captured

        def forward() -> Tensor:
            output, backward = self._from_python(run)
            waiting.append(backward)
            return self._output.copy_(output)

        def backward() -> Tensor:
            grad_input, *grads = waiting.popleft()()
            self._pool.store(grads)
            return self._grad_input if grad_input is None else self._grad_input.copy_(grad_input)

        steps = [forward]
        if self._pool.trained or self._input_needs_grad:
            self._grad_output, self._grad_input = map(torch.zeros_like, (self._output, self._input))
            steps.append(backward)
        purpose = "training" if len(steps) > 1 else "scoring"  # so that neither can break the other's graphs
        for step in steps:
            self._pool.newest, _ = replay.capture(step, self._device, self._pool.newest, purpose)
            self._graphs.append(self._pool.newest)

    def check(
        self, run: Callable[[Tensor], Tensor], load: Load, given: Tensor, tolerance: float
    ) -> Timing | None:
        """Raises Mismatch unless a replay gives what Python does. Give it other tables than were captured."""
        tokens, trains = given.shape[1], len(self._graphs) > 1
        numbers = torch.arange(self._output[:, :tokens].numel(), device=self._device).square().remainder(1009)
        grad_output = (numbers / 1009 - 0.5).view_as(self._output[:, :tokens]).div(tokens).to(self._output)
        restore_rng = save_rng(self._device)
        self._forward(load, given, None)
        found = [self._output[0, :tokens].clone(), *(self._backward(grad_output) if trains else ())]
        restore_rng()  # so that dropout draws the same
        synchronize(self._device)
        start = time.perf_counter()
        output, backward = self._from_python(run)
        grad_input, *grads = backward() if trains else [None]
        synchronize(self._device)
        seconds = time.perf_counter() - start
        selfcheck.compare("a replay's hidden states", found[0], output[0, :tokens], tolerance)
        if trains:
            by_weight = dict(zip(self._pool.trained, grads, strict=True))
            wanted = [None if grad_input is None else grad_input[:, :tokens]]
            _compare_gradients(
                found[1:], wanted + [by_weight[w] for w in self._pool.reached or ()], tolerance
            )
        clock = kernels_of(self._device).busy_seconds
        return clock and Timing(seconds, clock([graph.replay for graph in self._graphs], self._device))

    def is_intact(self) -> bool:
        return self._graphs[0].is_intact()

    def __call__(self, load: Load, given: Tensor) -> Tensor:
        if len(self._graphs) > 1:
            return _Replay.apply(self, load, given, *self._pool.reached or ())
        self._forward(load, given, None)
        return self._output[:, : given.shape[1]].clone()

    def _from_python(self, run: Callable[[Tensor], Tensor]) -> tuple[Tensor, Callable[[], Grads]]:
        """The output, and a function for the gradients of the input and of the trained weights."""
        given = self._input.detach().requires_grad_(self._input_needs_grad)
        with self._pool.new_leaves() as leaves:
            output = run(given.clone())  # some models scale it in place

        def backward() -> Grads:
            inputs = [given] * self._input_needs_grad + leaves
            # In this thread, which the capture watches and whose cuBLAS handle has a workspace.
            with torch.autograd.set_multithreading_enabled(False), without_autocast(self._device):
                grads = torch.autograd.grad(output, inputs, self._grad_output, allow_unused=True)
            return grads if self._input_needs_grad else [None, *grads]

        return output.detach(), backward

    def _forward(self, load: Load, given: Tensor, occupant: object) -> None:
        load()
        self._input[:, : given.shape[1]].copy_(given.detach())
        self._input[:, given.shape[1] :].copy_(given.detach()[:, :1])  # at zeros, a length has no gradient
        self._pool.occupant = occupant
        self._graphs[0].replay()

    def _backward(self, grad_output: Tensor) -> list[Tensor | None]:
        self._grad_output[:, : grad_output.shape[1]].copy_(grad_output.detach())
        self._grad_output[:, grad_output.shape[1] :].zero_()
        self._pool.occupant = None  # the backward pass overwrites the activations
        self._graphs[1].replay()
        grad_input = self._grad_input[:, : grad_output.shape[1]].clone() if self._input_needs_grad else None
        return [grad_input, *self._pool.copies()]


class _Replay(Function):
    @staticmethod
    def forward(ctx: Context, captured: CapturedPass, load: Load, given: Tensor, *weights: Tensor) -> Tensor:
        ctx.captured, ctx.load, ctx.token = captured, load, object()
        ctx.restore_rng = save_rng(given.device) if captured._draws else lambda: None
        ctx.save_for_backward(given)
        captured._forward(load, given, ctx.token)
        return captured._output[:, : given.shape[1]].clone()

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        captured: CapturedPass = ctx.captured
        if not captured.is_intact():  # whoever lets a pass use spare memory repeats it after such an error
            raise MemoryError("the cuBLAS workspace of a CUDA graph was freed before its backward pass")
        if captured._pool.occupant is not ctx.token:  # another pass has come between, or a backward pass
            restore_rng = save_rng(captured._device)
            ctx.restore_rng()
            captured._forward(ctx.load, ctx.saved_tensors[0], None)
            restore_rng()
        return None, None, *captured._backward(grads[0])


def _compare_gradients(found: Grads, wanted: Grads, tolerance: float) -> None:
    if [grad is None for grad in found] != [grad is None for grad in wanted]:
        raise selfcheck.Mismatch("a replay gives gradients to other weights")
    ours, theirs = ([grad for grad in grads if grad is not None] for grads in (found, wanted))
    errors, sizes = (
        torch.stack(torch.ops.aten._foreach_norm.Scalar(x)).float()
        for x in (torch.ops.aten._foreach_sub.List(ours, theirs), theirs)
    )
    if not (error := float((errors / (sizes + sizes.mean()).clamp(min=1e-30)).max())) <= tolerance:
        raise selfcheck.Mismatch(f"the error in a replay's gradients is {error:.1e}")
