"""How the engine says that a call must run the model's own code."""

import re
from collections.abc import Sequence

_NO_MEMORY = re.compile("OutOfMemoryError|out of memory|ALLOC_FAILED|can't allocate memory")


class Unsupported(Exception):
    """This call has to run the model's own code. The message says why."""


def require_shape(found: Sequence[int], wanted: Sequence[int]) -> None:
    """Call it before indexing what a model has made: on CUDA, an index out of range ends the process."""
    if tuple(found) != tuple(wanted):
        raise Unsupported("one of its layers does not give one result for each token")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's own GPU allocator has a class for it. cuBLAS, Triton and the CPU's raise RuntimeError."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(f"{type(error).__name__} {error}"))


def summarize(error: Exception) -> str:
    """The error's type and first line."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
