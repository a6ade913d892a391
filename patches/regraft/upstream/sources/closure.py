"""The sources that some methods of a class reach, within the class's own package."""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from regraft.upstream.sources.digests import digest, walk
from regraft.upstream.sources.model_hooks import hook_statements
from regraft.upstream.sources.outlines import Outline, Statement, attribute_of_self, dotted, outline, targets

Read = Callable[[str], str | None]  # the text at a path such as `trl/trainer/utils.py`, if there is a file

HOOKS = "<hooks>"  # in place of a method's name: see `hook_statements`

_IMPLICIT = ("__getattr__", "__getattribute__", "__setattr__")  # any use of `self` calls them
_MODELS = {"model", "ref_model"}  # the probe tries these, however they were loaded


@dataclass(frozen=True)
class Source:
    """All the statements that define a name. None, if the name is not defined in the package."""

    name: str  # without its module, so that moving it changes nothing
    statements: tuple[Statement, ...] = ()

    @cached_property
    def digest(self) -> str:
        nodes = [node for statement in self.statements for node in (*statement.conditions, statement.node)]
        return digest(nodes) if nodes else ""


class Package:
    """One release's source. Raises SyntaxError where a file that is needed cannot be parsed."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._modules: dict[str, Outline | None] = {}
        self._sources: dict[tuple[str, str], Source] = {}

    def module(self, name: str) -> Outline | None:
        if name not in self._modules:
            stem = name.replace(".", "/")
            texts = ((path, self._read(path)) for path in (f"{stem}/__init__.py", f"{stem}.py"))
            self._modules[name] = next((outline(p, text) for p, text in texts if text is not None), None)
        return self._modules[name]

    def find(self, parts: tuple[str, ...], seen: tuple[tuple[str, ...], ...] = ()) -> list[Source]:
        """What an absolute dotted name stands for, or belongs to."""
        if parts not in seen:
            for size in range(len(parts), 0, -1):
                if module := self.module(".".join(parts[:size])):
                    return self.lookup(module, parts[size:], (*seen, parts)) if parts[size:] else []
        return []

    def lookup(
        self, module: Outline, parts: tuple[str, ...], seen: tuple[tuple[str, ...], ...] = ()
    ) -> list[Source]:
        """Likewise for a dotted name as the module spells it."""
        name, sources = parts[0], []
        if name in module.definitions:
            source = Source(name, tuple(module.definitions[name]))
            sources.append(self._sources.setdefault((module.path, name), source))
        for target in module.imports.get(name, ()):
            sources += self.find((*target.split("."), *parts[1:]), seen)
        for starred in () if sources else module.imports.get("*", ()):
            sources += self.find((*starred.split("."), *parts), seen)
        return sources


class Class:
    """A class together with those of its bases that the package defines."""

    def __init__(self, package: Package, target: str) -> None:
        self.package, self.name = package, target.rpartition(".")[2]
        self.lineage: list[Statement] = []  # empty if there is no such class
        self._sources: dict[str, Source] = {}
        self._inherit(package.find(tuple(target.split("."))))

    def closure(self, methods: Collection[str], alone: Collection[str] = ()) -> list[Source]:
        """The sources of `methods` and of all that they refer to. Those of `alone` are not followed.

        `name()` stands for the statements, anywhere in the class, that call a method or a function.
        """
        stops = [self.member(name) for name in alone]
        found = dict.fromkeys(stops)
        waiting = [self.member(name) for name in (*methods, *_IMPLICIT)]
        while waiting:
            if (source := waiting.pop()) not in found:
                found[source] = None
                waiting += (other for statement in source.statements for other in self._used_by(statement))
        return sorted(found, key=lambda source: (source.name, source.digest))

    def member(self, name: str) -> Source:
        """A method or a class attribute, with whatever the class assigns in its place on `self`."""
        if name.startswith("."):  # a function beside the class
            found = (
                source for cls in self.lineage for source in self.package.lookup(cls.module, (name[1:],))
            )
            return next(found, Source(name[1:]))
        if name == HOOKS:
            return self._hooks
        if name not in self._sources:
            statements = self._calls(name[:-2]) if name.endswith("()") else self._definitions(name)
            label = f"{self.name}'s calls of {name[:-2]}" if name.endswith("()") else f"{self.name}.{name}"
            self._sources[name] = Source(label, tuple(statements))
        return self._sources[name]

    @cached_property
    def assignments(self) -> dict[str, list[Statement]]:
        """By the name of the attribute of `self`."""
        found = defaultdict(list)
        for step in (step for cls in self.lineage for step in cls.steps):
            for name in filter(None, map(attribute_of_self, targets(step.node))):
                found[name].append(step)
        return dict(found)

    @cached_property
    def _hooks(self) -> Source:
        """In the class's modules, and in those whose names they import. Wherever each stands."""
        modules = {cls.module for cls in self.lineage}
        imported = [
            source for m in modules for name in m.imports for source in self.package.lookup(m, (name,))
        ]
        modules.update(source.statements[0].module for source in imported)
        found = (statement for module in modules for statement in hook_statements(module))
        ordered = sorted(found, key=lambda statement: Source("", (statement,)).digest)
        return Source("hooks and callbacks", tuple(ordered))

    def _definitions(self, name: str) -> list[Statement]:
        defined = [statement for cls in self.lineage for statement in cls.members.get(name, ())]
        return defined + self.assignments.get(name, []) if defined else []

    def _calls(self, name: str) -> Iterator[Statement]:
        for step in (step for cls in self.lineage for step in cls.steps):
            if any(name in line for line in step.lines):
                callees = (node.func for node in walk(step.node) if isinstance(node, ast.Call))
                if any(name in (attribute_of_self(callee), *dotted(callee)[-1:]) for callee in callees):
                    yield step

    def _state(self, name: str) -> Source:
        """A method that keeps count in an attribute relies on how the others set it."""
        source = Source(f"{self.name}'s assignments to {name}", tuple(self.assignments.get(name, ())))
        return self._sources.setdefault(source.name, source)

    def _held(self, name: str) -> Iterator[Source]:
        """The package's functions and classes that an attribute is set to, as in `self.loss = Loss(...)`."""
        for step in self.assignments.get(name, ()):
            value = getattr(step.node, "value", step.node)
            for node in [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]:
                callee = node.func if isinstance(node, ast.Call) else node
                if method := attribute_of_self(callee):
                    yield self.member(method)
                elif parts := dotted(callee):
                    yield from self.package.lookup(step.module, parts)

    def _used_by(self, statement: Statement) -> Iterator[Source]:
        references, module = statement.references, statement.module
        if not isinstance(statement.node, ast.ClassDef):  # where `self` is no trainer
            yield from map(self.member, references.on_self)
            yield from map(self.member, references.on_super & self._inherited(statement))
            yield from map(self._state, references.set_on_self)
            for name in references.called_on_self - _MODELS:
                yield from self._held(name)
        for target in references.imported:
            yield from self.package.find(tuple(target.split(".")))
        for parts in references.names:
            sources = self.package.lookup(module, parts)
            if any(source.statements[0] in self.lineage for source in sources):
                yield from map(self.member, parts[1:2])
            elif sources:
                yield from sources
            elif parts[0] in module.imports:
                yield Source(parts[0])

    def _inherited(self, statement: Statement) -> set[str]:
        """What `super()` can find within the package, which leaves out the statement's own class."""
        others = (
            cls
            for cls in self.lineage
            if cls.module is not statement.module or not 0 <= statement.line - cls.line < len(cls.lines)
        )
        return {name for cls in others for name in cls.members}

    def _inherit(self, sources: list[Source]) -> None:
        for statement in (statement for source in sources for statement in source.statements):
            if statement in self.lineage:
                continue
            if isinstance(node := statement.node, ast.ClassDef):
                self.lineage.append(statement)
            is_alias = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            for base in [node.value] if is_alias else getattr(node, "bases", ()):  # type: ignore[attr-defined]
                if parts := dotted(base.value if isinstance(base, ast.Subscript) else base):
                    found = self.package.lookup(statement.module, parts)
                    self._inherit([source for source in found if statement not in source.statements])
