"""Find an anchor in a syntax tree. Comments, wrapping, quotes and keyword order do not matter."""

import ast
import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

WILDCARD = re.compile(r"\$(\*?)(\w+)")
_ONE, _REST = "__regraft_one_", "__regraft_rest_"
_COSMETIC = {"ctx", "kind", "type_comment"}

Captures = dict[str, Any]  # a node for `$name`, a list of arguments for `$*name`


@dataclass(frozen=True)
class Match:
    nodes: Sequence[Any]  # one expression, or consecutive statements
    captures: Captures


@cache
def parse_anchor(anchor: str) -> Sequence[ast.AST]:
    text = WILDCARD.sub(lambda m: f"**{_REST}{m[2]}" if m[1] else f"{_ONE}{m[2]}", anchor)
    body = ast.parse(text.strip()).body
    if not body:
        raise ValueError("an anchor cannot be empty")
    return [body[0].value] if len(body) == 1 and isinstance(body[0], ast.Expr) else body


def find(anchor: str, function: ast.AST) -> list[Match]:
    """Matches inside the function's body, in source order. Of two that overlap, the first counts."""
    pattern = parse_anchor(anchor)
    matches: list[Match] = []
    end = (0, 0)
    for nodes in _candidates(pattern, function):
        captures: Captures = {}
        if (nodes[0].lineno, nodes[0].col_offset) >= end and _same(pattern, nodes, captures):
            matches.append(Match(nodes, captures))
            end = (nodes[-1].end_lineno, nodes[-1].end_col_offset)
    return matches


def nearest(anchor: str, function: ast.AST) -> Sequence[ast.stmt | ast.expr] | None:
    """The nodes that read most like the anchor."""
    wanted = _words(WILDCARD.sub("", anchor))

    def likeness(nodes: Sequence[ast.AST]) -> float:
        found = _words(" ".join(map(ast.unparse, nodes)))
        return difflib.SequenceMatcher(None, wanted, found, autojunk=False).ratio()

    pattern = parse_anchor(anchor)
    candidates = _candidates(pattern, function)
    same_kind = [nodes for nodes in candidates if type(nodes[0]) is type(pattern[0])]
    return max(same_kind or candidates, key=likeness, default=None)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+|\S", text)


def _candidates(pattern: Sequence[ast.AST], function: Any) -> list[list[Any]]:
    if isinstance(pattern[0], ast.expr):
        runs: list[list[Any]] = [[node] for part in function.body for node in _expressions(part)]
    else:
        size = len(pattern)
        runs = [block[i : i + size] for block in _blocks(function) for i in range(len(block) - size + 1)]
    return sorted(runs, key=lambda nodes: (nodes[0].lineno, nodes[0].col_offset))


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        yield node
    if not isinstance(node, ast.JoinedStr):  # before Python 3.12, positions in f-strings are wrong
        for child in ast.iter_child_nodes(node):
            yield from _expressions(child)


def _blocks(function: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(function):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list) and not _is_elif(node, block):
                yield block


def _is_elif(parent: ast.AST, block: list[ast.stmt]) -> bool:
    """An `elif` parses as an `if` statement, but no other statement can take its place."""
    return isinstance(parent, ast.If) and bool(block) and block[0].col_offset == parent.col_offset


def _same(pattern: Any, node: Any, captures: Captures) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id.startswith(_ONE):
        is_value = isinstance(node, ast.expr) and not isinstance(node, ast.Starred)
        return is_value and _capture(pattern.id.removeprefix(_ONE), node, captures)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, ast.Call):
        return _same(pattern.func, node.func, captures) and _same_arguments(pattern, node, captures)
    if isinstance(pattern, ast.AST):
        fields = (field for field in pattern._fields if field not in _COSMETIC)
        return all(_same(getattr(pattern, f, None), getattr(node, f, None), captures) for f in fields)
    if isinstance(pattern, list):
        pairs = zip(pattern, node, strict=False)
        return len(pattern) == len(node) and all(_same(p, n, captures) for p, n in pairs)
    return bool(pattern == node)


def _same_arguments(pattern: ast.Call, call: ast.Call, captures: Captures) -> bool:
    if not _same(pattern.args, call.args[: len(pattern.args)], captures):
        return False
    keywords, rest_name = list(call.keywords), None
    for wanted in pattern.keywords:
        if isinstance(wanted.value, ast.Name) and wanted.value.id.startswith(_REST):
            rest_name = wanted.value.id.removeprefix(_REST)
            continue
        found = next((keyword for keyword in keywords if keyword.arg == wanted.arg), None)
        if found is None or not _same(wanted.value, found.value, captures):
            return False
        keywords.remove(found)
    rest = [*call.args[len(pattern.args) :], *keywords]
    return _capture(rest_name, rest, captures) if rest_name else not rest


def _capture(name: str, value: object, captures: Captures) -> bool:
    if name == "_":
        return True
    if name in captures:
        return _same(captures[name], value, {})
    captures[name] = value
    return True
