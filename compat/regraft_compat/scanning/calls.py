"""Calls in a project: of upstream code, of the project's own helpers, and of Python's introspection."""

import ast
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from regraft_compat.claims.names import Anchor, Call, Exists, Importable, Keyword, Returns
from regraft_compat.scanning import conditions
from regraft_compat.scanning.guards import Guard, Unreadable, both, negate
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
    SourceOf,
    Thing,
    Upstream,
    Value,
    VersionOf,
    just,
    only,
    text_of,
    union,
)
from regraft_compat.symbols import syntax

if TYPE_CHECKING:
    from regraft_compat.scanning.expressions import Expressions

_KEEP_THEIR_ARGUMENT = (
    "parse",
    "Version",
    "LooseVersion",
    "str",
    "int",
    "tuple",
    "list",
    "set",
    "frozenset",
    "unwrap",
)
_TEXT_SEARCHES = ("replace", "index", "find", "rfind", "split", "partition", "rpartition")
_REGEX_SOURCE_ARGUMENT = {"sub": 2, "subn": 2, "search": 1, "findall": 1, "finditer": 1}
_DEEPEST_INLINING = 3


@dataclass
class _Site:
    node: ast.Call
    arguments: list[Value]  # the positional ones, up to the first `*`
    keywords: dict[str, ast.AST]
    spread: bool
    unpacked: int | None


def evaluate(expressions: "Expressions", node: ast.Call, unpacked: int | None) -> Value:
    state, name = expressions.state, syntax.last_name(node)
    if isinstance(node.func, ast.Attribute):
        owner = expressions.value(node.func.value)
        callee = expressions.attribute(owner, name, node.func)
    else:
        owner, callee = (), expressions.value(node.func)
    site = _read_site(expressions, node, unpacked)
    guard = conditions.version_helper(name, site.arguments, state.modules)
    if guard is not None and not isinstance(only(callee), Helper):
        return just(Flag(guard))
    if any(isinstance(thing, Upstream | LocalClass | Helper | Flag) for _, thing in callee):
        result = union((taken, _call(expressions, thing, taken, site)) for taken, thing in callee)
        return result or (() if guard is None else just(Flag(guard))) or _version_of(state, name, site)
    if isinstance(subject := only(owner), SourceOf | VersionOf | NamesOf):
        return _method(state, subject, name, site)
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
        if isinstance(table := only(held), Keywords):
            site.keywords |= dict.fromkeys(table.names, given)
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
        with state.changed(scope=scope, inlining=state.inlining + 1):
            value = expressions.value(callee.returned)
        return value if isinstance(only(value), Flag | VersionOf) else ()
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


def _method(state: State, subject: SourceOf | VersionOf | NamesOf, name: str, site: _Site) -> Value:
    text = text_of(site.arguments[0]) if site.arguments else None
    if isinstance(subject, VersionOf) and name == "startswith":
        series = (text or "").rstrip(".")
        leading = VersionOf(subject.module, series.count(".") + 1)
        return just(Flag(conditions.compare_version(leading, "==", Constant(series))))
    if not isinstance(subject, SourceOf):
        return just(subject) if name in ("keys", "split") else ()
    if name in _TEXT_SEARCHES and text and text.strip():
        _record_anchor(state, subject, Anchor(subject.symbol, text=text, dedented=subject.dedented), site)
    return just(replace(subject, edited=True)) if name in ("replace", "strip", "lstrip", "rstrip") else ()


def _record_anchor(state: State, source: SourceOf, anchor: Anchor, site: _Site) -> None:
    state.record(anchor, "edited-anchor" if source.edited else "anchor", site.node, present(source.symbol))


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
    if name == "dict" and site.keywords:
        return just(Keywords(tuple(site.keywords)))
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
    elif origin.startswith("re.") and name in _REGEX_SOURCE_ARGUMENT:
        return _regex_search(state, name, site)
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


def _regex_search(state: State, name: str, site: _Site) -> Value:
    place = _REGEX_SOURCE_ARGUMENT[name]
    source = only(site.arguments[place]) if len(site.arguments) > place else None
    if not isinstance(source, SourceOf):
        return ()
    given = conditions.words_in(
        ast.Tuple([*site.node.args[place + 1 :], *(k.value for k in site.node.keywords)])
    )
    letters = {
        "S": "s",
        "DOTALL": "s",
        "M": "m",
        "MULTILINE": "m",
        "I": "i",
        "IGNORECASE": "i",
        "X": "x",
        "VERBOSE": "x",
    }
    flags = "".join(sorted({letters[word] for word in given & letters.keys()}))
    if (pattern := text_of(site.arguments[0])) and given <= {"re", *letters}:
        pattern = f"(?{flags}){pattern}" if flags else pattern
        try:
            re.compile(pattern)
        except re.error:
            return ()
        _record_anchor(state, source, Anchor(source.symbol, regex=pattern, dedented=source.dedented), site)
    return just(replace(source, edited=True)) if name == "sub" else ()
