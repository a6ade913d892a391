"""Streams and events, over torch's generic ones, which call native/streams.h."""

import threading
import time
from typing import Any

import torch

from .. import counters
from ..library import native

_CUDA = 1  # c10::DeviceType
_KERNEL_MILLISECONDS = 0.004

_asleep = threading.local()  # `syncs` is their count when this thread last made the GPU wait


class Stream(torch._C.Stream):
    def __new__(cls, priority: int = 0, **identity: int) -> "Stream":
        make: Any = super().__new__
        return make(cls, **identity) if identity else make(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class Event(torch._C.Event):
    _is_timed: bool
    _moment: float | None
    _kernels: int | None  # how many had run, if the GPU was waiting for the host to launch more

    def __new__(cls, enable_timing: bool = False, **_: bool) -> "Event":
        make: Any = super().__new__
        event = make(cls, "cuda", enable_timing=enable_timing)
        event._is_timed, event._moment = enable_timing, None
        return event

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        self._moment = time.perf_counter() if self._is_timed else None
        counts = counters.counts() if self._is_timed and hasattr(_asleep, "syncs") else None
        self._kernels = counts.kernels if counts and counts.syncs == _asleep.syncs else None

    def elapsed_time(self, end: Any) -> float:
        """In milliseconds. torch's own method refuses a subclass."""
        if self._moment is None or end._moment is None:
            raise ValueError("Both events must be created with enable_timing=True, and recorded.")
        if self._kernels is not None and end._kernels is not None:
            # A GPU would now show none of the host's time, and here all time is the host's.
            return (end._kernels - self._kernels) * _KERNEL_MILLISECONDS
        return (end._moment - self._moment) * 1000

    @property
    def cuda_event(self) -> int:
        return self.event_id


def _current(index: int) -> tuple[int, int, int]:
    index = native.get_device() if index < 0 else index
    if index >= native.settings.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return native.get_stream(index), index, _CUDA


def _sleep(cycles: int) -> None:
    """It lasts until the next host sync."""
    _asleep.syncs = counters.counts().syncs


BINDINGS = {
    "_cuda_sleep": _sleep,
    "_CudaStreamBase": Stream,
    "_CudaEventBase": Event,
    "_cuda_getCurrentStream": _current,
    "_cuda_getCurrentRawStream": lambda index: _current(index)[0],
    "_cuda_getDefaultStream": lambda index: (0, *_current(index)[1:]),
    "_cuda_setStream": lambda stream_id, device_index, device_type: native.set_stream(
        device_index, stream_id
    ),
}
