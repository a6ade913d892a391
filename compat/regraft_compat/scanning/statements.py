"""Follow a project's statements: branches, loops and assignments."""

import ast
from pathlib import Path

from regraft_compat.scanning import anchors, conditions, containers, following, rewriters
from regraft_compat.scanning.bindings import Bindings
from regraft_compat.scanning.definitions import Definitions
from regraft_compat.scanning.expressions import Expressions
from regraft_compat.scanning.guards import (
    Guard,
    Unreadable,
    VersionTest,
    assuming,
    atoms,
    both,
    either,
    is_open,
    negate,
)
from regraft_compat.scanning.reach import IMPORT_ERRORS, module_unit
from regraft_compat.scanning.state import Attempt, State
from regraft_compat.scanning.values import Flag, Items, Value, only, things, union
from regraft_compat.symbols import syntax

_EXITS = ("sys.exit", "exit", "pytest.skip", "self.skipTest")

Outcome = tuple[Guard, dict[str, Value]]  # when a branch is left normally, and what it has bound


class Statements:
    def __init__(self, state: State, package: str) -> None:
        self._state, self._expressions = state, Expressions(state, self.run)
        # A package is loaded along with any of its modules, so its own imports say nothing of it.
        if (stem := Path(state.file).stem) != "__init__":
            state.inside = module_unit(f"{package}.{stem}".lstrip("."))
        self._bindings = Bindings(self._expressions, package)
        self._bind = self._bindings.bind
        self.definitions = Definitions(self._expressions, self.run)
        self._on_import, self._on_classdef = self._bindings.import_modules, self.definitions.define_class
        self._on_functiondef = self._on_asyncfunctiondef = self.definitions.define_function

    def run(self, body: list[ast.stmt]) -> bool:
        """Whether control can reach the end."""
        for node in body:
            getattr(self, f"_on_{type(node).__name__.lower()}", self._other)(node)
            if isinstance(node, ast.Return | ast.Continue | ast.Break) or _gives_up(node):
                return False
        return True

    def _other(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._expressions.value(child)

    def _on_expr(self, node: ast.Expr) -> None:
        for flag in things(self._expressions.value(node.value, unpacked=0), Flag):
            anchors.require(self._state, flag.guard, node)

    def _branch(
        self, taken: Guard, body: list[ast.stmt], optional: bool = False, **changes: object
    ) -> Outcome:
        state, entered = self._state, assuming(self._state.guard, taken)
        changes["optional"] = optional or state.optional
        with state.changed(guard=entered, scope=state.scope.new_child(), **changes):
            if not self.run(body):
                return False, {}
            return taken if state.guard == entered else both(taken, state.guard), dict(state.scope.maps[0])

    def _join(self, outcomes: list[Outcome]) -> None:
        state, reached = self._state, [outcome for outcome in outcomes if outcome[0] is not False]
        for name in dict.fromkeys(name for _, bound in reached for name in bound):
            before = state.scope.get(name, ())
            options = [(taken, bound.get(name, before)) for taken, bound in reached]
            is_same = len(options) > 1 and all(value == options[0][1] for _, value in options)
            state.scope[name] = options[0][1] if is_same else union(options)
        if 0 < len(reached) < len(outcomes) or len(reached) == 1:
            state.guard = assuming(state.guard, either(*(taken for taken, _ in reached)))

    def _on_if(self, node: ast.If) -> None:
        test, before = self._expressions.test(node.test), self._state.guard
        if syntax.last_name(node.test) == "TYPE_CHECKING":
            self._state.for_types |= self._branch(False, node.body)[1]
        is_reported = anchors.record_test(self._state, test, node)
        is_script = syntax.dotted(getattr(node.test, "left", None)) == "__name__"
        is_choice = is_open(test) and not is_script
        if is_script:  # it runs without being imported
            self._state.program.mentions.public.add(self._state.inside.name)
        self._join(
            [self._branch(test, node.body, is_choice), self._branch(negate(test), node.orelse, is_choice)]
        )
        self._state.optional |= is_choice and isinstance(node.body[-1], ast.Return | ast.Continue)
        if is_reported:  # a break must not hide those that follow it
            self._state.guard = before

    def _on_assert(self, node: ast.Assert) -> None:
        anchors.record_test(self._state, test := self._expressions.test(node.test), node)
        if all(isinstance(atom, VersionTest) for atom in atoms(test)):
            self._state.guard = assuming(self._state.guard, test)

    def _on_return(self, node: ast.Return) -> None:
        state, value = self._state, self._expressions.value(node.value)
        if state.depth:
            needs = (need for attempt in state.attempts for need in attempt.needs)
            state.returned.append((both(state.guard, *needs), value))

    def _on_try(self, node: ast.Try) -> None:
        carry_on = [handler for handler in node.handlers if _can_carry_on(handler)]
        attempt = Attempt({name for handler in carry_on for name in syntax.caught(handler)})
        is_explained = any(syntax.caught(handler) & IMPORT_ERRORS for handler in node.handlers)
        finishes, bound = self._branch(
            True, node.body, is_explained, attempts=(*self._state.attempts, attempt)
        )
        worked = both(*attempt.needs) if attempt.needs else None
        with self._state.changed(scope=self._state.scope.new_child(bound)):
            taken = both(finishes, worked if carry_on else True)
            finishes, later = self._branch(taken, node.orelse) if finishes is not False else (False, {})
        handled = {handler: self._handle(handler, worked) for handler in node.handlers}
        self._join([(finishes, bound | later), *(handled[handler] for handler in carry_on)])
        self.run(node.finalbody)
        self._state.optional |= finishes is False and worked is None  # only a handler gets here

    _on_trystar = _on_try

    def _handle(self, handler: ast.ExceptHandler, worked: Guard) -> Outcome:
        taken = negate(worked)
        if worked is None and syntax.caught(handler) == {"TypeError"}:  # a fallback for another signature
            taken = both(*map(Unreadable, sorted(self._state.modules)))
        return self._branch(taken, handler.body, worked is None)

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
        source = self._expressions.value(node.test if isinstance(node, ast.While) else node.iter)
        if isinstance(node, ast.For):
            self._unroll(node, containers.items_of(source) or [])
        self._bind(getattr(node, "target", None), ())
        self._join([(None, self._branch(None, node.body)[1]), self._branch(None, node.orelse)])

    _on_asyncfor = _on_while = _on_for

    def _unroll(self, node: ast.For, items: list[Value]) -> None:
        """A table of edits or of requirements shows what it needs only if each turn has its own row."""
        state, words = self._state, conditions.words_in(node) if items else ()
        skips = (isinstance(each, ast.Continue | ast.Break) for each in syntax.statements(node.body))
        is_check = "version" in " ".join(words).lower() and not any(skips)
        if not (is_check or state.has_source or following.reads_source(words, state.scope, state.resolved)):
            return
        for turn, item in enumerate(filter(None, items)):
            if not state.program.may_go_on(is_outermost=not (turn or state.is_indirect)):
                return
            with state.changed(scope=state.scope.new_child(), unrolling=True):
                self._bind(node.target, item)
                ends, _ = self._branch(True, node.body)
            state.guard = assuming(state.guard, (is_check and ends) or True)

    def _on_match(self, node: ast.Match) -> None:
        self._expressions.value(node.subject)
        self._join([(None, {}), *(self._branch(None, case.body, True) for case in node.cases)])

    def _on_importfrom(self, node: ast.ImportFrom) -> None:
        self.definitions.lazy_annotations |= node.module == "__future__"
        self._bindings.import_names(node)

    def _on_assign(self, node: ast.Assign) -> None:
        if syntax.dotted(node.targets[0]) == "__all__":
            self._state.program.mentions.listed.update(syntax.strings_in(node.value))
            return
        value = self._expressions.value(node.value, syntax.tuple_length(node.targets[0]))
        for target in node.targets:
            self.definitions.assign_container(target, node.value)
            self._bind(target, value)

    def _on_annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.definitions.assign_container(node.target, node.value)
        value = self._expressions.value(node.value) or self.definitions.annotated(node.annotation)
        if node.value or (value and isinstance(node.target, ast.Name)):
            self._bind(node.target, value)

    def _on_augassign(self, node: ast.AugAssign) -> None:
        held, added = self._expressions.value(node.target), self._expressions.value(node.value)
        rewriters.register(self._state, syntax.strings_in(node.target), added)
        if isinstance(items := only(held), Items):
            containers.method(items, "extend", [added])
        elif isinstance(node.target, ast.Name):
            self._bind(node.target, anchors.edited(held))


def _can_carry_on(handler: ast.ExceptHandler) -> bool:
    leaves = (isinstance(each, ast.Return | ast.Continue) for each in syntax.statements(handler.body))
    is_skip = syntax.last_name(getattr(handler.body[-1], "value", None)).startswith("skip")
    return not _gives_up(handler.body[-1]) or is_skip or any(leaves)


def _gives_up(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(node, ast.Raise) or (isinstance(call, ast.Call) and syntax.dotted(call.func) in _EXITS)
