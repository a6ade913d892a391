"""How a typed view of an upstream class is declared.

A view is a Protocol with the attributes that regraft reads or sets. mypy holds the code to it, and the
matrix holds each release to it: every attribute becomes a pin. A method is declared as a Callable.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

View = TypeVar("View", bound=type)

VIEWS: dict[type, tuple[str, ...]] = {}  # each with the dotted names of the classes that it describes


@dataclass(frozen=True)
class VersionRange:
    """`Annotated[int, VersionRange(">=1.0.0")]`: exactly the releases that have the attribute."""

    releases: str


def view(*classes: str) -> Callable[[View], View]:
    def register(protocol: View) -> View:
        VIEWS[protocol] = classes
        return protocol

    return register


def attributes() -> Iterator[tuple[str, str]]:
    """The dotted name and the version range of each attribute, under the view that first declares it."""
    for protocol, classes in VIEWS.items():
        inherited = {name for base in protocol.__mro__[1:] for name in inspect.get_annotations(base)}
        for name in inspect.get_annotations(protocol):
            if name not in inherited:
                yield from ((f"{owner}.{name}", version_range(protocol, name)) for owner in classes)


@functools.cache
def version_range(protocol: type, name: str) -> str:
    annotation = next(own[name] for own in map(inspect.get_annotations, protocol.__mro__) if name in own)
    marks = [mark for mark in getattr(annotation, "__metadata__", ()) if isinstance(mark, VersionRange)]
    return marks[0].releases if marks else ""
