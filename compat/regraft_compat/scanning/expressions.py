"""Follow a project's expressions, recording each upstream name that they reach."""

import ast
import builtins
import re
from collections.abc import Callable

from regraft_compat.claims.names import Exists
from regraft_compat.claims.strings import HasKey
from regraft_compat.scanning import (
    anchors,
    attributes,
    calls,
    conditions,
    containers,
    rewriters,
    upstream_calls,
)
from regraft_compat.scanning.guards import Guard, assuming, both, either, is_open, negate
from regraft_compat.scanning.reach import module_unit
from regraft_compat.scanning.state import State, present
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    Imported,
    Items,
    LocalClass,
    LocalFunction,
    NamesOf,
    SourceOf,
    Table,
    Upstream,
    Value,
    VersionOf,
    computed_from,
    just,
    only,
    text_of,
    things,
    union,
)
from regraft_compat.symbols import syntax

_LONGEST_CONSTANT = 8
_LONGEST_TEXT = 10_000
_MOST_TURNS = 64
_LABELS = ("__dict__", "__name__", "__qualname__", "__doc__", "__module__")
_DOTTED = re.compile(r"[\w.]{1,200}")


class Expressions:
    def __init__(self, state: State, run: Callable[[list[ast.stmt]], bool] | None = None) -> None:
        """`run` follows the statements that are given to `exec`."""
        self.state, self.run = state, run

    def value(self, node: ast.AST | None, unpacked: int | None = None) -> Value:
        """`unpacked` is how many values are taken from the result."""
        if node is None:
            return ()
        if isinstance(node, ast.Call):
            return calls.evaluate(self, node, unpacked)
        return getattr(self, f"_on_{type(node).__name__.lower()}", self._children)(node)

    def peek(self, node: ast.expr, runs: bool = False) -> Value:
        """For a use that cannot change a dict behind the scanner's back. `runs` is for a call."""
        if not isinstance(node, ast.Name):
            return self.value(node)
        value = self.state.scope.get(node.id)
        if value is None or any(
            isinstance(thing, Imported | LocalFunction | LocalClass) for _, thing in value
        ):
            self.state.mention(node.id, runs)
        return self._starred(node) if value is None else self.state.resolved(value)

    def test(self, node: ast.expr) -> Guard:
        if syntax.last_name(node) == "TYPE_CHECKING":
            return False
        guard = conditions.truth(self.peek(node))
        if guard is None and not isinstance(node, ast.BoolOp | ast.UnaryOp):
            return conditions.unreadable(conditions.words_in(node), self.state.modules)
        return guard

    def _children(self, node: ast.AST) -> Value:
        children = (c for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr | ast.keyword))
        return computed_from([self.value(child) for child in children])

    def _on_constant(self, node: ast.Constant) -> Value:
        text = node.value
        if not isinstance(text, str):
            return just(Constant(text))
        if _DOTTED.fullmatch(text):  # it may be given to `getattr` or `import_module`
            self.state.mention(module_unit(text).name if "." in text else text)
        return just(Constant(text, self.state.locate(node)))

    def _on_binop(self, node: ast.BinOp) -> Value:
        left, right = self.value(node.left), self.value(node.right)
        if isinstance(node.op, ast.BitOr) and things(left + right, Table):
            return just(
                containers.table_of((containers.keywords_in(left) | containers.keywords_in(right)).items())
            )
        if isinstance(node.op, ast.Add):
            if things(left + right, Items):
                return just(Items([*(containers.items_of(left) or ()), *(containers.items_of(right) or ())]))
            if joined := _joined([left, right]) or anchors.edited(left) or anchors.edited(right):
                return joined
        return computed_from([left, right])

    def _on_joinedstr(self, node: ast.JoinedStr) -> Value:
        parts = []
        for part in node.values:
            is_plain = isinstance(part, ast.FormattedValue) and part.conversion < 0 and not part.format_spec
            parts.append(self.value(getattr(part, "value", None) if is_plain else part))
        return _joined(parts) or computed_from(parts)

    def _on_tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        values = [self.value(element) for element in node.elts]
        items = [only(value) for value in values]
        if items and isinstance(first := items[0], VersionOf):
            whole = VersionOf(first.module)
            if items == [whole.numbers(place, place + 1) for place in range(len(items))]:
                return just(whole.numbers(0, len(items)))
        flat = tuple(item.value for item in items if isinstance(item, Constant) and not item.parts)
        is_fixed = isinstance(node, ast.Tuple) or bool(items)  # an empty list is there to be filled
        if is_fixed and len(flat) == len(items) <= _LONGEST_CONSTANT:
            return just(Constant(flat, parts=tuple(values)))
        return just(Items(values))

    _on_list = _on_set = _on_tuple

    def _on_dict(self, node: ast.Dict) -> Value:
        table = Table([])
        for key, given in zip(node.keys, node.values, strict=True):
            if key is None:
                spread = self.peek(given)
                table.entries.extend(containers.table_of(containers.keywords_in(spread).items()).entries)
                table.places.update(*(each.places for each in things(spread, Table)[:1]))
            else:
                table.entries.append(entry := (self.value(key), self.value(given)))
                rewriters.register(self.state, [text_of(entry[0])], entry[1])
        return just(table)

    def _on_name(self, node: ast.Name) -> Value:
        value = self.peek(node)
        if any(isinstance(thing, Table) and not thing.escaped for _, thing in value):
            self.state.scope[node.id] = value = containers.escaped(value)
        return value

    def _starred(self, node: ast.Name) -> Value:
        starred = only(self.state.scope.get("*", ()))
        if not isinstance(starred, Upstream) or hasattr(builtins, node.id):
            return ()
        symbol = f"{starred.symbol}.{node.id}"  # a dependency if the module ever had it
        self.state.record(Exists(symbol), "member", node, raises=["NameError"])
        return just(Upstream(symbol))

    def _on_attribute(self, node: ast.Attribute) -> Value:
        if node.attr in _LABELS and things(
            self.state.scope.get(syntax.dotted(node.value), ()), LocalFunction
        ):
            return ()  # this does not let the function run
        owner = self.value(node.value)
        if not things(owner, Upstream):
            self.state.mention(node.attr)
        return attributes.read(self.state, owner, node.attr, node)

    def _on_subscript(self, node: ast.Subscript) -> Value:
        state, is_read = self.state, isinstance(node.ctx, ast.Load)
        owner = self.peek(node.value) if is_read else self.value(node.value)
        thing, key = only(owner), self.value(node.slice)
        text = text_of(key)
        if text or isinstance(node.slice, ast.Tuple):
            upstream_calls.use_as(state, owner, bool(text), state.locate(node))
        if isinstance(thing, Flag):
            anchors.require(state, thing.guard, node)
        if isinstance(thing, Upstream) and text and not (thing.instance or thing.via_instance):
            guard = both(owner[0][0], present(thing.symbol))
            state.record(
                HasKey(thing.symbol, entry=text),
                "member" if is_read else "polyfill",
                node,
                guard,
                ["KeyError"],
            )
        if not isinstance(thing, VersionOf):
            return anchors.edited(owner) or containers.lookup(thing, key)
        index = node.slice
        if isinstance(index, ast.Slice) and not index.step and thing.form == "plain":
            start, stop = _number(index.lower) if index.lower else 0, _number(index.upper)
            if start is not None and stop is not None:
                return just(thing.numbers(start, stop))
        elif (place := _number(index)) is not None and thing.form == "plain":
            return just(thing.numbers(place, place + 1))
        elif _number(index) == 0 and thing.form == "split":
            return just(VersionOf(thing.module))
        return computed_from([just(thing)])

    def _on_namedexpr(self, node: ast.NamedExpr) -> Value:
        self.state.scope[node.target.id] = value = self.value(node.value)
        return value

    def _on_unaryop(self, node: ast.UnaryOp) -> Value:
        return (
            _flag(negate(self.test(node.operand))) if isinstance(node.op, ast.Not) else self._children(node)
        )

    def _on_boolop(self, node: ast.BoolOp) -> Value:
        is_and, tests = isinstance(node.op, ast.And), []
        with self.state.changed(guard=self.state.guard, optional=self.state.optional):
            for part in node.values:
                tests.append(test := self.test(part))
                self.state.optional |= is_open(test)
                self.state.guard = assuming(self.state.guard, test if is_and else negate(test))
        return _flag(both(*tests) if is_and else either(*tests))

    def _on_ifexp(self, node: ast.IfExp) -> Value:
        test, branches = self.test(node.test), []
        for taken, branch in ((test, node.body), (negate(test), node.orelse)):
            optional = self.state.optional or is_open(test)
            with self.state.changed(guard=assuming(self.state.guard, taken), optional=optional):
                branches.append((taken, self.value(branch)))
        return union(branches)

    def _on_compare(self, node: ast.Compare) -> Value:
        sides = [self.peek(side) for side in (node.left, *node.comparators)]
        if any(things(side, SourceOf) for side in sides):
            return _flag(anchors.comparison(self.state, sides[0], node.ops[0], sides[1], node))
        return _flag(both(*map(conditions.comparison, sides, node.ops, sides[1:])))

    def _on_lambda(self, node: ast.Lambda) -> Value:
        hidden: dict[str, Value] = {a.arg: () for a in ast.walk(node.args) if isinstance(a, ast.arg)}
        with self.state.changed(scope=self.state.scope.new_child(hidden)):
            self.value(node.body)
        return ()

    def _on_listcomp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        first = source = self.value(node.generators[0].iter)
        if (tests := self._each_test(node, first)) is not None:
            return just(Items(tests))
        with self.state.changed(scope=self.state.scope.new_child(), guard=self.state.guard):
            for loop in node.generators:
                source = first if loop is node.generators[0] else self.value(loop.iter)
                self.state.scope.update({syntax.dotted(name): () for name in syntax.flatten([loop.target])})
                for condition in loop.ifs:
                    self.state.guard = assuming(self.state.guard, self.test(condition))
            self._children(node)
        return source if isinstance(only(source), NamesOf | VersionOf) else ()

    _on_setcomp = _on_generatorexp = _on_dictcomp = _on_listcomp

    def _each_test(self, node: ast.expr, source: Value) -> list[Value] | None:
        """As in `all(hasattr(module, name) for name in NAMES)`."""
        if not isinstance(node, ast.GeneratorExp | ast.ListComp) or len(node.generators) > 1:
            return None
        state, loop, items = self.state, node.generators[0], containers.items_of(source)
        is_test = isinstance(node.elt, ast.Compare) or syntax.last_name(node.elt) in ("hasattr", "callable")
        if (
            not (is_test and items and isinstance(loop.target, ast.Name))
            or loop.ifs
            or len(items) > _MOST_TURNS
        ):
            return None
        tests = []
        for item in items:
            with state.changed(scope=state.scope.new_child({loop.target.id: item})):
                tests.append(self.value(node.elt))
        return tests


def _joined(parts: list[Value]) -> Value:
    texts = [text for text in map(text_of, parts) if text is not None]
    if not parts or len(texts) < len(parts) or sum(map(len, texts)) > _LONGEST_TEXT:
        return ()
    return just(Constant("".join(texts), things(parts[0], Constant)[0].where))


def _number(node: ast.AST | None) -> int | None:
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def _flag(guard: Guard) -> Value:
    return () if guard is None else just(Flag(guard))
