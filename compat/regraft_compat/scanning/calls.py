"""Calls in a project: of upstream code, of the project's own helpers, and of Python's introspection."""

import ast
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from regraft_compat.claims.names import Call, Exists, Importable, Keyword, Returns
from regraft_compat.scanning import anchors, conditions
from regraft_compat.scanning.guards import Guard, Unreadable, VersionTest, both, either, negate
from regraft_compat.scanning.state import State, present, upstream_bases
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    Helper,
    Imported,
    Keywords,
    LocalClass,
    LocalInstance,
    NamesOf,
    Pattern,
    SourceOf,
    Thing,
    Upstream,
    Value,
    VersionOf,
    computed_from,
    just,
    only,
    text_of,
    union,
)
from regraft_compat.symbols import syntax

if TYPE_CHECKING:
    from regraft_compat.scanning.expressions import Expressions

_KEEP_THEIR_ARGUMENT = {"parse", "parse_version", "Version", "LooseVersion", "SpecifierSet", "unwrap"}
_KEEP_THEIR_ARGUMENT |= {"str", "int", "tuple", "list", "set", "frozenset"}
_DEEPEST_INLINING = 3


@dataclass
class _Site:
    node: ast.Call
    arguments: list[Value]  # the positional ones, up to the first `*`
    keywords: dict[str, ast.AST]
    spread: bool
    unpacked: int | None


def evaluate(expressions: "Expressions", node: ast.Call, unpacked: int | None) -> Value:
    name = syntax.last_name(node)
    if isinstance(node.func, ast.Attribute):
        owner = expressions.value(node.func.value)
        callee = expressions.attribute(owner, name, node.func)
    else:
        owner, callee = (), expressions.value(node.func)
    site = _read_site(expressions, node, unpacked)
    return _result(expressions, name, owner, callee, site) or computed_from([owner, *site.arguments])


def _result(expressions: "Expressions", name: str, owner: Value, callee: Value, site: _Site) -> Value:
    state = expressions.state
    guard = conditions.version_helper(name, site.arguments, state.modules)
    if guard is not None and not isinstance(only(callee), Helper):
        return just(Flag(guard))
    if any(isinstance(thing, Upstream | LocalClass | Helper | Flag) for _, thing in callee):
        result = union((taken, _call(expressions, thing, taken, site)) for taken, thing in callee)
        return result or (() if guard is None else just(Flag(guard))) or _version_of(state, name, site)
    subject, first = only(owner), only(site.arguments[0]) if site.arguments else None
    if isinstance(subject, VersionOf):
        return _version_method(subject, name, first)
    if isinstance(subject, NamesOf):
        return owner if name == "keys" else ()
    if isinstance(subject, SourceOf):
        return anchors.text_method(state, subject, name, site.arguments, site.node)
    if isinstance(subject, Pattern):
        return anchors.search(state, subject, name, site.arguments, site.node)
    if name == "contains" and isinstance(first, VersionOf):
        return just(Flag(conditions.version_in(first, subject)))
    imported = only(callee)
    if isinstance(imported, Imported):
        name = imported.dotted.rpartition(".")[2]
    return _introspection(expressions, name, imported.dotted if isinstance(imported, Imported) else "", site)


def _read_site(expressions: "Expressions", node: ast.Call, unpacked: int | None) -> _Site:
    site = _Site(node, [], {}, False, unpacked)
    for argument in node.args:
        value = expressions.value(argument)
        site.spread |= isinstance(argument, ast.Starred)
        if not site.spread:
            site.arguments.append(value)
    for given in node.keywords:
        if given.arg:
            expressions.value(given.value)
            site.keywords[given.arg] = given
            continue
        site.spread = True
        held = expressions.state.scope.get(syntax.dotted(given.value)) or expressions.value(given.value)
        tables = [thing.names if isinstance(thing, Keywords) else () for _, thing in held]
        site.keywords |= {n: given for table in tables for n in table if all(n in each for each in tables)}
    return site


def _call(expressions: "Expressions", callee: Thing, guard: Guard, site: _Site) -> Value:
    state = expressions.state
    if isinstance(callee, Upstream) and not callee.instance:
        _record_call(state, callee, guard, site)
        last = callee.symbol.rpartition(".")[2]
        if re.match(r"[A-Z]\w*[a-z]", last) and not callee.via_instance:
            return just(Upstream(callee.symbol, instance=True))
    elif isinstance(callee, LocalClass):
        local, bases, alone = upstream_bases(callee)
        if alone and not any({"__init__", "__new__"} & cls.members for cls in local):
            inherited = {
                k: at for k, at in site.keywords.items() if not any(k in cls.members for cls in local)
            }
            for taken, base in bases:
                _record_call(state, base, both(guard, taken), _Site(site.node, [], inherited, True, None))
        return just(LocalInstance(callee))
    elif isinstance(callee, Helper) and state.inlining < _DEEPEST_INLINING:
        names = [argument.arg for argument in callee.arguments.args]
        bound: dict[str, Value] = {a.arg: () for a in ast.walk(callee.arguments) if isinstance(a, ast.arg)}
        scope = callee.scope.new_child(bound | dict(zip(names, site.arguments, strict=False)))
        return callee.result(scope, state.inlining + 1)
    return just(callee) if isinstance(callee, Flag) else ()


def _record_call(state: State, callee: Upstream, guard: Guard, site: _Site) -> None:
    symbol, bound = callee.symbol, callee.via_instance
    if symbol.endswith(".__init__") and bound:
        symbol, bound = symbol.removesuffix(".__init__"), False
    # Only a method can tell the two apart, and one form for the rest keeps the pins few.
    on_instance = bound or not symbol.rpartition(".")[0].rpartition(".")[2].lstrip("_")[:1].isupper()
    guard = both(guard, present(symbol))
    for name, at in site.keywords.items():
        state.record(Keyword(symbol, on_instance=on_instance, keyword=name), "call", at, guard)
    names = tuple(sorted(site.keywords))
    shape = Call(
        symbol, on_instance=on_instance, positional=len(site.arguments), keywords=names, spread=site.spread
    )
    state.record(shape, "call", site.node, guard)
    if site.unpacked:
        state.record(Returns(symbol, count=site.unpacked), "call", site.node, guard, raises="ValueError")


def _version_method(version: VersionOf, name: str, argument: Thing | None) -> Value:
    given = argument.value if isinstance(argument, Constant) else None
    if version != VersionOf(version.module) or not isinstance(given, str | tuple):
        return ()
    if name == "startswith":
        prefixes = given if isinstance(given, tuple) else [given]
        return just(Flag(either(*(VersionTest(version.module, name, str(text)) for text in prefixes))))
    if name == "split" and given == ".":
        return just(version)
    return just(replace(version, form="split")) if name in ("split", "partition") and given != "." else ()


def _version_of(state: State, name: str, site: _Site) -> Value:
    text = text_of(site.arguments[0]) if len(site.arguments) == 1 else None
    is_lookup = "version" in name.lower() or name == "get_distribution"
    module = (text or "").replace("-", "_")
    return just(VersionOf(module)) if is_lookup and module in state.modules else ()


def _introspection(expressions: "Expressions", name: str, origin: str, site: _Site) -> Value:
    state, (first, second, *_) = expressions.state, [*site.arguments, (), ()]
    subject, text, attribute = only(first), text_of(first), text_of(second)
    tracked = (
        text if text and re.fullmatch(r"[\w.]+", text) and text.partition(".")[0] in state.modules else None
    )
    if name == "super" and state.cls:
        return just(LocalInstance(state.cls, is_super=True))
    if name == "dict":
        return just(Keywords(tuple(site.keywords)))
    if name == "map" and isinstance(only(second), VersionOf):
        return second
    if origin in ("functools.partial", "dataclasses.replace") and isinstance(subject, Upstream):
        if subject.instance == (name == "replace") and not subject.is_args:
            _record_call(state, subject, True, _Site(site.node, [], site.keywords, True, None))
        return ()
    if name in ("hasattr", "getattr") and attribute and attribute.isidentifier():
        if name == "getattr" and len(site.arguments) == 2:
            return expressions.attribute(first, attribute, site.node)
        return _probe(expressions.attribute(first, attribute, site.node, None), name, site)
    if name in ("setattr", "object", "patch") and not any(
        syntax.keyword(site.node, k) for k in ("create", "raising")
    ):
        if tracked and "." in tracked:
            state.record(Exists(tracked), "monkeypatch", site.node)
        elif attribute and attribute.isidentifier():
            expressions.attribute(first, attribute, site.node, "monkeypatch")
    elif name == "import_module" and tracked:
        state.record(Importable(tracked), "import", site.node)
        return just(Upstream(tracked))
    elif name == "find_spec" and tracked and "." in tracked:
        return just(Flag(Importable(tracked)))
    elif isinstance(subject, Upstream) and name in (
        "getsource",
        "signature",
        "fields",
        "dir",
        "vars",
        "getfullargspec",
    ):
        if name == "getsource":
            return just(SourceOf(subject.symbol))
        return just(NamesOf(subject.symbol, parameters=name in ("signature", "getfullargspec")))
    elif isinstance(subject, SourceOf) and name == "dedent":
        return just(replace(subject, dedented=True))
    elif origin.startswith("re."):
        return anchors.regex_function(state, name, site.arguments, site.node)
    return first if name in _KEEP_THEIR_ARGUMENT and first else _version_of(state, name, site)


def _probe(target: Value, name: str, site: _Site) -> Value:
    """`hasattr`, or `getattr` with a default."""
    found = next((thing for _, thing in target if isinstance(thing, Upstream)), None)
    if found is None:
        return target if name == "getattr" else ()
    exists = Exists(found.symbol) if len(target) == 1 else Unreadable(found.symbol.partition(".")[0])
    if name == "hasattr":
        return just(Flag(exists))
    return union([(exists, target), (negate(exists), site.arguments[2] if site.arguments[2:] else ())])
