"""Calls in a project: of upstream code, of the project's own code, and of the methods of known values."""

import ast
from dataclasses import replace

from regraft_compat.claims.containers import Container
from regraft_compat.scanning import (
    anchors,
    attributes,
    conditions,
    containers,
    following,
    introspection,
    rewriters,
    upstream_calls,
    version_checks,
)
from regraft_compat.scanning.guards import Guard, VersionTest, both, either
from regraft_compat.scanning.sites import CallSite, Reader
from regraft_compat.scanning.state import State, present, upstream_bases
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    Imported,
    Items,
    LocalClass,
    LocalFunction,
    LocalInstance,
    NamesOf,
    Pattern,
    SourceOf,
    Switched,
    Table,
    Thing,
    Upstream,
    Value,
    VersionOf,
    computed_from,
    is_object,
    just,
    only,
    text_of,
    things,
    union,
)
from regraft_compat.symbols import syntax

_CONTAINER_METHODS = ("append", "extend", "insert", "add", "keys", "items", "values", "setdefault")
_TYPE_TESTS = ("isinstance", "hasattr", "getattr", "is_tensor", "type")


def evaluate(expressions: Reader, node: ast.Call, unpacked: int | None, decorates: bool = False) -> Value:
    state, name, func = expressions.state, syntax.last_name(node), node.func
    if isinstance(func, ast.Attribute):
        owner = expressions.peek(func.value)
        callee = attributes.read(state, owner, name, func)
    else:
        owner, callee = (), expressions.peek(func, runs=True)
    _forget_if_tested(state, name, node)
    site = _read_site(expressions, node)
    site.unpacked, site.decorates = unpacked, decorates
    if isinstance(func, ast.Attribute):
        if not things(owner, Upstream):
            state.mention(name, runs=True)
        if isinstance(func.value, ast.Name) and things(owner, Table):
            state.scope[func.value.id] = containers.after_method(owner, name, site.arguments, site.values)
    for argument in site.arguments:
        if containers.functions_in(argument):
            rewriters.register(state, [*syntax.strings_in(func), *map(text_of, site.arguments)], argument)
    if name in version_checks.CHECKS and (text := text_of([*site.arguments, *site.values.values(), ()][0])):
        needed = version_checks.CHECKS[name].format(text)
        state.require(version_checks.required_by(needed, state.modules, state.locate(node)))
    if name in _CONTAINER_METHODS and isinstance(held := only(owner), Upstream) and not held.instance:
        state.record(
            Container(held.symbol, method=name), "member", node, both(owner[0][0], present(held.symbol))
        )
    if name == "generate":
        given = (
            site.arguments[0] if site.arguments else site.values.get("input_ids", site.values.get("inputs"))
        )
        upstream_calls.use_as(state, given or (), False, state.locate(node))
    return _result(expressions, name, owner, callee, site) or computed_from([owner, *site.arguments])


def _forget_if_tested(state: State, name: str, node: ast.Call) -> None:
    """Code that asks for the type of an object allows for another."""
    variable = syntax.dotted(node.args[0]) if node.args else ""
    for _, thing in state.scope.get(variable, ()) if name in _TYPE_TESTS else ():
        if isinstance(thing, Switched) or (name == "isinstance" and is_object(thing)):
            state.scope[variable] = ()


def _result(expressions: Reader, name: str, owner: Value, callee: Value, site: CallSite) -> Value:
    state = expressions.state
    guard = conditions.version_helper(name, site.arguments, state.modules)
    if guard is not None and not isinstance(only(callee), LocalFunction):
        return just(Flag(guard))
    if any(isinstance(thing, Upstream | LocalClass | LocalFunction | Flag) for _, thing in callee):
        result = union((taken, call(state, thing, taken, site)) for taken, thing in callee)
        return (
            result
            or (() if guard is None else just(Flag(guard)))
            or introspection.version_of(state, name, site)
        )
    subject, first = only(owner), only(site.arguments[0]) if site.arguments else None
    if things(owner, SourceOf):
        return anchors.text_method(state, owner, name, site)
    if isinstance(subject, VersionOf):
        return _version_method(subject, name, first)
    if isinstance(subject, NamesOf):
        return (
            owner if name == "keys" else introspection.entry_of(state, subject, site) if name == "get" else ()
        )
    if isinstance(subject, Pattern):
        return anchors.search(state, subject, name, site.arguments, site)
    if isinstance(subject, Items | Table):
        return containers.method(subject, name, site.arguments)
    if isinstance(subject, Switched):
        return owner if name == "to" else ()
    if name == "contains" and isinstance(first, VersionOf):
        return just(Flag(conditions.version_in(first, subject)))
    if name in ("strip", "lstrip", "rstrip") and isinstance(subject, Constant) and text_of(owner):
        return () if site.arguments else just(Constant(getattr(subject.value, name)(), subject.where))
    origin = imported.dotted if isinstance(imported := only(callee), Imported) else ""
    return introspection.evaluate(expressions, origin.rpartition(".")[2] or name, origin, site)


def _read_site(expressions: Reader, node: ast.Call) -> CallSite:
    state, site = expressions.state, CallSite(node)
    for argument in node.args:
        value = expressions.value(argument.value if isinstance(argument, ast.Starred) else argument)
        if not isinstance(argument, ast.Starred):
            site.arguments += [] if site.spread else [value]
        elif isinstance(only(value), Items | Constant) and (state.unrolling or _are_objects(value)):
            site.arguments += [] if site.spread else containers.items_of(value) or ()
            site.spread = True
        else:
            site.spread = True
    for given in node.keywords:
        if given.arg:
            site.values[given.arg] = expressions.value(given.value)
            site.keywords[given.arg] = state.locate(given)
            continue
        site.spread = True
        held = expressions.peek(given.value) or following.table_from(state, given.value)
        upstream_calls.use_as(state, held, True, state.locate(given))
        for name, value in containers.keywords_in(held).items():
            site.values[name] = value
            site.keywords[name] = things(held, Table)[0].places.get(name) or state.locate(given)
    return site


def _are_objects(value: Value) -> bool:
    """As in `main(*parser.parse_args_and_config())`. Any other list may have changed its length."""
    items = map(only, listed.values) if isinstance(listed := only(value), Items) else ()
    return any(isinstance(item, Upstream) and item.instance for item in items)


def call(state: State, callee: Thing, guard: Guard, site: CallSite) -> Value:
    if isinstance(callee, Upstream) and not callee.instance:
        upstream_calls.record_call(state, callee, guard, site)
        return upstream_calls.result_of(callee, site)
    if isinstance(callee, LocalFunction):
        declared = tuple(each for each in callee.result if is_object(each[1]))
        return following.call(state, callee, guard, site) or declared
    if isinstance(callee, LocalClass):
        _construct(state, callee, guard, site)
        return just(LocalInstance(callee))
    return just(callee) if isinstance(callee, Flag) else ()


def _construct(state: State, cls: LocalClass, guard: Guard, site: CallSite) -> None:
    local, bases, alone = upstream_bases(cls)
    own = next((each for each in local if {"__init__", "__new__"} & each.members), None)
    if own and isinstance(constructor := only(own.known.get("__init__", ())), LocalFunction):
        following.call(state, replace(constructor, this=just(LocalInstance(own))), guard, site)
    elif alone and not own:
        inherited = site.only_keywords(frozenset(name for each in local for name in each.members))
        for taken, base in bases:
            upstream_calls.record_call(state, base, both(guard, taken), inherited)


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
