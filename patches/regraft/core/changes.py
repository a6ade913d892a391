"""Every change to an upstream object is made here, so that it can be listed and undone."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any

Override = tuple[Any, str, Any]  # an object, the name of an attribute, and its value
Function = Callable[..., Any]

_ABSENT = object()
_lasting: dict[Hashable, tuple[str, Callable[[], None]]] = {}
# By identity: `functools.wraps` would hand a mark of ours on to a user's wrapper.
_under: weakref.WeakKeyDictionary[Function, Function] = weakref.WeakKeyDictionary()


def record(key: Hashable, description: str, undo: Callable[[], None]) -> None:
    """Note a change that lasts until `undo_all`. A later one with the same key takes its place.

    A rule's has no description, because the report tells of it under its patch.
    """
    _lasting[key] = description, undo


def listed() -> list[str]:
    return list(dict.fromkeys(description for description, _ in _lasting.values() if description))


def undo_all() -> None:
    while _lasting:
        _, (_, undo) = _lasting.popitem()
        undo()


def wrap(table: dict[str, Any], name: str, description: str, around: Callable[[Function], Function]) -> None:
    """Put `around(table[name])` in its place, unless one of our wrappers is there. `table` may be globals."""

    def undo() -> None:
        if name in table:  # a function that has replaced ours stays
            table[name] = unwrapped(table[name])

    if not is_wrapper(stock := table[name]):
        wrapper = around(stock)
        _under[wrapper], table[name] = stock, wrapper
    record((id(table), name), description, undo)


def is_wrapper(function: object) -> bool:
    return isinstance(function, FunctionType | functools.partial) and function in _under


def unwrapped(function: Any) -> Any:
    return _under[function] if is_wrapper(function) else function


@contextmanager
def substituting(tables: Iterable[dict[Any, Any]], substitutes: Mapping[Any, Any]) -> Iterator[None]:
    """Wherever one of these tables holds a key of `substitutes`, it holds that key's substitute instead."""
    places = [(table, name, own) for table in tables for name, own in table.items() if own in substitutes]
    try:
        for table, name, own in places:
            table[name] = substitutes[own]
        yield
    finally:
        for table, name, own in places:
            table[name] = own


def overriding(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    """Shadow an attribute on one instance, and leave no trace afterwards."""
    return overriding_all([(owner, name, value)])


@contextmanager
def overriding_all(changes: Sequence[Override]) -> Iterator[None]:
    before: list[Override] = [
        (vars(owner), name, vars(owner).get(name, _ABSENT)) for owner, name, _ in changes
    ]
    try:
        for owner, name, value in changes:
            owner.__dict__[name] = value
        yield
    finally:
        for attributes, name, value in before:
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
