"""What Triton's interpreter needs to act as a GPU does: bfloat16, libdevice, threads and memory faults."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from .library import native

_LIBDEVICE = {name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh")}

_running = threading.RLock()  # the interpreter keeps the current program in globals
_spans: list[tuple[int, int]] = []  # the storages of the running kernel's arguments
_strays: list[int] = []
_prepared: set[str] = set()  # the modules whose functions the running kernel has called


@contextmanager
def confined_to(tensors: list[Any], kernel: str) -> Iterator[None]:
    """A load or a store outside these tensors' storages is fatal, and is not carried out."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    with _running, np.errstate(all="ignore"):
        _spans[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        try:
            yield
        except Exception:
            if _strays:
                cause = f"{kernel} accesses memory outside its arguments"
                native.fail(b"an illegal memory access was encountered", cause.encode())
            raise
        finally:
            _spans.clear()
            _strays.clear()
            _prepared.clear()


def _check(pointers: Any, mask: Any) -> None:
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
    if _spans and used.size:
        first, last = int(used.min()), int(used.max())
        if not any(start <= first and last < stop for start, stop in _spans):
            _strays.append(first)
            raise IndexError("a pointer is out of bounds")


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bfloat16(numbers: np.ndarray) -> np.ndarray:
    """Rounds to the nearest, and a tie to the even one."""
    bits = numbers.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(numbers), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def repair(interpreter: ModuleType) -> None:
    """The interpreter keeps bfloat16 in uint16, computes on those bits, and truncates where a GPU rounds."""
    tl, handle, builder = interpreter.tl, interpreter.TensorHandle, interpreter.InterpreterBuilder

    def wrapping(name: str) -> Callable[[Callable[..., Any]], None]:
        original = getattr(builder, name)
        return lambda wrapper: setattr(builder, name, lambda self, *args: wrapper(original, self, *args))

    def widened(value: Any) -> Any:
        return handle(_from_bfloat16(value.data), tl.float32) if value.dtype.scalar.is_bf16() else value

    def narrowed(value: Any) -> Any:
        return handle(_to_bfloat16(value.data), tl.bfloat16)

    @wrapping("cast_impl")
    def cast(original: Any, self: Any, value: Any, dtype: Any) -> Any:
        return narrowed(widened(value)) if dtype.scalar.is_bf16() else original(self, widened(value), dtype)

    @wrapping("binary_op")
    def binary(original: Any, self: Any, left: Any, right: Any, operation: Any) -> Any:
        if not left.dtype.scalar.is_bf16():
            found = original(self, left, right, operation)
            # It gives a comparison its operands' type, so a scalar one would be broadcast as a number.
            return handle(found.data, tl.int1) if found.data.dtype == bool else found
        result = operation(widened(left).data, widened(right).data)
        return handle(result, tl.int1) if result.dtype == bool else handle(_to_bfloat16(result), tl.bfloat16)

    @wrapping("create_dot")
    def dot(original: Any, self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return original(self, widened(left), widened(right), *rest)

    @wrapping("create_masked_load")
    def load(original: Any, self: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        _check(pointers, mask)
        return original(self, pointers, mask, *rest)

    @wrapping("create_masked_store")
    def store(original: Any, self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check(pointers, mask)
        return original(self, pointers, value, mask, *rest)

    patch_language = interpreter._patch_lang

    def patch_language_once(function: Any) -> Any:
        """The interpreter does it again for each call of `tl.sum`, which is most of a kernel's time."""
        if function.__module__ in _prepared:
            return None
        if _spans:
            _prepared.add(function.__module__)
        return patch_language(function)

    interpreter._patch_lang = patch_language_once  # type: ignore[attr-defined]
    builder.get_bf16 = lambda self, number: handle(_to_bfloat16(np.array([number])), tl.bfloat16)

    def elementwise(function: np.ufunc, value: Any) -> Any:
        return tl.tensor(handle(function(value.handle.data), value.handle.dtype), value.type)

    from triton.language.extra import libdevice

    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(elementwise, function))
