"""The strings that a module tells apart, for each name that holds one."""

import ast
from collections import defaultdict
from typing import TypedDict

from regraft_compat.symbols import syntax
from regraft_compat.symbols.definitions import deprecation_in
from regraft_compat.symbols.syntax import dotted, last_name

_LONGEST_WORD = 60


class Choices(TypedDict):
    words: list[str]  # every short string in the module
    values: dict[str, list[str]]  # that a name is compared with, or annotated with
    lists: dict[str, list[str]]  # dotted names of the enums, aliases and tables that it is checked against
    tested: dict[str, list[str]]  # the same of those that it is merely looked for in
    closed: list[str]  # names for which any other value is refused, or is against their annotation
    deprecated: dict[str, dict[str, str]]  # the warning that each such value brings


def read_choices(text: str) -> Choices:
    words: set[str] = set()
    values: dict[str, set[str]] = defaultdict(set)
    lists: dict[str, set[str]] = defaultdict(set)
    deprecated: dict[str, dict[str, str]] = defaultdict(dict)
    tested: dict[str, set[str]] = defaultdict(set)
    closed: set[str] = set()
    for node in ast.walk(syntax.parse(text)):
        if isinstance(node, ast.If | ast.Assert):
            closed.update(_refused_otherwise(node))
        if isinstance(node, ast.Constant):
            if isinstance(node.value, str) and len(node.value) <= _LONGEST_WORD:
                words.add(node.value)
        elif isinstance(node, ast.Compare):
            name, compared = _comparison(node)
            values[name].update(compared)
            if isinstance(node.ops[0], ast.In | ast.NotIn):
                tested[name].add(dotted(node.comparators[0]))
        elif isinstance(node, ast.If) and isinstance(test := node.test, ast.Compare):
            if isinstance(test.ops[0], ast.Eq | ast.In) and (message := deprecation_in(node.body)):
                name, compared = _comparison(test)
                deprecated[name] |= dict.fromkeys(compared, message)
        elif isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            name = node.arg if isinstance(node, ast.arg) else last_name(node.target)
            value = getattr(node, "value", None)
            values[name].update(declared := _literals(node.annotation), listed := _listed(value))
            closed.update([name] if declared or (listed and isinstance(value, ast.Call)) else [])
            lists[name].update(dotted(part) for part in ast.walk(node.annotation) if _is_class(part))
        elif isinstance(node, ast.Assign):
            values[last_name(node.targets[0])].update(_listed(node.value))
        elif isinstance(node, ast.Subscript) and last_name(node.value).isupper():
            lists[last_name(node.slice)].add(dotted(node.value))
        elif isinstance(node, ast.Call) and len(node.args) == 1 and _is_class(node.func):
            lists[last_name(node.args[0])].add(dotted(node.func))
    return {
        "words": sorted(words),
        "values": _plain(values),
        "lists": _plain(lists),
        "tested": _plain(tested),
        "closed": sorted(closed),
        "deprecated": deprecated,
    }


def _refused_otherwise(node: ast.If | ast.Assert) -> list[str]:
    """The names that this statement compares, if it raises where none of the comparisons holds."""
    last: ast.stmt = node
    while isinstance(last, ast.If) and last.orelse:
        last = last.orelse[-1]
    refusing: tuple[type, ...] = (ast.Eq, ast.In) if isinstance(last, ast.Assert | ast.Raise) else ()
    if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
        refusing += (ast.NotIn,)
    tests = (each for each in ast.walk(node.test) if isinstance(each, ast.Compare)) if refusing else ()
    return [_comparison(test)[0] for test in tests if isinstance(test.ops[0], refusing)]


def _is_class(node: ast.AST) -> bool:
    return last_name(node)[:1].isupper()


def _plain(table: dict[str, set[str]]) -> dict[str, list[str]]:
    return {name: sorted(items - {""}) for name, items in table.items() if name and items - {""}}


def _comparison(node: ast.Compare) -> tuple[str, list[str]]:
    name, given = node.left, node.comparators[0]
    if syntax.string(name):
        name, given = given, name
    return last_name(name), _strings(given)


def _strings(node: ast.AST | None) -> list[str]:
    items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [node])
    return [text for text in map(syntax.string, items) if text]


def _literals(annotation: ast.AST) -> list[str]:
    parts = (part for part in ast.walk(annotation) if isinstance(part, ast.Subscript))
    return [text for part in parts if last_name(part.value) == "Literal" for text in _strings(part.slice)]


def _listed(value: ast.expr | None) -> list[str]:
    """By a table, a list, an alias of `Literal`, or the `choices` in a field's metadata."""
    if isinstance(metadata := syntax.keyword(value, "metadata"), ast.Dict):
        return _strings(
            dict(zip(map(syntax.string, metadata.keys), metadata.values, strict=True)).get("choices")
        )
    if isinstance(value, ast.Subscript):
        return _literals(value)
    return _strings(value) if isinstance(value, ast.Dict | ast.List | ast.Tuple | ast.Set) else []
