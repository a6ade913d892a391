"""Follow a call into one of the project's own functions, where its arguments or its result matter."""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from regraft_compat.scanning import conditions, containers, predicates
from regraft_compat.scanning.guards import Guard, both
from regraft_compat.scanning.sites import CallSite
from regraft_compat.scanning.state import State
from regraft_compat.scanning.values import (
    Constant,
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
_DEEPEST = 4

Fact = TypeVar("Fact")


def call(state: State, function: LocalFunction, guard: Guard, site: CallSite) -> Value:
    if state.depth >= _DEEPEST:
        return ()
    is_predicate = _learn(
        function, "predicate", lambda: predicates.is_worth_following(function.node, state.modules)
    )
    matters = _arguments_matter(function, site)
    if not (matters or is_predicate or _MAKE_OBJECTS & words_of(function) or _registers(function, site)):
        return ()
    uses, returned = run(state, function, _bind(function, site))
    for use in _due_to(site, uses) if matters else ():
        state.record(use.claim, use.role, use.where, both(guard, use.guard), use.raises, use.optional)
    outcome = predicates.outcome(function.node, returned, state.modules) if is_predicate else ()
    return outcome or _object_in(returned)


def table_from(state: State, node: ast.expr) -> Value:
    """What `helper(...)` returns where it is spread into a call, whatever its arguments."""
    name = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
    function = only(state.resolved(state.scope.get(name, ())))
    if not isinstance(function, LocalFunction) or function.node.decorator_list or state.depth >= _DEEPEST:
        return ()
    _, returned = run(state, function, dict.fromkeys(parameter_names(function.node.args), ()))
    return union(returned) if all(things(value, Table) for _, value in returned) else ()


def run(state: State, function: LocalFunction, bound: dict[str, Value]) -> tuple[list[Use], list[Returned]]:
    key = tuple(bound.items())
    if key not in function.learnt:
        if not state.program.may_go_on(not state.is_indirect):
            return [], []
        function.learnt[key] = [], []  # for a recursive call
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


def _arguments_matter(function: LocalFunction, site: CallSite) -> bool:
    given = [thing for value in (*site.arguments, *site.values.values()) for _, thing in value]
    if any(isinstance(thing, SourceOf) or is_object(thing) for thing in given):
        return True
    arguments = function.node.args
    if arguments.kwarg and site.keywords.keys() - parameter_names(arguments):
        return set(map(syntax.last_name, function.node.decorator_list)) <= TRANSPARENT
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
