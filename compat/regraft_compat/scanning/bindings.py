"""What a project's imports and assignments bind."""

import ast
import re

from regraft_compat.claims.names import Exists, Importable
from regraft_compat.scanning.expressions import Expressions
from regraft_compat.scanning.values import (
    Imported,
    Keywords,
    LocalInstance,
    Role,
    Upstream,
    Value,
    VersionOf,
    is_about_release,
    just,
    only,
)
from regraft_compat.symbols import syntax

_MODEL_FOLDER = re.compile(r"(transformers|vllm\.model_executor)\.models\.(?!auto\b)[a-z0-9_]+(?=\.)")
_MODEL_CLASS = re.compile(r"transformers\.(?!Auto)[A-Z]\w*(For[A-Z]\w+|Model|Processor)")


class Bindings:
    def __init__(self, expressions: Expressions, package: str) -> None:
        """`package` is what a relative import starts from."""
        self._expressions, self._state, self._package = expressions, expressions.state, package

    def import_modules(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if top in self._state.modules:
                self._record_import(Importable(alias.name), alias)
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
            if alias.name != "*":
                self._state.scope[alias.asname or alias.name] = self._imported(dotted, bool(node.level))
            elif tracked:
                self._state.scope["*"] = just(Upstream(module))

    def _record_import(self, claim: Exists | Importable, alias: ast.alias) -> None:
        state = self._state
        if not state.in_function or state.attempts:
            state.record(claim, "import", alias)
        elif folder := _MODEL_FOLDER.match(claim.symbol):
            state.record(Importable(folder[0]), "model", alias)
            state.record(claim, "import", alias, Importable(folder[0]))
        else:
            state.record(claim, "model" if _MODEL_CLASS.fullmatch(claim.symbol) else "import", alias)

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
            version = only(value)
            for place, element in enumerate(syntax.flatten([target])):
                self.bind(
                    element, just(version.numbers(place, place + 1)) if isinstance(version, VersionOf) else ()
                )
        elif isinstance(target, ast.Subscript) and (key := syntax.string(target.slice)):
            held = scope.get(name := syntax.dotted(target.value), ())
            if held and all(isinstance(thing, Keywords) for _, thing in held):
                scope[name] = tuple(
                    (g, Keywords((*t.names, key))) for g, t in held if isinstance(t, Keywords)
                )
            else:
                self._expressions.value(target)
        else:
            self._expressions.value(target)

    def _set_attribute(self, target: ast.Attribute, value: Value) -> None:
        owner, name = self._expressions.value(target.value), target.attr
        if isinstance(instance := only(owner), LocalInstance) and is_about_release(value):
            instance.cls.flags[name] = value
        elif not owner:
            self._state.stored.add(name)
        given = only(value)
        for guard, thing in owner:
            if isinstance(thing, Upstream):
                # As in `trl.trainer.ORPOTrainer = ORPOTrainer`, which puts a name back in its old home.
                home, _, last = given.symbol.rpartition(".") if isinstance(given, Upstream) else ("", "", "")
                role: Role = (
                    "polyfill"
                    if last == name and home != thing.symbol and thing.symbol.islower()
                    else "monkeypatch"
                )
                self._expressions.attribute(((guard, thing),), name, target, role)
