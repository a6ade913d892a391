"""What is kept of a module once it has been parsed. All of it is JSON, and none depends on the file's path.

A reference is "module:attribute.path". The module may be relative, and is empty for the module itself.
"""

from typing import Literal, NamedTuple, TypedDict

OPTIONAL = "optional: "  # starts a condition that depends on what is installed, not on the release


class Parameter(NamedTuple):
    name: str
    kind: str  # "positional", "either", "keyword", "*" or "**"
    default: str | None  # as source text


class Forwarding(TypedDict):
    """The one call that gets a function's **kwargs."""

    to: str  # a reference, or "super" for the same method of the base class
    supplied: list[str]  # keywords that the call has already
    consumed: list[str]  # keywords that the function looks at itself


class Binding(TypedDict, total=False):
    kind: Literal["def", "class", "ref", "value", "field", "instance", "either"]
    line: int
    end: int
    condition: str  # it is bound only if this holds
    deprecated: str
    # ref
    to: str
    guessed: bool  # the name exists even if the reference leads nowhere
    # value, field
    default: str
    no_init: bool
    keyword_only: bool
    keys: list[str]  # of a table that is written out
    containers: list[str]  # of list, tuple, set and dict, those that it is written or annotated as
    more_keys: bool  # it may have others
    # either: what the branches of a conditional bind, or those of a `try` in the order tried
    options: list["Binding"]
    fallback: bool
    # def
    first_line: int  # of its decorators
    parameters: list[Parameter]
    decorators: list[str]
    old_keywords: list[str]  # accepted by a deprecating decorator
    forwards: "Forwarding"
    named_keywords: list[str]  # words that it may look for in its **kwargs
    spreads_to: list[str]  # references of all that it hands its **kwargs to; "self.name" for a method
    returns: list[int | str]  # tuple lengths; "self.name" or a reference for a call; "?" for anything else
    imports: list[str]  # references that every call imports
    suffixes: list[str]  # of the names that a `__getattr__` treats specially
    # class
    bases: list[str]
    members: dict[str, "Binding"]
    fields: dict[str, "Binding"]
    dataclass: bool
    metaclass: str
    custom: bool  # a metaclass or a decorator may have changed its constructor
    open: bool  # instances take attributes from keywords


class LazyTable(TypedDict):
    """A `_LazyModule`, which replaces the module that builds it."""

    factory: str
    names: dict[str, Binding]
    discovers: str | None  # the folder whose `__all__` lists `define_import_structure` collects
    stand_ins: list[str]  # modules of dummies, all of whose names appear if a dependency is missing
    open: bool


class ModuleFacts(TypedDict, total=False):
    error: str
    names: dict[str, Binding]
    stars: list[Binding]
    typing_stars: list[str]
    exported: list[str]  # `__all__`
    exported_open: bool
    lazy: LazyTable
    served: dict[str, Binding]  # by a module `__getattr__`
    open: str  # why it may have names beyond these
    aliases: list[str]  # words that may name modules which an import hook supplies
    imports: list[str]  # references that must resolve for the module to load
    imports_with: dict[str, list[str]]  # further ones if a package is installed
    becomes: str  # a class that the module is turned into an instance of
    deprecated: str
