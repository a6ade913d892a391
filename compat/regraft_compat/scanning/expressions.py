"""Follow a project's expressions, recording each upstream name that they reach."""

import ast
import builtins
import re

from regraft_compat.claims.names import Anchor, Exists
from regraft_compat.scanning import calls, conditions
from regraft_compat.scanning.guards import Guard, assuming, both, either, negate
from regraft_compat.scanning.state import State, present, upstream_bases
from regraft_compat.scanning.values import (
    Constant,
    Flag,
    Imported,
    Keywords,
    LocalClass,
    LocalInstance,
    NamesOf,
    Role,
    SourceOf,
    Thing,
    Upstream,
    Value,
    VersionOf,
    computed_from,
    just,
    only,
    text_of,
    union,
)
from regraft_compat.symbols import syntax

_NUMBERS = {"major": 0, "minor": 1, "micro": 2}


class Expressions:
    def __init__(self, state: State) -> None:
        self.state = state

    def value(self, node: ast.AST | None, unpacked: int | None = None) -> Value:
        """`unpacked` is how many values are taken from the result."""
        if node is None:
            return ()
        if isinstance(node, ast.Call):
            return calls.evaluate(self, node, unpacked)
        return getattr(self, f"_on_{type(node).__name__.lower()}", self._children)(node)

    def test(self, node: ast.expr) -> Guard:
        if syntax.last_name(node) == "TYPE_CHECKING":
            return False
        guard = conditions.truth(self.value(node))
        if guard is None and not isinstance(node, ast.BoolOp | ast.UnaryOp):
            return conditions.unreadable(conditions.words_in(node), self.state.modules)
        return guard

    def attribute(self, owner: Value, name: str, node: ast.AST, role: Role | None = "read") -> Value:
        return union((guard, self._attribute_of(thing, name, guard, node, role)) for guard, thing in owner)

    def _attribute_of(self, thing: Thing, name: str, guard: Guard, node: ast.AST, role: Role | None) -> Value:
        if isinstance(thing, Imported):
            return self.state.resolved(just(Imported(f"{thing.dotted}.{name}")))
        if isinstance(thing, LocalClass):
            return thing.flags.get(name, ())
        if isinstance(thing, LocalInstance):
            local, bases, alone = upstream_bases(thing.cls)
            if flag := next((cls.flags[name] for cls in local if name in cls.flags), ()):
                return flag
            if any(name in cls.members for cls in local[thing.is_super :]) or not alone:
                return ()
            instances = union((taken, just(Upstream(base.symbol, instance=True))) for taken, base in bases)
            return self.attribute(union([(guard, instances)]), name, node, role)
        if isinstance(thing, VersionOf):
            return just(thing.numbers(_NUMBERS[name], _NUMBERS[name] + 1) if name in _NUMBERS else thing)
        if isinstance(thing, NamesOf):
            return just(thing)
        if not isinstance(thing, Upstream) or thing.via_instance:
            return ()
        if name == "__version__" and "." not in thing.symbol:
            return just(VersionOf(thing.symbol))
        if name in ("__dataclass_fields__", "__dict__", "__annotations__"):
            return just(NamesOf(thing.symbol, parameters=False))
        if name.startswith("__") and name != "__init__" and name != "__post_init__":
            return ()
        symbol = f"{thing.symbol}.{name}"
        if role and name != "__init__":
            if thing.instance and role == "read":
                role = "setting" if thing.is_args else "member"
            self.state.record(Exists(symbol), role, node, both(guard, present(thing.symbol)))
        if thing.instance and name == "args" and (config := _config_of(thing.symbol)):
            return just(Upstream(config, instance=True, is_args=True))
        return just(Upstream(symbol, via_instance=thing.instance))

    def _children(self, node: ast.AST) -> Value:
        children = (c for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr | ast.keyword))
        return computed_from([self.value(child) for child in children])

    def _on_constant(self, node: ast.Constant) -> Value:
        return just(Constant(node.value))

    def _on_tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        values = [self.value(element) for element in node.elts]
        things = [only(value) for value in values]
        if things and isinstance(first := things[0], VersionOf):
            whole = VersionOf(first.module)
            if things == [whole.numbers(place, place + 1) for place in range(len(things))]:
                return just(whole.numbers(0, len(things)))
        constants = tuple(thing.value for thing in things if isinstance(thing, Constant))
        is_fixed = isinstance(node, ast.Tuple) or bool(things)  # an empty list is there to be filled
        return just(Constant(constants)) if is_fixed and len(constants) == len(things) < 9 else ()

    _on_list = _on_set = _on_tuple

    def _on_dict(self, node: ast.Dict) -> Value:
        self._children(node)
        return just(Keywords(tuple(filter(None, map(syntax.string, node.keys)))))

    def _on_name(self, node: ast.Name) -> Value:
        value = self.state.scope.get(node.id)
        if value is None:
            starred = only(self.state.scope.get("*", ()))
            if not isinstance(starred, Upstream) or hasattr(builtins, node.id):
                return ()
            symbol = f"{starred.symbol}.{node.id}"  # a dependency if the module ever had it
            self.state.record(Exists(symbol), "member", node, raises="NameError")
            return just(Upstream(symbol))
        if any(isinstance(thing, Keywords) for _, thing in value):
            self.state.scope[node.id] = ()  # whatever gets hold of it may remove keys
            return ()
        return self.state.resolved(value)

    def _on_attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.value(node.value), node.attr, node)

    def _on_subscript(self, node: ast.Subscript) -> Value:
        thing = only(self.value(node.value))
        self.value(node.slice)
        if not isinstance(thing, VersionOf):
            return ()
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
        with self.state.changed(guard=self.state.guard):
            for part in node.values:
                tests.append(test := self.test(part))
                self.state.guard = assuming(self.state.guard, test if is_and else negate(test))
        return _flag(both(*tests) if is_and else either(*tests))

    def _on_ifexp(self, node: ast.IfExp) -> Value:
        test, branches = self.test(node.test), []
        for taken, branch in ((test, node.body), (negate(test), node.orelse)):
            with self.state.changed(guard=assuming(self.state.guard, taken)):
                branches.append((taken, self.value(branch)))
        return union(branches)

    def _on_compare(self, node: ast.Compare) -> Value:
        sides = [self.value(side) for side in (node.left, *node.comparators)]
        source, text = only(sides[1]), text_of(sides[0])
        if isinstance(node.ops[0], ast.In | ast.NotIn) and isinstance(source, SourceOf) and text:
            found = Anchor(source.symbol, text=text, dedented=source.dedented)
            return _flag(found if isinstance(node.ops[0], ast.In) else negate(found))
        return _flag(both(*map(conditions.comparison, sides, node.ops, sides[1:])))

    def _on_lambda(self, node: ast.Lambda) -> Value:
        hidden: dict[str, Value] = {a.arg: () for a in ast.walk(node.args) if isinstance(a, ast.arg)}
        with self.state.changed(scope=self.state.scope.new_child(hidden)):
            self.value(node.body)
        return ()

    def _on_listcomp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        source: Value = ()
        with self.state.changed(scope=self.state.scope.new_child(), guard=self.state.guard):
            for loop in node.generators:
                source = self.value(loop.iter)
                self.state.scope.update({syntax.dotted(name): () for name in syntax.flatten([loop.target])})
                for condition in loop.ifs:
                    self.state.guard = assuming(self.state.guard, self.test(condition))
            self._children(node)
        return source if isinstance(only(source), NamesOf | VersionOf) else ()

    _on_setcomp = _on_generatorexp = _on_dictcomp = _on_listcomp


def _number(node: ast.AST | None) -> int | None:
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def _config_of(trainer: str) -> str | None:
    if named := re.fullmatch(r"(trl(?:\.experimental\.\w+)?)[\w.]*\.(\w+)Trainer", trainer):
        return f"{named[1]}.{named[2]}Config"
    named = re.fullmatch(r"transformers[\w.]*\.(Seq2Seq|)Trainer", trainer)
    return f"transformers.{named[1]}TrainingArguments" if named else None


def _flag(guard: Guard) -> Value:
    return () if guard is None else just(Flag(guard))
