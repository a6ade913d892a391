"""What a probe cannot learn by running a user's layer, read from the layer's code."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from regraft.core import authors

_STORES = {"STORE_ATTR", "STORE_GLOBAL"}


def reads_mode(code: Any) -> str | None:
    """The probe runs in evaluation mode."""
    return (
        "acts otherwise in training" if any("training" in body.co_names for body in _bodies(code)) else None
    )


def keeps_state(code: Any) -> str | None:
    """It would remember a trial, and other code could read what it keeps of a packed pass."""
    return "keeps state" if any(map(_stores, _bodies(code))) else None


def _bodies(code: Any) -> Iterator[CodeType]:
    """A function's own, and those of the user's methods that it names, in its class or a base class."""
    classes = type(code.__self__).__mro__ if isinstance(code, MethodType) else ()
    waiting, seen = [code], set()
    while waiting:
        function = authors.function_of(waiting.pop())
        if isinstance(function, FunctionType) and function not in seen and authors.is_users(function):
            seen.add(function)
            yield function.__code__
            waiting += [vars(kind).get(name) for kind in classes for name in function.__code__.co_names]
            waiting.append(getattr(function, "__wrapped__", None))


@functools.lru_cache(maxsize=256)
def _stores(body: CodeType) -> bool:
    """To an attribute or a global, or into a list or a table that outlives the call."""
    steps = list(dis.get_instructions(body))
    for at, step in enumerate(steps):
        if step.opname in _STORES:
            return True
        if step.argval == "append" and step.opname.startswith("LOAD_") and _outlives(steps[at - 1]):
            return True
        if step.opname == "STORE_SUBSCR" and any(map(_outlives, steps[at - 3 : at - 1])):
            return True
    return False


def _outlives(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
