"""Capture a CUDA graph. This is part of the CUDA back end.

It does not use `torch.cuda.graph`: that capture fails when a data loader's thread calls CUDA, and does not
give the stream back when it ends in an error.
"""

import contextlib
import functools
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from regraft.core.changes import overriding
from regraft.engine.device import Graph
from regraft.engine.graphs import host_syncs

_SYNC_WARNING = "synchronizing CUDA operation"
_LEAST_FREE_BYTES = 2**31
_POOLS_PER_SWEEP = 32
_pools = itertools.count(1)
_workspaces = Counter[torch.cuda.Stream]()  # how many each stream has had


class CudaGraph:
    def __init__(
        self,
        step: Callable[[], Tensor],
        device: torch.device,
        closed: Graph | None,
        workspace: int,
        least_free: int,
    ) -> None:
        torch.cuda.synchronize(device)
        self._stream, self._workspace = torch.cuda.current_stream(device), workspace
        first = closed._first if isinstance(closed, CudaGraph) else None
        shared = None if first is None else first.pool()
        # A capture needs new blocks and cannot free cached ones, those of earlier pools among them.
        # But after the cache is emptied, training has to allocate all its memory again.
        is_due = shared is None and next(_pools) % _POOLS_PER_SWEEP == 0
        if is_due or torch.cuda.mem_get_info(device)[0] < least_free:
            torch.cuda.empty_cache()
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        # A pool can be joined only while one of its graphs exists. That one must outlive the later ones:
        # destroying a graph frees its stream's cuBLAS workspace, which they use too (pytorch#193402).
        self._first: torch.cuda.CUDAGraph = self._graph if first is None else first
        self._device, pool = device, shared or torch.cuda.graph_pool_handle()
        self._graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            self._output = step()
        finally:
            try:
                self._graph.capture_end()
            except RuntimeError:
                _leave_failed_capture(device, pool)
                raise

    def replay(self) -> Tensor:
        self._graph.replay()
        return self._output

    def replay_ahead(self) -> Callable[[], Tensor]:
        main, side = torch.cuda.current_stream(self._device), self._stream
        side.wait_stream(main)
        with torch.cuda.stream(side):
            output = self.replay()

        def join() -> Tensor:
            main.wait_stream(side)
            return output

        return join

    def is_intact(self) -> bool:
        return _workspace_number(self._stream) == self._workspace

    @staticmethod
    def same_branches() -> contextlib.AbstractContextManager[None]:
        """Tell this thread that it is capturing: transformers then runs experts without a host sync."""
        real, thread = torch.cuda.is_current_stream_capturing, threading.current_thread()
        return overriding(
            torch.cuda, "is_current_stream_capturing", lambda: threading.current_thread() is thread or real()
        )

    def close(self) -> None:
        del self._output, self._graph


def capture(
    step: Callable[[], Tensor], device: torch.device, closed: Graph | None, purpose: str
) -> tuple[CudaGraph, Tensor]:
    """Run the step once to see that it makes no host sync, and capture it. Returns that run's result too."""
    main, side = torch.cuda.current_stream(device), _side_stream(device, purpose)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            if purpose == "training":  # its backward pass asks `is_intact`
                _in_autograds_thread(functools.partial(_workspace_number, side), device)
            workspace = _workspace_number(side)  # one that the capture allocated would pin the pool for good
            with CudaGraph.same_branches(), _refusing_inner_syncs(), host_syncs.refused():
                result = step()
            return CudaGraph(step, device, closed, workspace, _least_free(device, purpose)), result
    finally:
        main.wait_stream(side)


def _least_free(device: torch.device, purpose: str) -> int:
    """A whole pass may need half of what is unused, and the budget has counted the cached blocks as such."""
    if purpose == "decoding":
        return _LEAST_FREE_BYTES
    return max(_LEAST_FREE_BYTES, torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))


def _in_autograds_thread(call: Callable[[], object], device: torch.device) -> None:
    def hook(_: Tensor) -> None:
        call()

    leaf = torch.zeros((), device=device, requires_grad=True)
    leaf.register_hook(hook)
    leaf.backward()


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, since a graph that ends frees its stream's cuBLAS workspace."""
    return torch.cuda.Stream(device)


def _workspace_number(stream: torch.cuda.Stream) -> int:
    """Give the stream a cuBLAS workspace if it has none, and say how many it has had.

    A graph's matmuls know only its address, and `torch.compile` frees all workspaces whenever it records.
    torch does not show them, but asking for the handle allocates one that is missing.
    Each thread has a handle and a workspace of its own, so its first call counts too. All are freed together.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        before = torch.cuda.memory_allocated()
        torch.cuda.current_blas_handle()
        _workspaces[stream] += torch.cuda.memory_allocated() != before
    return _workspaces[stream]


@contextlib.contextmanager
def _refusing_inner_syncs() -> Iterator[None]:
    """For host syncs inside an operator. The debug mode is the whole process's, so it must only warn."""
    mode, thread, syncs = torch.cuda.get_sync_debug_mode(), threading.current_thread(), []
    show: Callable[..., None] = warnings.showwarning

    def hear(message: Warning | str, *details: object, **more: object) -> None:
        if _SYNC_WARNING not in str(message):
            show(message, *details, **more)
        elif threading.current_thread() is thread:
            syncs.append(message)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
        warnings.showwarning = hear
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if syncs:
        raise host_syncs.NotCapturable("one of its operators makes a host sync")


def _leave_failed_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Do what `capture_end` had not done when it raised."""
    index = torch.cuda.current_device() if device.index is None else device.index
    # Its names as of torch 2.8, and before.
    for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
        with contextlib.suppress(AttributeError, RuntimeError):
            getattr(torch._C, name)(index, pool)
    # The generator's state still says that it is capturing, and would refuse every draw. A copy does not.
    generator = torch.cuda.default_generators[index]
    generator.graphsafe_set_state(generator.clone_state())
