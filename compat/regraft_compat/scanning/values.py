"""What the scanner knows of a variable, and what it finds."""

import ast
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from regraft_compat.claims.evaluation import Claim
from regraft_compat.scanning.guards import Guard, both


@dataclass(frozen=True)
class Upstream:
    symbol: str
    instance: bool = False  # an instance of the class
    via_instance: bool = False  # an attribute of one
    is_args: bool = False  # a trainer's `args`, which may be of the project's own subclass


@dataclass(frozen=True)
class Imported:
    """Anything else that is imported: the project's own names, which are looked up when used, and others."""

    dotted: str


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class VersionOf:
    module: str
    span: tuple[int, int] | None = None  # only these of its numbers
    # split: a list whose first item is the version. opaque: something that was computed from it.
    form: Literal["plain", "split", "opaque"] = "plain"

    def numbers(self, start: int, stop: int) -> "VersionOf":
        first, last = self.span or (0, stop)
        return VersionOf(self.module, (first + start, min(first + stop, last)), self.form)


@dataclass(frozen=True)
class Flag:
    guard: Guard


@dataclass(frozen=True)
class SourceOf:
    symbol: str
    dedented: bool = False
    edited: bool = False


@dataclass(frozen=True)
class Pattern:
    regex: str


@dataclass(frozen=True)
class NamesOf:
    """A signature's parameters, a dataclass's fields or an object's `dir`."""

    symbol: str
    parameters: bool


@dataclass(frozen=True)
class Keywords:
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Helper:
    """A short function of the project, which is followed where it is called in case it tests a release."""

    arguments: ast.arguments
    result: Callable[["Scope", int], "Value"]  # given its variables, and the depth of the call
    scope: "Scope"


@dataclass(frozen=True)
class Method:
    where: "Location"
    parameters: str
    count: int | None
    delegates: bool  # it calls super()


@dataclass(eq=False)
class LocalClass:
    bases: list["Value"]
    methods: dict[str, Method] = field(default_factory=dict)
    members: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)  # as attributes of `self`
    flags: dict[str, "Value"] = field(default_factory=dict)  # members that hold a test or a version


@dataclass(frozen=True)
class LocalInstance:
    cls: LocalClass
    is_super: bool = False


Thing = (
    Upstream
    | Imported
    | Constant
    | VersionOf
    | Flag
    | SourceOf
    | Pattern
    | NamesOf
    | Keywords
    | Helper
    | LocalClass
    | LocalInstance
)
# What an expression may be, each under a guard. Empty if nothing is known.
Value = tuple[tuple[Guard, Thing], ...]
Scope = ChainMap[str, Value]
_MOST_ALTERNATIVES = 4


def just(thing: Thing) -> Value:
    return ((True, thing),)


def only(value: Value) -> Thing | None:
    """Apart from the None that stands in for a failed import."""
    if len(value) == 2 and isinstance(value[0][1], Upstream) and value[1][1] == Constant(None):
        return value[0][1]
    return value[0][1] if len(value) == 1 else None


def is_about_release(value: Value) -> bool:
    return any(isinstance(thing, Flag | VersionOf) for _, thing in value)


def computed_from(values: Iterable[Value]) -> Value:
    """The result of an operation that is not followed: a test of it still tests a version."""
    versions = (thing for value in values for _, thing in value if isinstance(thing, VersionOf))
    return next((just(VersionOf(version.module, form="opaque")) for version in versions), ())


def text_of(value: Value) -> str | None:
    thing = only(value)
    return thing.value if isinstance(thing, Constant) and isinstance(thing.value, str) else None


def union(branches: Iterable[tuple[Guard, Value]]) -> Value:
    options = ((both(taken, guard), thing) for taken, value in branches for guard, thing in value)
    return tuple(dict.fromkeys(option for option in options if option[0] is not False))[:_MOST_ALTERNATIVES]


@dataclass(frozen=True, order=True)
class Location:
    file: str
    cell: int  # of a notebook, from 1; otherwise 0
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{f'cell {self.cell}:' if self.cell else ''}{self.line}"


# import: the name must exist. read: so must it, unless the project sets it. polyfill: the project adds it.
# model: a function imports it, and presumably runs only for a model that the release has.
# From member on, each is a dependency only if it holds in some release: a subclass may add any method.
Role = Literal[
    "import",
    "read",
    "call",
    "anchor",
    "polyfill",
    "model",
    "member",
    "setting",
    "monkeypatch",
    "override",
    "extension",
    "edited-anchor",
]


@dataclass(frozen=True)
class Use:
    claim: Claim
    role: Role
    guard: Guard
    where: Location
