"""What the resolver answers."""

from dataclasses import dataclass, field
from typing import Protocol

from regraft_compat.sources.files import Files
from regraft_compat.symbols.fact_store import FactStore
from regraft_compat.symbols.facts import OPTIONAL, Binding, ModuleFacts


@dataclass(frozen=True)
class Module:
    name: str
    path: str | None  # None for a namespace package or a compiled module
    files: Files = field(compare=False)
    compiled: bool = False

    @property
    def is_package(self) -> bool:
        return self.name.replace(".", "/") in self.files.folders

    def absolute(self, relative: str) -> str:
        level = len(relative) - len(relative.lstrip("."))
        if not level:
            return relative or self.name
        parts = self.name.split(".")
        return ".".join(filter(None, [*parts[: len(parts) - level + self.is_package], relative[level:]]))


@dataclass(frozen=True)
class Found:
    name: str  # where it is defined
    module: Module | None = None  # None for something in a package that is not tracked
    binding: Binding | None = field(default=None, compare=False)  # None for a module itself
    owner: "Found | None" = None  # the class that defines it
    receiver: "Found | None" = field(default=None, compare=False)  # the class through which it was reached
    condition: str | None = field(default=None, compare=False)
    deprecated: str | None = field(default=None, compare=False)
    others: tuple["Found", ...] = field(default=(), compare=False)  # what other branches bind instead

    @property
    def kind(self) -> str:
        return "foreign" if self.module is None else self.binding["kind"] if self.binding else "module"

    @property
    def facts(self) -> Binding:
        return self.binding or {}


@dataclass(frozen=True)
class Absent:
    reason: str
    name: str  # the first part of the dotted name that is missing
    parent: Found | None = None


@dataclass(frozen=True)
class Unknown:
    reason: str
    opaque: bool = False  # the way led through an object whose attributes only running it would show


Answer = Found | Absent | Unknown


class Lookup(Protocol):
    """What the parts of `Resolver` ask of it."""

    store: FactStore
    isolated: bool

    def follow(self, reference: str, origin: Module) -> Answer: ...
    def facts(self, module: Module) -> ModuleFacts: ...
    def bound(self, binding: Binding, module: Module, name: str, owner: Found | None = None) -> Answer: ...


def presence(answer: Answer, optional_counts: bool = False) -> bool | None:
    """With `optional_counts`, a name that only needs an optional dependency is present."""
    if not isinstance(answer, Found):
        return False if isinstance(answer, Absent) else None
    if answer.condition is None or (optional_counts and answer.condition.startswith(OPTIONAL)):
        return True
    return None


def explain(answer: Answer) -> str:
    if not isinstance(answer, Found):
        return answer.reason
    return f"it exists only if {answer.condition.removeprefix(OPTIONAL)}" if answer.condition else ""


def locate(name: str, files: Files) -> Found | None:
    stem = name.replace(".", "/")
    paths = (f"{stem}/__init__.py", f"{stem}.py", f"{stem}/__init__.pyi", f"{stem}.pyi")
    path = next((path for path in paths if path in files.paths), None)
    if path is None and stem not in files.folders and stem not in files.compiled:
        return None
    compiled = path.endswith(".pyi") if path else stem in files.compiled
    return Found(name, Module(name, path, files, compiled))
