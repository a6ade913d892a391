"""Calls of Python's own functions: those that look at a module, patch it, or read its source."""

import ast
import re
import textwrap
from dataclasses import replace

from regraft_compat.claims.names import Exists, Importable, Keyword
from regraft_compat.scanning import anchors, attributes, conditions, containers, upstream_calls
from regraft_compat.scanning.guards import Guard, Unreadable, both, either, negate
from regraft_compat.scanning.sites import CallSite, Reader
from regraft_compat.scanning.state import State, has_attribute
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    LocalInstance,
    NamesOf,
    SourceOf,
    Upstream,
    Value,
    VersionOf,
    just,
    only,
    text_of,
    things,
    union,
)
from regraft_compat.symbols import syntax

_KEEP_THEIR_ARGUMENT = {"parse", "parse_version", "Version", "LooseVersion", "SpecifierSet", "unwrap"}
_KEEP_THEIR_ARGUMENT |= {"str", "int", "tuple", "list", "set", "frozenset"}
_LIST_NAMES = ("signature", "getfullargspec", "fields", "dir", "vars")
_NONE = just(Constant(None))


def evaluate(expressions: Reader, name: str, origin: str, site: CallSite) -> Value:
    state, (first, second, *_) = expressions.state, [*site.arguments, (), ()]
    subject, text, attribute = only(first), text_of(first), text_of(second)
    is_tracked = text and re.fullmatch(r"[\w.]+", text) and text.partition(".")[0] in state.modules
    tracked = text if is_tracked else None
    if name == "super" and state.cls:
        # `super(Base, self)` starts the search after another class.
        return (
            just(LocalInstance(state.cls, is_super=True))
            if subject is state.cls or not site.node.args
            else ()
        )
    if name == "dict":
        return just(containers.table_of((containers.keywords_in(first) | site.values).items()))
    if name == "map" and isinstance(only(second), VersionOf):
        return second
    if origin in ("functools.partial", "dataclasses.replace") and isinstance(subject, Upstream):
        if subject.instance == (name == "replace") and not subject.is_args:
            upstream_calls.record_call(state, subject, True, site.only_keywords())
        return first if subject.instance else ()
    if name in ("hasattr", "getattr", "getattr_static") and attribute and attribute.isidentifier():
        if name != "hasattr" and len(site.arguments) == 2:
            return attributes.read(state, first, attribute, site.node)
        return _probe(state, attributes.read(state, first, attribute, site.node, None), name, site)
    if name in ("setattr", "object", "patch") and not {"create", "raising"} & site.keywords.keys():
        if tracked and "." in tracked:
            state.record(Exists(tracked), "monkeypatch", site.node)
        elif attribute and attribute.isidentifier():
            attributes.read(state, first, attribute, site.node, "monkeypatch")
    elif name == "import_module" and tracked:
        state.record(Importable(tracked), "import", site.node)
        return just(Upstream(tracked))
    elif name == "find_spec" and tracked and "." in tracked:
        return just(Flag(Importable(tracked)))
    elif name in ("exec", "eval") and text and isinstance(site.node.func, ast.Name):
        return _run_text(expressions, text, site)
    elif name == "getsource":
        state.program.reads_source = True
        state.has_source |= bool(things(first, Upstream))
        return tuple((guard, SourceOf(each.symbol)) for guard, each in first if isinstance(each, Upstream))
    elif name in _LIST_NAMES and isinstance(subject, Upstream):
        return just(NamesOf(subject.symbol, parameters=name in _LIST_NAMES[:2]))
    elif name in ("dedent", "indent"):
        return _reindented(first, name)
    elif origin.startswith("re."):
        return anchors.regex_function(state, name, site)
    elif name in ("callable", "bool", "isclass") and (guard := conditions.truth(first)) is not None:
        return just(Flag(guard))
    elif name in ("all", "any") and (tests := [*map(conditions.truth, containers.items_of(first) or ())]):
        guard = both(*tests) if name == "all" else either(*tests)
        return () if guard is None else just(Flag(guard))
    if name in _KEEP_THEIR_ARGUMENT and first:
        return first
    return containers.builtin(name, site.arguments) or version_of(state, name, site)


def version_of(state: State, name: str, site: CallSite) -> Value:
    text = text_of(site.arguments[0]) if len(site.arguments) == 1 else None
    is_lookup = "version" in name.lower() or name == "get_distribution"
    module = (text or "").replace("-", "_")
    return just(VersionOf(module)) if is_lookup and module in state.modules else ()


def entry_of(state: State, names: NamesOf, site: CallSite) -> Value:
    """`__dict__.get(name)`, and the same of a signature's parameters."""
    name = text_of(site.arguments[0]) if site.arguments else None
    if not name or not name.isidentifier():
        return ()
    if names.parameters:
        return just(Flag(Keyword(names.symbol, keyword=name, named=True)))
    symbol = f"{names.symbol}.{name}"
    state.probed.add(symbol)
    return _either(Exists(symbol), just(Upstream(symbol)), site.arguments[1] if site.arguments[1:] else _NONE)


def _probe(state: State, target: Value, name: str, site: CallSite) -> Value:
    """`hasattr`, or `getattr` with a default."""
    found = next(iter(things(target, Upstream)), None)
    if found is None:
        return () if name == "hasattr" else target
    state.probed.add(found.symbol)
    exists = has_attribute(found) if len(target) == 1 else Unreadable(found.symbol.partition(".")[0])
    return just(Flag(exists)) if name == "hasattr" else _either(exists, target, site.arguments[-1])


def _either(exists: Guard, found: Value, default: Value) -> Value:
    return union([(exists, found), (negate(exists), default)])


def _reindented(text: Value, how: str) -> Value:
    if how == "indent":
        return anchors.edited(text)
    if isinstance(constant := only(text), Constant) and isinstance(constant.value, str):
        return just(Constant(textwrap.dedent(constant.value), constant.where))
    return tuple((guard, replace(each, dedented=True)) for guard, each in text if isinstance(each, SourceOf))


def _run_text(expressions: Reader, text: str, site: CallSite) -> Value:
    state = expressions.state
    try:
        tree = syntax.parse(text)
    except syntax.UNPARSABLE:
        return ()
    for node in ast.walk(tree):
        ast.copy_location(node, site.node)
    if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr):
        return expressions.value(tree.body[0].value)
    if expressions.run and state.program.may_go_on(not state.is_indirect):
        with state.changed(scope=state.scope.new_child(), unrolling=True):
            expressions.run(tree.body)
    return ()
