"""CUDA graphs, over native/graphs.h."""

import ctypes
import itertools
import weakref

from ..library import native
from .cublas import Workspace

_MODES = ["global", "thread_local", "relaxed"]  # as in native/syncs.h
_pool_ids = itertools.count(1)


def _new_pool() -> tuple[int, int]:
    return 0, next(_pool_ids)


def _destroy(handle: ctypes.c_void_p, workspace: Workspace) -> None:
    native.destroy_graph(handle)
    workspace.free()


class Graph:
    _handle: ctypes.c_void_p | None = None

    def __new__(cls, keep_graph: bool = False) -> "Graph":
        return super().__new__(cls)

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if self._handle:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool, self._workspace, handle = pool or _new_pool(), Workspace(), ctypes.c_void_p()
        native.begin_capture(self._pool[1], _MODES.index(capture_error_mode), ctypes.byref(handle))
        self._handle, self._destroy = handle, weakref.finalize(self, _destroy, handle, self._workspace)

    def capture_end(self) -> None:
        native.end_capture(self._captured("capture_end"))

    # From torch 2.14, Python ends a capture in these steps.
    capture_end_pre = capture_end
    _has_graph_exec = True

    def instantiate(self) -> None:
        self._captured("instantiate")

    def capture_end_post(self) -> None:
        pass

    def replay(self) -> None:
        handle = self._captured("replay")
        self._workspace.use(lambda: native.replay(handle))

    def pool(self) -> tuple[int, int]:
        self._captured("pool")
        return self._pool

    def reset(self) -> None:
        if self._handle:
            self._handle = None
            self._destroy()

    def _captured(self, method: str) -> ctypes.c_void_p:
        if not self._handle:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._handle


BINDINGS = {
    "_CUDAGraph": Graph,
    "_graph_pool_handle": _new_pool,
    "_cuda_isCurrentStreamCapturing": lambda: native.is_capturing(),
}
