"""Searches that a project makes in upstream's source text."""

import ast
import re
from dataclasses import replace

from regraft_compat.claims.names import Anchor
from regraft_compat.scanning.conditions import words_in
from regraft_compat.scanning.guards import Guard, negate
from regraft_compat.scanning.state import State, present
from regraft_compat.scanning.values import Pattern, SourceOf, Value, just, only, text_of

_TEXT_SEARCHES = ("replace", "index", "find", "rfind", "split", "partition", "rpartition", "count")
_SOURCE_ARGUMENT = {"sub": 1, "subn": 1, "search": 0, "findall": 0, "finditer": 0}  # after the pattern
_FLAGS = {"DOTALL": "s", "MULTILINE": "m", "IGNORECASE": "i", "VERBOSE": "x"}
_FLAGS |= {letter.upper(): letter for letter in _FLAGS.values()}


def text_method(state: State, source: SourceOf, name: str, arguments: list[Value], node: ast.Call) -> Value:
    text = text_of(arguments[0]) if arguments else None
    if name in _TEXT_SEARCHES and text and text.strip():
        _record(state, source, Anchor(source.symbol, text=text, dedented=source.dedented), node)
    return just(replace(source, edited=True)) if name in ("replace", "strip", "lstrip", "rstrip") else ()


def regex_function(state: State, name: str, arguments: list[Value], node: ast.Call) -> Value:
    """A function of `re`."""
    regex = text_of(arguments[0]) if arguments else None
    options = node.args[_SOURCE_ARGUMENT.get(name, -1) + 2 :]
    given = words_in(ast.Tuple([*options, *(keyword.value for keyword in node.keywords)]))
    if not regex or not given <= {"re", *_FLAGS}:
        return ()
    flags = "".join(sorted({_FLAGS[word] for word in given - {"re"}}))
    pattern = Pattern(f"(?{flags}){regex}" if flags else regex)
    return just(pattern) if name == "compile" else search(state, pattern, name, arguments[1:], node)


def search(state: State, pattern: Pattern, name: str, arguments: list[Value], node: ast.Call) -> Value:
    place = _SOURCE_ARGUMENT.get(name, len(arguments))
    source = only(arguments[place]) if place < len(arguments) else None
    if not isinstance(source, SourceOf):
        return ()
    try:
        re.compile(pattern.regex)
    except re.error:
        return ()
    _record(state, source, Anchor(source.symbol, regex=pattern.regex, dedented=source.dedented), node)
    return just(replace(source, edited=True)) if name == "sub" else ()


def record_test(state: State, test: Guard, node: ast.If | ast.Assert) -> bool:
    """Whether this is code that looks for an anchor and has no other way to go."""
    if isinstance(node, ast.If):
        if node.orelse and not isinstance(node.orelse[-1], ast.Raise):
            return False
        if not node.orelse and isinstance(node.body[-1], ast.Raise | ast.Return):
            test = negate(test)
    if isinstance(test, Anchor):
        state.record(test, "anchor", node, present(test.symbol))
    return isinstance(test, Anchor)


def _record(state: State, source: SourceOf, anchor: Anchor, node: ast.Call) -> None:
    state.record(anchor, "edited-anchor" if source.edited else "anchor", node, present(source.symbol))
