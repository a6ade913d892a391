"""A project's functions and classes: when their bodies are read, and with what."""

import ast
import re
from collections import deque
from collections.abc import Callable
from functools import partial

from regraft_compat.claims.containers import Container
from regraft_compat.scanning import calls, conditions, following, rewriters, subclasses, upstream_calls
from regraft_compat.scanning.expressions import Expressions
from regraft_compat.scanning.guards import Guard, Required, assuming, conjuncts, negate
from regraft_compat.scanning.sites import CallSite
from regraft_compat.scanning.state import upstream_bases
from regraft_compat.scanning.values import (
    Followed,
    LocalFunction,
    LocalInstance,
    Returned,
    Scope,
    SourceOf,
    Unit,
    Upstream,
    Use,
    Value,
    is_worth_keeping,
    just,
    only,
    things,
)
from regraft_compat.symbols import syntax
from regraft_compat.symbols.syntax import Function

_SKIPS = ("skipif", "skipunless")


class Definitions:
    def __init__(self, expressions: Expressions, run: Callable[[list[ast.stmt]], bool]) -> None:
        self._expressions, self._state, self._run = expressions, expressions.state, run
        self.lazy_annotations = False
        self._bodies: deque[Callable[[], None]] = deque()
        self._around_class: Scope | None = None
        self._class_unit: Unit | None = None

    def run_bodies(self) -> None:
        """They come last, because a function sees its module's names as they finally are."""
        while self._bodies:
            self._bodies.popleft()()

    def define_function(self, node: Function) -> None:
        state = self._state
        guard, decorators = self._read_decorators(node)
        annotations = [getattr(a, "annotation", None) for a in ast.iter_child_nodes(node.args)]
        evaluated = [] if self.lazy_annotations else [*annotations, node.returns]
        for expression in (*node.args.defaults, *node.args.kw_defaults, *evaluated):
            self._expressions.value(expression)
        outer, cls = (state.scope, None) if self._around_class is None else (self._around_class, state.cls)
        is_public_method = cls and (not node.name.startswith("_") or node.name.endswith("__"))
        name = "" if is_public_method or _is_handed_over(node) else node.name
        context: dict[str, object] = {
            "cell": state.cell,
            "cls": cls or state.cls,
            "function": node.name,
            "attempts": (),
        }
        if not state.depth:
            around: dict[str, object] = {
                "guard": guard,
                "optional": state.optional,
                "inside": Unit(name, self._class_unit or state.inside),
            }
            self._bodies.append(partial(self._run_function, node, outer, bool(cls), context | around))
        follow, result = partial(self._follow, node, context), self.annotated(node.returns)
        state.scope[node.name] = function = just(LocalFunction(node, outer, follow, result))
        for decorator, value in decorators:
            rewriters.register(state, syntax.strings_in(decorator), function)
            for local in things(value, LocalFunction):  # it may file the function in a registry
                following.call(state, local, True, CallSite(ast.Call(decorator, [], []), [function]))

    def _read_decorators(self, node: Function | ast.ClassDef) -> tuple[Guard, list[tuple[ast.expr, Value]]]:
        """When the body can run, and what each decorator is."""
        guard, found = self._state.reached, []
        for decorator in node.decorator_list:
            name = syntax.last_name(decorator).lower()
            if not isinstance(decorator, ast.Call):
                found.append((decorator, self._expressions.value(decorator)))
            elif name in _SKIPS and decorator.args:
                test = self._expressions.test(decorator.args[0])
                guard = assuming(guard, negate(test) if name == "skipif" else test)
            else:
                found.append((decorator, calls.evaluate(self._expressions, decorator, None, decorates=True)))
            guard = assuming(guard, self._check_in(decorator))
        return guard, found

    def _check_in(self, decorator: ast.expr) -> Guard:
        """A decorator that speaks of a package's version may keep the body from running."""
        state, callee = self._state, decorator.func if isinstance(decorator, ast.Call) else decorator
        if syntax.last_name(callee).lower() in _SKIPS:
            return None
        with state.silently():
            nodes = [decorator, *(f.node for f in things(self._expressions.value(callee), LocalFunction))]
        words = {word for node in nodes for word in (*conditions.words_in(node), *syntax.strings_in(node))}
        words = {
            word for word in words if " " not in word.strip() or re.search(r"[<>=] *\d", word)
        }  # no prose
        bounds = {"version" for word in words if re.search(r"[<>]|==|^\d+\.\d", word)}
        return conditions.unreadable(words | bounds, state.modules)

    def _follow(self, node: Function, context: dict[str, object], scope: Scope, depth: int) -> Followed:
        """One call of a function. Its caller may be in another file."""
        before = self._around_class, self._class_unit
        returned: list[Returned] = []
        self._around_class, self._class_unit = None, None
        uses: list[Use] = []
        has_source = any(things(value, SourceOf) for value in scope.maps[0].values())
        fresh = {
            "guard": True,
            "optional": False,
            "probed": set(),
            "has_source": has_source,
            "unrolling": False,
        }
        with self._state.changed(scope=scope, depth=depth, uses=uses, returned=returned, **context, **fresh):
            ends = self._run(node.body) and self._state.guard
        self._around_class, self._class_unit = before
        return list(dict.fromkeys(uses)), returned, ends

    def _run_function(
        self, node: Function, outer: Scope, is_method: bool, context: dict[str, object]
    ) -> None:
        state, arguments = self._state, [a for a in ast.iter_child_nodes(node.args) if isinstance(a, ast.arg)]
        with state.changed(scope=outer):
            bound = {argument.arg: self.annotated(argument.annotation) for argument in arguments}
        with state.changed(scope=outer.new_child(bound), probed=set(), has_source=False, **context):
            if state.cls and is_method and "self" in bound:
                bound["self"] = just(LocalInstance(state.cls))
            before = conjuncts(state.guard)
            self._run(node.body)
            if state.cls and is_method and node.name == "__init__":  # no instance exists where it raises
                checks = (each for each in conjuncts(state.guard) if isinstance(each, Required))
                state.restricted += [
                    (state.cell, state.cls.lines, each) for each in checks if each not in before
                ]

    def annotated(self, annotation: ast.expr | None) -> Value:
        """An instance of the upstream class that an annotation names, however it is written."""
        state, options = self._state, syntax.alternatives(annotation)
        if len(options) != 1:
            return ()
        with state.changed(scope=state.scope.new_child(dict(state.for_types))), state.silently():
            kind = only(self._expressions.value(options[0]))
        return upstream_calls.instance_of(just(kind)) if isinstance(kind, Upstream) else ()

    def assign_container(self, target: ast.expr, value: ast.expr) -> None:
        """A list, a set or a dict that is put in an attribute which upstream's code may use."""
        state, containers = self._state, syntax.containers(value)
        if containers and isinstance(target, ast.Attribute):
            with state.silently():
                owners, name = self._expressions.peek(target.value), target.attr
        elif containers and isinstance(target, ast.Name) and state.cls and self._around_class is not None:
            owners, name = just(LocalInstance(state.cls)), target.id
        else:
            return
        owner = only(owners)
        for guard, base in upstream_bases(owner.cls)[1] if isinstance(owner, LocalInstance) else owners:
            if isinstance(base, Upstream) and not base.via_instance and not base.symbol.startswith("torch."):
                state.record(
                    Container(f"{base.symbol}.{name}", container=containers[0]), "member", target, guard
                )

    def define_class(self, node: ast.ClassDef) -> None:
        state = self._state
        guard, _ = self._read_decorators(node)
        cls = subclasses.describe(state, node, [self._expressions.value(base) for base in node.bases])
        subclasses.record_overrides(state, cls)
        around, unit = self._around_class, self._class_unit
        self._around_class = state.scope if around is None else around
        self._class_unit = Unit("" if _is_handed_over(node) else node.name, state.inside)
        with state.changed(scope=state.scope.new_child(), cls=cls, guard=guard):
            self._run(node.body)
            cls.known = {
                name: value for name, value in state.scope.maps[0].items() if is_worth_keeping(value)
            }
        self._around_class, self._class_unit = around, unit
        state.scope[node.name] = just(cls)


def _is_handed_over(node: Function | ast.ClassDef) -> bool:
    """A decorator may have it run from anywhere."""
    return not set(map(syntax.last_name, node.decorator_list)) <= {*following.TRANSPARENT, "dataclass"}
