"""What a project's imports and assignments bind."""

import ast
import re

from regraft_compat.claims.names import Exists, Importable
from regraft_compat.scanning import attributes, containers, rewriters
from regraft_compat.scanning.expressions import Expressions
from regraft_compat.scanning.guards import assuming
from regraft_compat.scanning.values import (
    Constant,
    Imported,
    LocalFunction,
    LocalInstance,
    Role,
    Table,
    Upstream,
    Value,
    VersionOf,
    is_worth_keeping,
    just,
    only,
    things,
    union,
)
from regraft_compat.symbols import syntax

_MODEL_FOLDER = re.compile(r"(transformers|vllm\.model_executor)\.models\.(?!auto\b)[a-z0-9_]+(?=\.)")
_MODEL_CLASS = re.compile(r"transformers\.(?!Auto)[A-Z]\w*(For[A-Z]\w+|Model|Processor)")
_ANY_MODEL = re.compile(r"^transformers\..*(For[A-Z]\w+|Model)$")


class Bindings:
    def __init__(self, expressions: Expressions, package: str) -> None:
        """`package` is what a relative import starts from."""
        self._expressions, self._state, self._package = expressions, expressions.state, package

    def import_modules(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if top in self._state.modules:
                self._record_import(Importable(alias.name), alias)
            else:
                self._state.load(alias.name)
            self._state.scope[alias.asname or top] = self._imported(alias.name if alias.asname else top)

    def import_names(self, node: ast.ImportFrom) -> None:
        parents = self._package.split(".")
        start = parents[: len(parents) - node.level + 1] if node.level else []
        module = ".".join(filter(None, [*start, node.module]))
        tracked = module.partition(".")[0] in self._state.modules and not node.level
        for alias in node.names:
            dotted = f"{module}.{alias.name}".lstrip(".")
            if tracked:
                self._record_import(Importable(module) if alias.name == "*" else Exists(dotted), alias)
            else:
                self._mention_import(module, alias)
            if alias.name != "*":
                self._state.scope[alias.asname or alias.name] = self._imported(dotted, bool(node.level))
            elif tracked:
                self._state.scope["*"] = just(Upstream(module))

    def _mention_import(self, module: str, alias: ast.alias) -> None:
        state = self._state
        for dotted in (module, f"{module}.{alias.name}".lstrip(".")):
            state.load(dotted)
        if state.file.endswith("__init__.py") and not state.function:
            state.program.mentions.public.add(alias.name)
        elif alias.asname:
            state.mention(alias.name)

    def _record_import(self, claim: Exists | Importable, alias: ast.alias) -> None:
        state = self._state
        if not state.function or state.attempts:
            state.record(claim, "import", alias)
        elif folder := _MODEL_FOLDER.match(claim.symbol):
            state.record(Importable(folder[0]), "model", alias)
            state.guard = assuming(state.guard, Importable(folder[0]))  # for what this function goes on to do
            state.record(claim, "import", alias)
        else:
            # An import is put inside a function when not every user needs it.
            state.record(
                claim, "model" if _MODEL_CLASS.fullmatch(claim.symbol) else "import", alias, optional=True
            )

    def _imported(self, dotted: str, relative: bool = False) -> Value:
        module, _, name = dotted.partition(".")
        if relative or module not in self._state.modules:
            return just(Imported(dotted))
        return just(VersionOf(module) if name == "__version__" else Upstream(dotted))

    def bind(self, target: ast.expr | None, value: Value) -> None:
        scope = self._state.scope
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, ast.Attribute):
            self._set_attribute(target, value)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, value)
        elif isinstance(target, ast.Starred):
            self.bind(target.value, ())
        elif isinstance(target, ast.Subscript):
            self._set_entry(target, value)
        else:
            self._expressions.value(target)

    def _unpack(self, targets: list[ast.expr], value: Value) -> None:
        options = [containers.items_of(just(thing)) or [] for _, thing in value]  # one for each branch
        items = options[0] if options and all(option == options[0] for option in options) else []
        if isinstance(version := only(value), VersionOf):
            items = [just(version.numbers(place, place + 1)) for place in range(len(targets))]
        for place, target in enumerate(targets):
            items = [] if isinstance(target, ast.Starred) else items
            self.bind(target, items[place] if place < len(items) else ())

    def _set_entry(self, target: ast.Subscript, value: Value) -> None:
        state, name = self._state, syntax.dotted(target.value)
        rewriters.register(state, [syntax.string(target.slice)], value)
        held = state.resolved(state.scope.get(name, ()))
        if not things(held, Table):
            self._expressions.value(target)
        elif containers.functions_in(value):  # a registry, which others hold too
            things(held, Table)[0].entries.append((self._expressions.value(target.slice), value))
        elif key := self._expressions.value(target.slice):
            state.scope[name] = containers.changed(held, [(key, value)])

    def _set_attribute(self, target: ast.Attribute, value: Value) -> None:
        owner, name = self._expressions.value(target.value), target.attr
        if isinstance(loaded := target.value, ast.Subscript) and syntax.dotted(loaded.value) == "sys.modules":
            module = syntax.string(loaded.slice) or ""
            if module.partition(".")[0] in self._state.modules:  # the usual way to put a lost name back
                self._state.record(Exists(f"{module}.{name}"), "polyfill", target)
        given = only(value)
        if given == Constant(None) or (isinstance(given, LocalFunction) and _does_nothing(given.node)):
            # It turns something off, and a release without that needs no turning off.
            self._state.probed.update(f"{thing.symbol}.{name}" for thing in things(owner, Upstream))
        if isinstance(instance := only(owner), LocalInstance) and is_worth_keeping(value):
            held = tuple((g, t) for g, t in value if not isinstance(t, LocalFunction))
            classes = {thing.symbol for thing in things(held, Upstream)}
            # Methods run in any order, so it may still hold an object of another class.
            earlier = things(instance.cls.known.get(name, ()), Upstream)
            others = tuple((True, thing) for thing in earlier if thing.symbol not in classes)
            instance.cls.known[name] = union([(None, held + others)]) if classes and others else held
        elif not owner:
            self._state.stored.add(name)
        for guard, thing in owner:
            if isinstance(thing, Upstream):
                # As in `trl.trainer.ORPOTrainer = ORPOTrainer`, which puts a name back in its old home.
                home, _, last = given.symbol.rpartition(".") if isinstance(given, Upstream) else ("", "", "")
                is_put_back = last == name and home != thing.symbol and thing.symbol.islower()
                # As in `model.warnings_issued = {}`: other packages read a model's attributes too.
                is_data = thing.instance and isinstance(given, Constant | Table)
                is_for_others = is_data and _ANY_MODEL.search(thing.symbol)
                role: Role = "polyfill" if is_put_back or is_for_others else "monkeypatch"
                attributes.read(self._state, ((guard, thing),), name, target, role)


def _does_nothing(function: syntax.Function) -> bool:
    def is_idle(node: ast.stmt) -> bool:
        value = getattr(node, "value", None)
        if isinstance(node, ast.Return):
            return value is None or syntax.is_constant(value, None)
        return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and syntax.string(value) is not None)

    return all(map(is_idle, function.body))
