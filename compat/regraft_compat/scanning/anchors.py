"""Searches that a project makes in upstream's source text."""

import ast
import re
from dataclasses import replace

from regraft_compat.claims.loose_anchors import LooseAnchor
from regraft_compat.claims.names import Anchor
from regraft_compat.scanning.conditions import words_in
from regraft_compat.scanning.guards import Guard, Named, atoms, both, either, negate
from regraft_compat.scanning.sites import CallSite
from regraft_compat.scanning.state import State, present
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    Items,
    Location,
    Pattern,
    Role,
    SourceOf,
    Value,
    just,
    only,
    things,
)

_NEED_A_MATCH = ("replace", "index", "rindex", "split", "rsplit", "partition", "rpartition", "sub", "subn")
_TEXT_TESTS = ("find", "rfind", "count")
_KEEP_THE_TEXT = ("replace", "strip", "lstrip", "rstrip", "expandtabs", "removeprefix", "removesuffix")
_SOURCE_ARGUMENT = {"sub": 1, "subn": 1, "search": 0, "findall": 0, "finditer": 0}  # after the pattern
_FLAGS = {"DOTALL": "s", "MULTILINE": "m", "IGNORECASE": "i", "VERBOSE": "x"}
_FLAGS |= {letter.upper(): letter for letter in _FLAGS.values()}


def text_method(state: State, text: Value, name: str, site: CallSite) -> Value:
    if name in _NEED_A_MATCH + _TEXT_TESTS and site.arguments:
        for guard, needle in site.arguments[0]:
            if isinstance(needle, Constant):
                _record(state, text, needle, name in _NEED_A_MATCH, site.node, guard)
    return edited(text) if name in _KEEP_THE_TEXT else ()


def regex_function(state: State, name: str, site: CallSite) -> Value:
    """A function of `re`."""
    regex, node = only(site.arguments[0] if site.arguments else site.values.get("pattern", ())), site.node
    if isinstance(regex, Pattern):
        return search(state, regex, name, site.arguments[1:], site)
    if not isinstance(regex, Constant) or not isinstance(regex.value, str):
        return search(state, None, name, site.arguments[1:], site)
    if name == "escape":
        return just(Constant(re.escape(regex.value), regex.where))
    flag_place = {"compile": 1, "sub": 4, "subn": 4}.get(name, 2)
    options = [*node.args[flag_place:], *(given.value for given in node.keywords if given.arg == "flags")]
    words = words_in(ast.Tuple(options)) - {"re"}
    flags = "".join(sorted({_FLAGS.get(word, "") for word in words}))
    pattern = Pattern(f"(?{flags}){regex.value}" if flags else regex.value, regex.where)
    known = pattern if words <= _FLAGS.keys() else None
    if name == "compile":
        return just(known) if known else ()
    return search(state, known, name, site.arguments[1:], site)


def search(state: State, pattern: Pattern | None, name: str, arguments: list[Value], site: CallSite) -> Value:
    place = _SOURCE_ARGUMENT.get(name, len(arguments))
    text = arguments[place] if place < len(arguments) else site.values.get("string", ())
    found = _record(state, text, pattern, name in _NEED_A_MATCH, site.node) if pattern else None
    if name in ("sub", "subn"):
        return edited(text) if name == "sub" else just(Items([edited(text), ()]))
    return just(Flag(found)) if found and name != "finditer" else ()


def comparison(state: State, left: Value, operator: ast.cmpop, right: Value, node: ast.AST) -> Guard:
    """`text in source`, or a rewriter's test of which function it has been given."""
    guard: Guard = None
    constant = only(right)
    if isinstance(operator, ast.In | ast.NotIn) and isinstance(needle := only(left), Constant):
        for source in things(right, SourceOf):
            guard = _claim(state, source, needle)
            if isinstance(guard, LooseAnchor):
                _record(state, right, needle, False, node)
                return None
    elif any(source.place for source in things(left, SourceOf)) and isinstance(constant, Constant):
        names = constant.value if isinstance(constant.value, tuple) else [constant.value]
        if all(isinstance(name, str) and name.isidentifier() for name in names):
            guard = either(*map(Named, names))
    return negate(guard) if isinstance(operator, ast.NotIn | ast.NotEq) else guard


def edited(text: Value) -> Value:
    return tuple(dict.fromkeys((g, replace(s, edited=True)) for g, s in text if isinstance(s, SourceOf)))


def record_test(state: State, test: Guard, node: ast.If | ast.Assert) -> bool:
    """Whether this is code that looks for an anchor and fails without it."""
    if isinstance(node, ast.Assert) or (node.orelse and isinstance(node.orelse[-1], ast.Raise)):
        needed = test
    elif isinstance(node.body[-1], ast.Raise):
        needed = negate(test)
    else:
        for anchor in atoms(test) if not node.orelse else ():
            if isinstance(anchor, Anchor):
                state.record(anchor, "tested-anchor", _place(state, anchor, node), present(anchor.symbol))
        return False
    return require(state, needed, node)


def require(state: State, found: Guard, node: ast.AST) -> bool:
    if isinstance(found, Anchor):
        role: Role = "edited-anchor" if state.is_indirect else "anchor"
        state.record(found, role, _place(state, found, node), present(found.symbol))
    return isinstance(found, Anchor)


def _claim(state: State, source: SourceOf, needle: Constant | Pattern) -> Anchor | LooseAnchor | None:
    text = needle.value if isinstance(needle, Constant) and isinstance(needle.value, str) else ""
    regex = needle.regex if isinstance(needle, Pattern) else ""
    try:
        re.compile(regex)
    except re.error:
        return None
    if not (text.strip() or regex):
        return None
    claim: Anchor | LooseAnchor = Anchor(source.symbol, text=text, regex=regex, dedented=source.dedented)
    if source.place:
        claim = LooseAnchor("", place=source.place, text=text, regex=regex)
    if needle.where:
        state.written[claim] = needle.where
    return claim


def _place(state: State, claim: Anchor | LooseAnchor, node: ast.AST) -> ast.AST | Location:
    """Inside a helper or a loop, the place to show is where the anchor is written."""
    return state.written.get(claim, node) if state.is_indirect else node


def _record(
    state: State, text: Value, needle: Constant | Pattern, is_needed: bool, node: ast.AST, guard: Guard = True
) -> Anchor | None:
    claim = None
    for taken, source in text:
        if isinstance(source, SourceOf) and (claim := _claim(state, source, needle)):
            role: Role = "edited-anchor" if source.edited or state.is_indirect else "anchor"
            role = "tested-anchor" if not is_needed else "loose-anchor" if source.place else role
            # A rewriter's variable is its source in every branch.
            when = both(bool(source.place) or taken, guard, present(source.symbol))
            state.record(claim, role, _place(state, claim, node), when)
    return claim if isinstance(claim, Anchor) else None
