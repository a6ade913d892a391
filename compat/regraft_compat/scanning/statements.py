"""Follow a project's statements: imports, assignments, branches, functions and classes."""

import ast
from collections import deque
from collections.abc import Callable
from functools import partial

from regraft_compat.claims.names import Anchor, Exists, Importable
from regraft_compat.scanning import conditions, subclasses
from regraft_compat.scanning.expressions import Expressions
from regraft_compat.scanning.guards import Guard, assuming, atoms, both, either, negate
from regraft_compat.scanning.state import Attempt, State, present
from regraft_compat.scanning.values import (
    Flag,
    Helper,
    Imported,
    LocalClass,
    LocalInstance,
    Scope,
    Upstream,
    Value,
    just,
    only,
    union,
)
from regraft_compat.symbols import syntax
from regraft_compat.symbols.syntax import Function

Outcome = tuple[Guard, dict[str, Value]]  # when a branch is left normally, and what it has bound


class Statements:
    def __init__(self, state: State, package: str) -> None:
        """`package` is what a relative import starts from."""
        self._state, self._package = state, package
        self._expressions = Expressions(state)
        self._bodies: deque[Callable[[], None]] = deque()
        self._around_class: Scope | None = None

    def run(self, body: list[ast.stmt]) -> bool:
        """Whether control can reach the end."""
        for node in body:
            getattr(self, f"_on_{type(node).__name__.lower()}", self._other)(node)
            if isinstance(node, ast.Return | ast.Raise | ast.Continue | ast.Break) or _exits(node):
                return False
        return True

    def run_function_bodies(self) -> None:
        """They come last, because a function sees its module's names as they finally are."""
        while self._bodies:
            self._bodies.popleft()()

    def _other(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._expressions.value(child)

    def _branch(self, taken: Guard, body: list[ast.stmt], **changes: object) -> Outcome:
        state, entered = self._state, assuming(self._state.guard, taken)
        with state.changed(guard=entered, scope=state.scope.new_child(), **changes):
            if not self.run(body):
                return False, {}
            return taken if state.guard == entered else both(taken, state.guard), dict(state.scope.maps[0])

    def _join(self, outcomes: list[Outcome]) -> None:
        state, reached = self._state, [outcome for outcome in outcomes if outcome[0] is not False]
        for name in dict.fromkeys(name for _, bound in reached for name in bound):
            before = state.scope.get(name, ())
            state.scope[name] = union((taken, bound.get(name, before)) for taken, bound in reached)
        if 0 < len(reached) < len(outcomes):
            state.guard = assuming(state.guard, either(*(taken for taken, _ in reached)))

    def _on_if(self, node: ast.If) -> None:
        test = self._expressions.test(node.test)
        # With no other way to go, code that looks for an anchor depends on finding it.
        if not node.orelse or isinstance(node.orelse[-1], ast.Raise):
            self._record_anchors(test, node)
        self._join([self._branch(test, node.body), self._branch(negate(test), node.orelse)])

    def _on_assert(self, node: ast.Assert) -> None:
        self._record_anchors(self._expressions.test(node.test), node)

    def _record_anchors(self, test: Guard, node: ast.stmt) -> None:
        anchors = list(atoms(test))
        if len(anchors) == 1 and isinstance(anchor := anchors[0], Anchor):
            stops = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise | ast.Return)
            if (test == anchor) != stops:
                self._state.record(anchor, "anchor", node, present(anchor.symbol))

    def _on_try(self, node: ast.Try) -> None:
        carry_on = [handler for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        attempt = Attempt({name for handler in carry_on for name in syntax.caught(handler)})
        finishes, bound = self._branch(True, node.body, attempts=(*self._state.attempts, attempt))
        worked = both(*attempt.needs) if attempt.needs else None
        with self._state.changed(scope=self._state.scope.new_child(bound)):
            finishes, later = self._branch(worked, node.orelse) if finishes is not False else (False, {})
        handled = [self._branch(negate(worked), handler.body) for handler in node.handlers]
        handled = [
            outcome for handler, outcome in zip(node.handlers, handled, strict=True) if handler in carry_on
        ]
        self._join([(finishes if carry_on or finishes is False else True, bound | later), *handled])
        self.run(node.finalbody)

    _on_trystar = _on_try

    def _on_with(self, node: ast.With) -> None:
        catches = set()
        for item in node.items:
            self._bind(item.optional_vars, ())
            self._expressions.value(item.context_expr)
            if syntax.last_name(item.context_expr) in ("suppress", "raises", "assertRaises"):
                catches |= set(map(syntax.last_name, syntax.flatten(getattr(item.context_expr, "args", []))))
        with self._state.changed(attempts=(*self._state.attempts, Attempt(catches))):
            self.run(node.body)

    _on_asyncwith = _on_with

    def _on_for(self, node: ast.For | ast.While) -> None:
        self._expressions.value(node.test if isinstance(node, ast.While) else node.iter)
        self._bind(getattr(node, "target", None), ())
        self._join([(None, self._branch(None, node.body)[1]), self._branch(None, node.orelse)])

    _on_asyncfor = _on_while = _on_for

    def _on_match(self, node: ast.Match) -> None:
        self._expressions.value(node.subject)
        self._join([(None, {}), *(self._branch(None, case.body) for case in node.cases)])

    def _on_import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if top in self._state.modules:
                self._state.record(Importable(alias.name), "import", alias)
            bound = alias.name if alias.asname else top
            self._state.scope[alias.asname or top] = self._imported(bound)

    def _on_importfrom(self, node: ast.ImportFrom) -> None:
        parents = self._package.split(".")
        start = parents[: len(parents) - node.level + 1] if node.level else []
        module = ".".join(filter(None, [*start, node.module]))
        for alias in node.names:
            dotted = f"{module}.{alias.name}".lstrip(".")
            if module.partition(".")[0] in self._state.modules and not node.level:
                self._state.record(
                    Importable(module) if alias.name == "*" else Exists(dotted), "import", alias
                )
            if alias.name != "*":
                self._state.scope[alias.asname or alias.name] = self._imported(dotted, bool(node.level))
            elif module.partition(".")[0] in self._state.modules and not node.level:
                self._state.scope["*"] = just(Upstream(module))

    def _imported(self, dotted: str, relative: bool = False) -> Value:
        if relative or dotted.partition(".")[0] not in self._state.modules:
            return just(Imported(dotted))
        module, _, name = dotted.partition(".")
        owner = just(Upstream(module))
        return (
            self._expressions.attribute(owner, name, ast.Pass(), None)
            if name == "__version__"
            else just(Upstream(dotted))
        )

    def _on_assign(self, node: ast.Assign) -> None:
        value = self._expressions.value(node.value, syntax.tuple_length(node.targets[0]))
        for target in node.targets:
            self._bind(target, value)

    def _on_annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._bind(node.target, self._expressions.value(node.value))

    def _on_augassign(self, node: ast.AugAssign) -> None:
        self._other(node)
        if isinstance(node.target, ast.Name):
            self._bind(node.target, ())

    def _bind(self, target: ast.expr | None, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._state.scope[target.id] = value
        elif isinstance(target, ast.Attribute):
            owner = tuple(o for o in self._expressions.value(target.value) if isinstance(o[1], Upstream))
            self._expressions.attribute(owner, target.attr, target, "monkeypatch")
        elif isinstance(target, ast.Tuple | ast.List):
            for element in syntax.flatten([target]):
                self._bind(element, ())
        else:
            self._expressions.value(target)

    def _on_functiondef(self, node: Function) -> None:
        state = self._state
        for expression in (*node.decorator_list, *node.args.defaults, *node.args.kw_defaults):
            self._expressions.value(expression)
        outer, cls = (state.scope, None) if self._around_class is None else (self._around_class, state.cls)
        self._bodies.append(
            partial(self._run_function, node, outer, state.guard, state.cell, cls or state.cls, bool(cls))
        )
        body = node.body[ast.get_docstring(node, clean=False) is not None :]
        state.scope[node.name] = ()
        if len(body) == 1 and isinstance(body[0], ast.Return) and body[0].value:
            state.scope[node.name] = just(Helper(node.args, body[0].value, outer))
        elif (
            not cls
            and len(body) < 8
            and any(word in node.name for word in ("is_", "has_", "support", "available"))
        ):
            guard = conditions.unreadable(conditions.words_in(node) | {node.name}, state.modules)
            state.scope[node.name] = () if guard is None else just(Flag(guard))

    _on_asyncfunctiondef = _on_functiondef

    def _run_function(
        self, node: Function, outer: Scope, guard: Guard, cell: int, cls: LocalClass | None, is_method: bool
    ) -> None:
        state, arguments = self._state, [a for a in ast.iter_child_nodes(node.args) if isinstance(a, ast.arg)]
        with state.changed(scope=outer, inlining=1):
            declared = {
                argument.arg: only(self._expressions.value(argument.annotation)) for argument in arguments
            }
        bound: dict[str, Value] = {
            name: just(Upstream(kind.symbol, instance=True)) if isinstance(kind, Upstream) else ()
            for name, kind in declared.items()
        }
        if cls and is_method and "self" in bound:
            bound["self"] = just(LocalInstance(cls))
        with state.changed(scope=outer.new_child(bound), guard=guard, cell=cell, cls=cls):
            self.run(node.body)

    def _on_classdef(self, node: ast.ClassDef) -> None:
        state = self._state
        for decorator in node.decorator_list:
            self._expressions.value(decorator)
        cls = subclasses.describe(state, node, [self._expressions.value(base) for base in node.bases])
        subclasses.record_overrides(state, cls)
        around = self._around_class
        self._around_class = state.scope if around is None else around
        with state.changed(scope=state.scope.new_child(), cls=cls):
            self.run(node.body)
        self._around_class = around
        state.scope[node.name] = just(cls)


def _exits(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and syntax.dotted(call.func) in (
        "sys.exit",
        "exit",
        "pytest.skip",
        "self.skipTest",
    )
