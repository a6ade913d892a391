"""A thread that samples beside training, with its own random stream and its own line to other ranks."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from regraft.core.threads import thread
from regraft.engine.device import is_accelerator
from regraft.engine.isolation import PrivateRng

Item = TypeVar("Item")


class SideChannel:
    """accelerate's collectives on a process group of their own.

    On the default group they would interleave with the gradients' differently on each rank.
    """

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo")

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.atleast_1d(part) for part in self._from_all(tensor.cpu())]).to(tensor.device)

    def gather_object(self, items: Iterable[Item]) -> list[Item]:
        return [item for part in self._from_all(items) for item in part]

    def broadcast_object_list(self, items: list[Item], source: int) -> list[Item]:
        dist.broadcast_object_list(items, source, group=self._group)
        return items

    def wait_for_everyone(self) -> None:
        self._from_all(None)

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def _from_all(self, value: Item) -> list[Item]:
        parts = [value] * dist.get_world_size()
        dist.all_gather_object(parts, value, group=self._group)
        return parts


class Cancelled(BaseException):
    """Not an Exception, so that a handler in a tool or a reward function lets it pass."""


class BackgroundTask(Generic[Item]):
    """Runs `work` once. `wait` returns its result or raises its error."""

    def __init__(
        self,
        work: Callable[[], Item],
        seed: int,
        device: torch.device,
        channel: SideChannel | None,
        has_own_stream: bool = False,
    ) -> None:
        """With `has_own_stream`, the result must hold no tensor of the device."""
        self._result: Item | None = None
        self._error: BaseException | None = None
        self._draws = _Cancellable(seed)
        # On training's stream, each host sync in sampling would wait for all that training has queued.
        self._stream = _sampling_stream(device) if has_own_stream and is_accelerator(device) else None
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream(device))
        self._thread = threading.Thread(
            target=self._run, args=(work, device, channel), name="regraft-prefetch", daemon=True
        )
        self._thread.start()

    def wait(self) -> Item | None:
        self._thread.join()
        self.check()
        return self._result

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """End at the next tensor operation."""
        self._draws.cancelled = True

    def _run(self, work: Callable[[], Item], device: torch.device, channel: SideChannel | None) -> None:
        thread.is_background, thread.channel = True, channel
        try:
            if is_accelerator(device) and device.index is not None:
                torch.accelerator.set_device_index(device.index)  # it is per thread
            if self._stream is not None:
                torch.accelerator.set_stream(self._stream)  # it is per thread too
            try:
                with self._draws:
                    self._result = work()
            finally:
                if self._stream is not None:
                    self._stream.synchronize()
        except Cancelled:
            pass
        except BaseException as error:
            self._error = error


@functools.cache
def _sampling_stream(device: torch.device) -> torch.Stream:
    """Always the same, because torch keeps cached memory and a cuBLAS workspace for each stream."""
    return torch.Stream(device)


class _Cancellable(PrivateRng):
    """Checkpointing rewinds the global generator to replay dropout, so sharing it would corrupt gradients."""

    cancelled = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.cancelled:
            self.cancelled = False  # clean-up code may use tensors too
            raise Cancelled
        return super().__torch_function__(func, types, args, kwargs)
