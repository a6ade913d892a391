"""Follow a call into one of the project's own functions, where its arguments or its result matter."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from regraft_compat.scanning import conditions, containers, predicates, version_checks
from regraft_compat.scanning.guards import Guard, both
from regraft_compat.scanning.sites import CallSite
from regraft_compat.scanning.state import State
from regraft_compat.scanning.values import (
    Constant,
    Followed,
    Items,
    LocalFunction,
    Returned,
    Scope,
    SourceOf,
    Table,
    Thing,
    Upstream,
    Use,
    Value,
    VersionOf,
    is_object,
    just,
    only,
    things,
    union,
)
from regraft_compat.symbols import syntax

# These change neither who calls a function nor what it is called with.
TRANSPARENT = {"staticmethod", "classmethod", "cache", "lru_cache", "wraps", "contextmanager", "no_grad"}
_MAKE_OBJECTS = {"from_pretrained", "HfArgumentParser", "TrlParser", "get_peft_model", "getsource"}
_INSPECT = {"signature", "getfullargspec", "fields", "__dataclass_fields__", "co_varnames", "hasattr"}
_DEEPEST, _LONGEST_CHECK = 4, 40

Fact = TypeVar("Fact")


def call(state: State, function: LocalFunction, guard: Guard, site: CallSite) -> Value:
    if state.depth >= _DEEPEST:
        return ()
    is_predicate = _learn(
        function, "predicate", lambda: predicates.is_worth_following(function.node, state.modules)
    )
    matters = _arguments_matter(function, site)
    is_check = site.unpacked == 0 and _may_check_versions(state, function)
    makes_objects, probes = _MAKE_OBJECTS & words_of(function), _probe_of(function, site)
    if not (matters or is_predicate or is_check or makes_objects or _registers(function, site)):
        return probes
    uses, returned, ends = run(state, function, _bind(function, site))
    if is_check:
        exits = [*(when for when, _ in returned), ends]
        if any(re.search(r"(?i)(^|_|get)env", word) for word in words_of(function)):
            exits = [each for each in exits if each is not True] or exits  # a variable turns the check off
        state.require(version_checks.passed(exits, str(state.locate(site.node))))
    for use in _due_to(site, uses) if matters else ():
        state.record(use.claim, use.role, use.where, both(guard, use.guard), use.raises, use.optional)
    outcome = predicates.outcome(function.node, returned, state.modules) if is_predicate else ()
    return outcome or _object_in(returned) or probes


def _probe_of(function: LocalFunction, site: CallSite) -> Value:
    """A helper that inspects an upstream class returns something that depends on the release."""
    classes = [each for value in site.arguments for each in things(value, Upstream) if not each.instance]
    is_probe = classes and not classes[0].via_instance and _INSPECT & words_of(function)
    return just(VersionOf(classes[0].symbol.partition(".")[0], form="opaque")) if is_probe else ()


def table_from(state: State, node: ast.expr) -> Value:
    """What `helper(...)` returns where it is spread into a call, whatever its arguments."""
    name = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
    function = only(state.resolved(state.scope.get(name, ())))
    if not isinstance(function, LocalFunction) or function.node.decorator_list or state.depth >= _DEEPEST:
        return ()
    _, returned, _ = run(state, function, dict.fromkeys(parameter_names(function.node.args), ()))
    return union(returned) if all(things(value, Table) for _, value in returned) else ()


def run(state: State, function: LocalFunction, bound: dict[str, Value]) -> Followed:
    key = tuple(bound.items())
    if key not in function.learnt:
        if not state.program.may_go_on(not state.is_indirect):
            return [], [], True
        function.learnt[key] = [], [], True  # for a recursive call
        function.learnt[key] = function.run(function.scope.new_child(bound), state.depth + 1)
    return function.learnt[key]


def parameter_names(arguments: ast.arguments) -> list[str]:
    return [each.arg for each in ast.iter_child_nodes(arguments) if isinstance(each, ast.arg)]


def words_of(function: LocalFunction) -> set[str]:
    return _learn(function, "words", lambda: conditions.words_in(function.node))


def reads_source(words: Iterable[str], scope: Scope, resolved: Callable[[Value], Value]) -> bool:
    """Whether code with these words calls `getsource`, itself or through a function."""
    called = (f for word in words for f in things(resolved(scope.get(word, ())), LocalFunction))
    return "getsource" in words or any("getsource" in words_of(function) for function in called)


def _learn(function: LocalFunction, name: str, find: Callable[[], Fact]) -> Fact:
    if name not in function.learnt:
        function.learnt[name] = find()
    return function.learnt[name]


def _may_check_versions(state: State, function: LocalFunction) -> bool:
    """It is short, and it or a function that it calls speaks of a version."""
    if "check" not in function.learnt:
        function.learnt["check"], body = False, [*syntax.statements(function.node.body)]
        names = (
            syntax.dotted(getattr(each.value, "func", None)) for each in body if isinstance(each, ast.Expr)
        )
        called = (f for n in names for f in things(state.resolved(function.scope.get(n, ())), LocalFunction))
        function.learnt["check"] = len(body) <= _LONGEST_CHECK and (
            "version" in " ".join(words_of(function)).lower()
            or any(_may_check_versions(state, f) for f in called)
        )
    return function.learnt["check"]


def _arguments_matter(function: LocalFunction, site: CallSite) -> bool:
    given = [thing for value in (*site.arguments, *site.values.values()) for _, thing in value]
    if any(isinstance(thing, SourceOf) or is_object(thing) for thing in given):
        return True
    arguments = function.node.args
    if arguments.kwarg and site.keywords.keys() - parameter_names(arguments):
        is_filter = "signature" in words_of(function) and ast.DictComp in map(type, ast.walk(function.node))
        return not is_filter and set(map(syntax.last_name, function.node.decorator_list)) <= TRANSPARENT
    if not any(isinstance(thing, Upstream | Constant | Items | Table) for thing in given):
        return False
    return _learn(function, "source", lambda: reads_source(words_of(function), function.scope, lambda v: v))


def _due_to(site: CallSite, uses: list[Use]) -> Iterator[Use]:
    """The function's other uses are the same for every call, and are recorded with its own body."""
    given = (*site.arguments, *site.values.values())
    owners = tuple(f"{thing.symbol}." for value in given for thing in things(value, Upstream))
    places = set(site.keywords.values())
    for use in uses:
        if use.role.endswith("anchor") or use.where in places or use.claim.symbol.startswith(owners):
            yield use


def _registers(function: LocalFunction, site: CallSite) -> bool:
    """It may put the function that it is given in a registry, or return a decorator that does."""
    inner = (statement for statement in function.node.body if isinstance(statement, syntax.Function))
    is_given = any(things(value, LocalFunction) for value in site.arguments)
    return is_given or (site.decorates and any(inner))


def _bind(function: LocalFunction, site: CallSite) -> dict[str, Value]:
    arguments = function.node.args
    bound: dict[str, Value] = dict.fromkeys(parameter_names(arguments), ())
    slots = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    given = site.arguments if function.this is None else [function.this, *site.arguments]
    bound.update(zip(slots, given, strict=False))
    bound.update((name, value) for name, value in site.values.items() if name in bound)
    if arguments.kwarg and (rest := [name for name in site.keywords if name not in bound]):
        table = containers.table_of((name, site.values[name]) for name in rest)
        bound[arguments.kwarg.arg] = just(replace(table, places={name: site.keywords[name] for name in rest}))
    return bound


def _object_in(returned: list[Returned]) -> Value:
    """What the function returns, if every `return` agrees. Source text stays that, whatever the edits."""
    results = [only(value) for _, value in returned if only(value) != Constant(None)]
    sources = [source for _, value in returned for source in things(value, SourceOf)]
    if sources:
        return just(sources[0] if len(set(sources)) == 1 else replace(sources[0], edited=True))
    first: Thing | None = results[0] if results else None
    if isinstance(first, Items) and all(isinstance(result, Items) for result in results):
        rows = [result.values for result in results if isinstance(result, Items)]
        return just(
            Items([column[0] if len(set(column)) == 1 else () for column in zip(*rows, strict=False)])
        )
    if first and (is_object(first) or isinstance(first, LocalFunction)) and len(set(results)) == 1:
        return just(first)
    return ()
