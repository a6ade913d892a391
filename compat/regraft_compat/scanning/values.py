"""What the scanner knows of a variable, and what it finds."""

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from regraft_compat.claims.evaluation import Claim
from regraft_compat.scanning.guards import Guard, both
from regraft_compat.symbols.syntax import Function


@dataclass(frozen=True)
class Upstream:
    symbol: str
    instance: bool = False  # an instance of the class
    via_instance: bool = False  # an attribute of one
    is_args: bool = False  # a trainer's `args`, which may be of the project's own subclass
    given: tuple[str, ...] = ()  # keywords that a config was made with, each of which it keeps
    parses: "Items | None" = None  # what an argument parser returns


@dataclass(frozen=True)
class Switched:
    """The result of a call that leaves out a keyword which decides its type."""

    symbol: str
    keyword: str


@dataclass(frozen=True)
class Imported:
    """Anything else that is imported: the project's own names, which are looked up when used, and others."""

    dotted: str


@dataclass(frozen=True)
class Constant:
    value: Any
    where: "Location | None" = field(default=None, compare=False)
    parts: tuple["Value", ...] = field(default=(), compare=False)  # of a tuple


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
    place: str = ""  # instead of a symbol: the name that the project files a rewriter under


@dataclass(frozen=True)
class Pattern:
    regex: str
    where: "Location | None" = field(default=None, compare=False)


@dataclass(frozen=True)
class NamesOf:
    """A signature's parameters, a dataclass's fields or an object's `dir`."""

    symbol: str
    parameters: bool

    @property
    def module(self) -> str:
        return self.symbol.partition(".")[0]


@dataclass(frozen=True, eq=False)
class Items:
    """A list or a tuple, with those of its items that are known."""

    values: list["Value"]


@dataclass(frozen=True, eq=False)
class Table:
    """A dict, with those of its entries that are known."""

    entries: list[tuple["Value", "Value"]]
    places: dict[str, "Location"] = field(default_factory=dict)  # of keywords that a caller passed
    escaped: bool = False  # code that is not followed has got hold of it, and may have removed keys
    makes_lists: bool = False  # a defaultdict


Returned = tuple[Guard, "Value"]  # when a `return` is reached, and its value
Followed = tuple[list["Use"], list[Returned], Guard]  # a call's uses, returns, and when it reaches its end


@dataclass(frozen=True, eq=False)
class LocalFunction:
    node: Function
    scope: "Scope"
    run: Callable[["Scope", int], Followed]  # with these variables, at this depth
    result: "Value" = ()  # what its annotation says that it returns
    this: "Value | None" = None  # a bound method's first argument
    learnt: dict[object, Any] = field(default_factory=dict)  # about its body, and from earlier calls


@dataclass(frozen=True)
class Method:
    where: "Location"
    parameters: str
    count: int | None
    delegates: bool  # it calls super()


@dataclass(eq=False)
class LocalClass:
    bases: list["Value"]
    lines: range
    methods: dict[str, Method] = field(default_factory=dict)
    members: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)  # as attributes of `self`
    known: dict[str, "Value"] = field(default_factory=dict)  # members whose values are followed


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
    | Switched
    | Items
    | Table
    | LocalFunction
    | LocalClass
    | LocalInstance
)
# What an expression may be, each under a guard. Empty if nothing is known.
Value = tuple[tuple[Guard, Thing], ...]
Scope = ChainMap[str, Value]
Wanted = TypeVar("Wanted")
_MOST_ALTERNATIVES = 4


def just(thing: Thing) -> Value:
    return ((True, thing),)


def only(value: Value) -> Thing | None:
    """Apart from the None or the function that stands in for a failed import."""
    if len(value) == 2 and isinstance(first := value[0][1], Upstream):
        return first if value[1][1] == Constant(None) or isinstance(value[1][1], LocalFunction) else None
    return value[0][1] if len(value) == 1 else None


def things(value: Value, kind: type[Wanted]) -> list[Wanted]:
    return [thing for _, thing in value if isinstance(thing, kind)]


def is_object(thing: Thing) -> bool:
    """One that is worth following into functions and attributes. Tensors and layers are everywhere."""
    return isinstance(thing, Upstream) and thing.instance and not thing.symbol.startswith("torch.")


def is_worth_keeping(value: Value) -> bool:
    return any(isinstance(thing, Flag | VersionOf | LocalFunction) or is_object(thing) for _, thing in value)


def computed_from(values: Iterable[Value]) -> Value:
    """The result of an operation that is not followed: a test of it still tests a version."""
    tested = (thing for value in values for _, thing in value if isinstance(thing, VersionOf | NamesOf))
    return next((just(VersionOf(thing.module, form="opaque")) for thing in tested), ())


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
# result: the code uses what a call returns in a way that only one value of a default allows.
# From member on, each is a dependency only if it holds in some release: a subclass may add any method.
# tested-anchor: the code carries on without a match. loose-anchor: which source it searches is inferred.
Role = Literal[
    "import",
    "read",
    "call",
    "anchor",
    "result",
    "polyfill",
    "model",
    "member",
    "setting",
    "monkeypatch",
    "override",
    "extension",
    "edited-anchor",
    "tested-anchor",
    "loose-anchor",
]


# A cell, or None for the whole file; its lines; and the releases that those are restricted to.
Restriction = tuple[int | None, range, Guard]


@dataclass(frozen=True)
class Unit:
    """A function, a class or a module of the project."""

    name: str  # empty if it can be reached without being mentioned, as a public method can
    parent: "Unit | None" = None


@dataclass(frozen=True)
class Use:
    claim: Claim
    role: Role
    guard: Guard
    where: Location
    optional: bool = False  # it runs only under a condition that is not about the release
    raises: frozenset[str] = field(default=frozenset(), compare=False)  # if it breaks
    inside: Unit | None = field(default=None, compare=False)
