"""Names that a module supplies on demand: `_LazyModule` tables and a module's `__getattr__`."""

import ast
import re

from regraft_compat.symbols import syntax
from regraft_compat.symbols.definitions import Refer, deprecation_in
from regraft_compat.symbols.facts import Binding, LazyTable
from regraft_compat.symbols.syntax import Function, dotted, keyword, last_name, string


class TableBuilder:
    """Follows the statements that fill an `_import_structure`."""

    def __init__(self) -> None:
        self._names: dict[str, Binding] = {}
        self._discovers: str | None = None
        self._open = False
        self.stand_ins: list[str] = []

    def see(self, node: ast.stmt, condition: str | None) -> None:
        value = getattr(node, "value", None)
        assigned = [node.target] if isinstance(node, ast.AugAssign) else syntax.targets(node)
        for target in assigned:
            if _is_table(target):
                self._add_table(value, condition)
            elif isinstance(target, ast.Subscript) and _is_table(target.value):
                self._add(target.slice, value, condition)
        if (
            isinstance(node, ast.Expr)
            and isinstance(value, ast.Call)
            and isinstance(value.func, ast.Attribute)
        ):
            self._see_call(value.func.value, value.func.attr, value.args, condition)
        elif isinstance(node, ast.Delete):
            self._open |= any(_is_table(getattr(target, "value", None)) for target in node.targets)

    def finish(self, call: ast.Call, refer: Refer) -> LazyTable:
        self._add_table(keyword(call, "import_structure") or next(iter(call.args[2:]), None), None)
        extras = keyword(call, "extra_objects") or next(iter(call.args[4:]), None)
        if isinstance(extras, ast.Dict):
            self._names |= {name: {"kind": "value"} for name in filter(None, map(string, extras.keys))}
        elif extras is not None:
            self._open = True
        return {
            "factory": refer(call.func),
            "names": self._names,
            "discovers": self._discovers,
            "stand_ins": self.stand_ins,
            "open": self._open,
        }

    def _see_call(
        self, owner: ast.expr, method: str, arguments: list[ast.expr], condition: str | None
    ) -> None:
        if not arguments:
            return
        if _is_table(owner) and method == "update":
            self._add_table(arguments[0], condition)
        elif _is_table(owner) and method == "setdefault":
            self._add(arguments[0], arguments[-1], condition)
        elif isinstance(owner, ast.Subscript) and _is_table(owner.value):
            if method == "update" and _is_table(arguments[0]):
                return  # one table is merged into another
            self._add(
                owner.slice, ast.List(arguments) if method in ("append", "add") else arguments[0], condition
            )
            self._open |= method not in ("append", "add", "extend", "update")

    def _add_table(self, table: ast.expr | None, condition: str | None) -> None:
        if isinstance(table, ast.Dict):
            for key, values in zip(table.keys, table.values, strict=True):
                self._add(key, values, condition)
        elif isinstance(table, ast.Call) and last_name(table) == "define_import_structure":
            self._discovers = string(keyword(table, "prefix")) or ""
        elif table is None or not any(map(_is_table, ast.walk(table))):
            self._open = True

    def _add(self, key: ast.expr | None, values: ast.expr | None, condition: str | None) -> None:
        module = string(key)
        if isinstance(values, ast.Call) and dotted(values.func) in ("set", "list") and not values.args:
            return  # `set()`
        if module is not None and "dummy" in module:
            return  # stand-ins for the names that another branch lists
        if module is None or not isinstance(values, ast.List | ast.Tuple | ast.Set):
            self._open = True
            return
        for name in map(string, values.elts):
            if name is None:
                self._open = True
            elif name not in self._names or "condition" in self._names[name] or condition is None:
                self._names[name] = {"kind": "ref", "to": f".{module}:{name}"}
                if condition:
                    self._names[name]["condition"] = condition


def _is_table(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Name) and node.id.lstrip("_") == "import_structure"


def read_module_getattr(
    function: Function, literals: dict[str, ast.expr], typing_only: dict[str, Binding]
) -> tuple[dict[str, Binding], bool]:
    """The names that a module's `__getattr__` serves, and whether it may serve others."""
    parameters = function.args.posonlyargs + function.args.args
    asked = parameters[0].arg if parameters else ""
    served: dict[str, Binding] = {}
    looked_up: dict[str, dict[str, ast.expr | None]] = {}  # variable = TABLE.get(name)

    def table(node: ast.expr) -> dict[str, ast.expr | None] | None:
        node = literals.get(dotted(node), node)
        if isinstance(node, ast.Dict):
            pairs: list = list(zip(node.keys, node.values, strict=True))
        elif isinstance(node, ast.List | ast.Tuple | ast.Set):
            pairs = [(element, None) for element in node.elts]
        else:
            return None
        return {key.value: value for key, value in pairs} if all(string(key) for key, _ in pairs) else None

    def selection(test: ast.expr) -> tuple[dict[str, ast.expr | None] | None, bool]:
        """The names that a test picks out, and whether it is true for them."""
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            left, operator, right = dotted(test.left), test.ops[0], test.comparators[0]
            if left == asked and isinstance(operator, ast.Eq | ast.NotEq) and (name := string(right)):
                return {name: None}, isinstance(operator, ast.Eq)
            if left == asked and isinstance(operator, ast.In | ast.NotIn):
                return table(right), isinstance(operator, ast.In)
            if syntax.is_constant(right, None):
                return looked_up.get(left), isinstance(operator, ast.IsNot)
        return looked_up.get(dotted(test)), True

    def serve(names: dict[str, ast.expr | None], body: list[ast.stmt]) -> None:
        inside = list(syntax.statements(body))
        if not any(isinstance(node, ast.Return) for node in inside):
            return
        for name, entry in names.items():
            to = _served_reference(name, entry, inside) or typing_only.get(name, {}).get("to")
            binding: Binding = {"kind": "ref", "to": to, "guessed": True} if to else {"kind": "value"}
            if message := deprecation_in(body):
                binding["deprecated"] = message
            if any(isinstance(node, ast.Raise) for node in inside):
                binding["condition"] = "the module's __getattr__ does not raise"
            served.setdefault(name, binding)

    def is_open(body: list[ast.stmt]) -> bool:
        for place, node in enumerate(body):
            if isinstance(node, ast.Raise):
                return False
            if isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call):
                is_lookup = last_name(call) == "get" and [*map(dotted, call.args)] == [asked]
                if is_lookup and (found := table(getattr(call.func, "value", call))) is not None:
                    looked_up[dotted(node.targets[0])] = found
            if isinstance(node, ast.If) and (picked := selection(node.test))[0] is not None:
                taken, other = (node.body, node.orelse) if picked[1] else (node.orelse, node.body)
                rest = body[place + 1 :]
                ends = bool(taken) and isinstance(taken[-1], ast.Return | ast.Raise)
                serve(picked[0] or {}, taken if ends else taken + rest)
                return is_open(other + rest)
            if any(isinstance(inner, ast.Return) for inner in syntax.statements([node])):
                return True
        return True  # it falls off the end, so every name is None

    return served, is_open(function.body)


def _served_reference(name: str, entry: ast.expr | None, body: list[ast.stmt]) -> str | None:
    if place := string(entry):
        if re.fullmatch(r"[\w.]+:[\w.]+", place):
            return place
        return f"{place}:{name}" if re.fullmatch(r"\w*\.[\w.]+", place) else None
    returned = [dotted(node.value) for node in body if isinstance(node, ast.Return)]
    for node in body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if [alias.asname or alias.name] == returned:
                    return f"{'.' * node.level}{node.module or ''}:{alias.name}"
    return f":{returned[0]}" if len(returned) == 1 and returned[0] and entry is None else None
