"""One object for all that regraft keeps about a trainer or a model. `unpatch()` drops them all."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Part = TypeVar("Part")

_states: weakref.WeakKeyDictionary[object, dict[object, Any]] = weakref.WeakKeyDictionary()


def part(owner: object, kind: Callable[..., Part], *arguments: object) -> Part:
    """The owner's one `kind(*arguments)`, made at first use. If it refers to the owner, neither goes."""
    state = _states.setdefault(owner, {})
    if kind not in state:
        state[kind] = kind(*arguments)
    return state[kind]


def drop(owner: object, kind: Callable[..., object]) -> None:
    """For a part that is out of date."""
    _states.get(owner, {}).pop(kind, None)


def forget() -> None:
    _states.clear()
