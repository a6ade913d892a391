"""cuBLAS's workspaces. torch keeps one for each stream, and a graph's matmuls know only its address."""

import weakref
from collections.abc import Callable

import torch

from .. import counters
from ..library import native

_MATMULS = "aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"

_workspaces: dict[tuple[int, int], torch.Tensor] = {}  # by GPU and stream


class Workspace:
    """The one that the current stream has now. Matmuls are taken to have run there before a capture."""

    def __init__(self) -> None:
        self._stream = _handle()
        self._block = weakref.ref(_workspaces[self._stream])

    def free(self) -> None:
        """As the end of any graph of that stream does."""
        _workspaces.pop(self._stream, None)

    def use(self, replay: Callable[[], object]) -> None:
        if self._block() is not None:
            replay()
            return
        with counters.counting() as counts:
            replay()
        if any(name.startswith(_MATMULS) for name in counts.kernels_by_name):
            native.fail(
                b"an illegal memory access was encountered", b"a replay uses a freed cuBLAS workspace"
            )


def _handle() -> tuple[int, int]:
    stream = torch.cuda.current_stream()
    if (key := (stream.device_index, stream.stream_id)) not in _workspaces:
        _workspaces[key] = torch.empty(1, device="cuda")
    return key


BINDINGS = {
    "_cuda_getCurrentBlasHandle": lambda: hash(_handle()),
    "_cuda_clearCublasWorkspaces": _workspaces.clear,
}
