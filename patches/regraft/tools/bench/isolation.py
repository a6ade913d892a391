"""Run a measurement where no earlier one can colour it, and weigh what it allocates."""

import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar
from unittest import mock

from regraft.trainers import TRAINERS
from regraft.trials import gpu

Result = TypeVar("Result")
Purpose = Literal["time", "memory"]

_PRELOADED = ["regraft.trials", "peft", *(f"trl.trainer.{name}_trainer" for name in TRAINERS)]
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's `mallopt` parameters
_ALLOCATOR = {
    "time": {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1},  # keep freed memory, as a GPU's allocator does
    "memory": {_MMAP_THRESHOLD: 2**16},  # return it at once, so that what is resident is what is alive
}
_STATUS = Path("/proc/self/status")


class Failed(Exception):
    """A measurement raised, or its process died."""


def isolated(purpose: Purpose, function: Callable[..., Result], *arguments: Any) -> Result:
    """On a CPU, in a new process. A GPU's allocator keeps exact accounts, so there one process serves."""
    if gpu.is_present():
        gc.collect()
        gpu.release_memory()
        return guarded(function, arguments)
    return _in_new_process(purpose, function, arguments)


def apart(purpose: Purpose, function: Callable[..., Result], *arguments: Any) -> Result:
    """In a new process on a GPU too, for the user's own code and for vLLM, which leave things behind."""
    return _in_new_process(purpose, function, arguments, may_fork=not gpu.is_present())


@contextlib.contextmanager
def host_process() -> Iterator[Callable[..., Any]]:
    """A function that calls others in one new process, which sees no GPU."""
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""), _process("time") as call:
        yield call


def _in_new_process(
    purpose: Purpose, function: Callable[..., Result], arguments: tuple[Any, ...], may_fork: bool = True
) -> Result:
    with _process(purpose, may_fork) as call:
        return call(function, *arguments)


@contextlib.contextmanager
def _process(purpose: Purpose, may_fork: bool = True) -> Iterator[Callable[..., Any]]:
    if sys.platform == "linux" and may_fork:  # each process is forked from one that has done the imports
        context: Any = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["regraft", *_PRELOADED])
    else:
        context = multiprocessing.get_context("spawn")

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return pickle.loads(pool.submit(_in_child, purpose, folder, function, arguments).result())
        except BrokenExecutor:
            raise Failed("its process died; the usual cause is too little memory") from None

    with (
        tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder,
        ProcessPoolExecutor(1, context) as pool,
    ):
        yield call


def _in_child(
    purpose: Purpose, folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> bytes:
    tempfile.tempdir = folder  # the parent removes it; a forked process cleans nothing up
    if mallopt := _glibc("mallopt"):
        for setting in _ALLOCATOR[purpose].items():
            mallopt(*setting)
    gc.freeze()
    return pickle.dumps(guarded(function, arguments))  # by value: shared tensors would die with the process


def guarded(function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    try:
        with _quiet():
            return function(*arguments)
    except Exception as error:  # the user's model, data and options can fail in any way
        message = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    raise Failed(message)  # outside the handler, whose traceback would hold the run's tensors


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    sink = io.StringIO()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


class Scale:
    """The most memory held since this was made, beyond what was held then."""

    def __init__(self) -> None:
        gc.collect()
        if gpu.is_present():
            gpu.reset_peak()
        elif trim := _glibc("malloc_trim"):
            trim(0)
        self._start = None
        with contextlib.suppress(OSError):
            if not gpu.is_present():
                _STATUS.with_name("clear_refs").write_text("5")  # resets the high-water mark
            self._start = _peak()

    def added(self) -> int | None:
        """In bytes; None where the system does not tell."""
        return None if self._start is None else _peak() - self._start


def _peak() -> int:
    if (on_device := gpu.peak_bytes()) is not None:
        return on_device
    return 1024 * next(int(line.split()[1]) for line in _STATUS.read_text().splitlines() if "VmHWM" in line)


def _glibc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
