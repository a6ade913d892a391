"""Read a project's tests of versions and features as guards."""

import ast
import re
from collections.abc import Collection

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from regraft_compat.claims.names import Exists, Keyword
from regraft_compat.claims.strings import HasKey
from regraft_compat.scanning.guards import Guard, Unreadable, VersionTest, both, either, negate
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    NamesOf,
    Thing,
    Upstream,
    Value,
    VersionOf,
    only,
    text_of,
)

_GUARD_WORD = re.compile(
    r"versions?|v\d+|[gl][te]|greater|(new|old)(er)?|legacy|supports|hasattr|importerror"
)
_VENDORS = {"npu", "mlu", "musa", "hpu"}  # their plug-ins add names to torch
_OPERATORS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_PHRASES = {
    "greater_or_equal": ">=",
    "or_newer": ">=",
    "at_least": ">=",
    "less_or_equal": "<=",
    "less_than": "<",
}


def truth(value: Value) -> Guard:
    """A variable that is constant here may still be set elsewhere, so only a guarded one is trusted."""
    if isinstance(version := only(value), VersionOf) and version.form == "opaque":
        return Unreadable(version.module)
    if not any(isinstance(thing, Flag) or guard not in (True, None) for guard, thing in value):
        return None
    return either(*(both(guard, _truth_of(thing)) for guard, thing in value))


def _truth_of(thing: Thing) -> Guard:
    if isinstance(thing, Flag):
        return thing.guard
    if isinstance(thing, Constant):
        return bool(thing.value)
    return True if isinstance(thing, Upstream) and not thing.via_instance else None


def comparison(left: Value, operator: ast.cmpop, right: Value) -> Guard:
    one, other = only(left), only(right)
    if isinstance(operator, ast.Is | ast.IsNot) and other == Constant(None):
        return truth(left) if isinstance(operator, ast.IsNot) else negate(truth(left))
    if isinstance(operator, ast.In | ast.NotIn):
        contained: Guard = None
        if isinstance(other, NamesOf) and (name := text_of(left)) and name.isidentifier():
            contained = (
                Keyword(other.symbol, keyword=name, named=True)
                if other.parameters
                else Exists(f"{other.symbol}.{name}")
            )
        elif (
            isinstance(other, Upstream)
            and not (other.instance or other.via_instance)
            and (key := text_of(left))
        ):
            contained = HasKey(other.symbol, entry=key)
        elif isinstance(one, VersionOf):
            contained = version_in(one, other)
        elif isinstance(other, VersionOf):
            contained = Unreadable(other.module)
        return contained if isinstance(operator, ast.In) else negate(contained)
    if symbol := _OPERATORS.get(type(operator)):
        for version, relation, bound in ((left, symbol, other), (right, _MIRRORED[symbol], one)):
            for _, thing in version:
                if isinstance(thing, VersionOf):
                    return compare_version(thing, relation, bound)
    return None


def compare_version(version: VersionOf, relation: str, bound: Thing | None) -> Guard:
    given = bound.value if isinstance(bound, Constant) else None
    try:
        parsed = Version(".".join(map(str, given)) if isinstance(given, tuple) else str(given))
    except InvalidVersion:
        return Unreadable(version.module)
    if version.form != "plain":
        return Unreadable(version.module)
    return VersionTest(version.module, relation, parsed.public, version.span)


def version_in(version: VersionOf, container: Thing | None) -> Guard:
    """The container is a tuple of versions, or a specifier."""
    given = container.value if isinstance(container, Constant) else None
    if isinstance(given, tuple):
        return either(*(compare_version(version, "==", Constant(item)) for item in given))
    try:
        if isinstance(given, str) and version == VersionOf(version.module):
            return VersionTest(version.module, "", str(SpecifierSet(given)))
    except InvalidSpecifier:
        pass
    return Unreadable(version.module)


def version_helper(name: str, arguments: list[Value], modules: Collection[str]) -> Guard:
    """Calls such as `is_torch_version(">=", "2.6")` and `is_torch_greater_or_equal("2.6")`."""
    texts = [text or "" for text in map(text_of, arguments)]
    named = [module for module in modules if module in name.lower().split("_") or module in texts]
    bounds = [text for text in texts if re.fullmatch(r"\d+(\.\w+)+", text)]
    if len(named) != 1 or len(bounds) != 1 or not (name.startswith(("is_", "_is_")) or "version" in name):
        return None
    relations = [t for t in texts if t in _MIRRORED] + [
        op for phrase, op in _PHRASES.items() if phrase in name
    ]
    if not relations:
        return Unreadable(named[0])
    return compare_version(VersionOf(named[0]), relations[0], Constant(bounds[0]))


def unreadable(words: Collection[str], modules: Collection[str]) -> Guard:
    """For a test that could not be followed, whose words may show that it is about a version."""
    parts = {part for word in words for part in re.split(r"[^a-z0-9]+", word.lower())}
    if parts & _VENDORS and "available" in parts:
        return both(None, Unreadable("torch"))
    if not any(_GUARD_WORD.fullmatch(p) for p in parts):
        return None
    named = [Unreadable(module) for module in sorted(modules) if module in parts]
    return both(*named) if named else None


def words_in(node: ast.AST) -> set[str]:
    found = (
        getattr(n, "id", None) or getattr(n, "attr", None) or getattr(n, "module", None)
        for n in ast.walk(node)
    )
    return {word for word in found if isinstance(word, str)}
