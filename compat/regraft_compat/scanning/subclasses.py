"""A project's classes, and what they need from their upstream bases."""

import ast

from regraft_compat.claims.overrides import Override
from regraft_compat.scanning.guards import both
from regraft_compat.scanning.state import State, present, upstream_bases
from regraft_compat.scanning.values import Imported, LocalClass, Method, Value, only
from regraft_compat.symbols import syntax
from regraft_compat.symbols.definitions import parameters_of
from regraft_compat.symbols.syntax import Function

_EMPTY_BASES = ("object", "ABC", "Generic", "Protocol")
_NOT_METHODS = {"property", "cached_property", "setter", "getter", "deleter", "overload"}
_TRANSPARENT = {"staticmethod", "classmethod", "override", "no_grad", "inference_mode", "profiling_decorator"}


def describe(state: State, node: ast.ClassDef, bases: list[Value]) -> LocalClass:
    def matters(base: ast.expr, value: Value) -> bool:
        name = syntax.last_name(base.value if isinstance(base, ast.Subscript) else base)
        return name not in _EMPTY_BASES or not isinstance(only(value), Imported | None)

    bases = [value for base, value in zip(node.bases, bases, strict=True) if matters(base, value)]
    cls = LocalClass(bases, range(node.lineno, (node.end_lineno or 0) + 1))
    for statement in syntax.statements(node.body):
        declared = [statement.target] if isinstance(statement, ast.AnnAssign) else syntax.targets(statement)
        cls.members.update(map(syntax.dotted, declared), [getattr(statement, "name", "")])
        state.fields.update(map(syntax.dotted, declared))
        if isinstance(statement, Function):
            _read_method(state, cls, statement, conditional=statement not in node.body)
    if "Mixin" in node.name or not bases:
        state.program.called_by_mixins |= cls.mentioned
    return cls


def _read_method(state: State, cls: LocalClass, method: Function, conditional: bool) -> None:
    delegates = False
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute):
            if syntax.dotted(node.value) in ("self", "cls"):
                (cls.members if isinstance(node.ctx, ast.Store) else cls.mentioned).add(node.attr)
            else:
                delegates |= node.attr == method.name
    decorators = set(map(syntax.last_name, method.decorator_list))
    if method.name.startswith("__") or conditional or decorators & _NOT_METHODS:
        return
    if decorators - _TRANSPARENT:  # it may take and return anything
        cls.methods[method.name] = Method(state.locate(method), "*args, **kwargs", None, delegates)
        return
    shown, starred = [], False
    for parameter in parameters_of(method.args)[
        "staticmethod" not in decorators and bool(method.args.args) :
    ]:
        if parameter.kind == "keyword" and not starred:
            shown.append("*")
        starred |= parameter.kind in ("*", "keyword")
        prefix = parameter.kind if parameter.kind in ("*", "**") else ""
        shown.append(prefix + parameter.name + ("" if parameter.default is None else "=..."))
    returns = (s for s in syntax.statements(method.body) if isinstance(s, ast.Return))
    counts = {syntax.tuple_length(statement.value) for statement in returns}
    count = counts.pop() if len(counts) == 1 else None
    cls.methods[method.name] = Method(state.locate(method), ", ".join(shown), count, delegates)


def record_overrides(state: State, cls: LocalClass) -> None:
    """Of the class's own methods and those of the project's mixins that come before its upstream base."""
    local, bases, _ = upstream_bases(cls)
    methods = {
        name: method for each in reversed(_before_upstream(cls)) for name, method in each.methods.items()
    }
    # A class of the project's that follows the upstream base may still come before the class of a caller.
    own = {name: method for each in reversed(local) for name, method in each.methods.items()} | methods
    replaced = tuple(sorted(name for name, method in own.items() if not method.delegates))
    for guard, base in bases:
        for name, method in methods.items():
            others = tuple(other for other in replaced if other != name)
            claim = Override(
                f"{base.symbol}.{name}", parameters=method.parameters, count=method.count, replaced=others
            )
            called_here = any(name in each.mentioned for each in local)
            state.record(
                claim,
                "extension" if called_here else "override",
                method.where,
                both(guard, present(base.symbol)),
            )


def _before_upstream(cls: LocalClass) -> list[LocalClass]:
    found = [cls]
    for base in cls.bases:
        parent = only(base)
        if not isinstance(parent, LocalClass):
            break
        found += _before_upstream(parent)
        if upstream_bases(parent)[1]:
            break
    return found
