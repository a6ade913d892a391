"""Read a module's facts by following its top-level statements, without running them."""

import ast
import re

from regraft_compat.symbols import conditions, definitions, lazy, literals, syntax
from regraft_compat.symbols.conditions import Scope
from regraft_compat.symbols.facts import OPTIONAL, Binding, ModuleFacts
from regraft_compat.symbols.syntax import Function, dotted, last_name

# Each starts with a literal, which `re` finds far faster than one of several alternatives.
_WRITES_GLOBALS = (
    re.compile(r"globals\(\)(?:\[[^\n=]*\] *=[^=]|\.update|\.setdefault)"),
    re.compile(r"\n(?:vars|locals)\(\)[.\[]|\nexec\("),
    re.compile(r"setattr\(\s*(?:sys\.modules\[|this_?module|current_module)"),
    re.compile(r"__name__\]\.__class__ *="),
)
_HOOKS_IMPORTS = re.compile(r"sys\.meta_path|sys\.modules\[(?!__name__\])[^\n]*\] *=[^=]")
_IS_INSTALLED = re.compile(OPTIONAL + r"is_([a-z]+)_available\(\)")
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "OptionalDependencyNotAvailable"}


def extract(content: bytes, stub: bool = False) -> ModuleFacts:
    try:
        text = syntax.decode(content)
        return _Reader(stub).read(syntax.parse(text), text)
    except syntax.UNPARSABLE as error:
        return {"error": syntax.why_unparsable(error)}


def _reference(node: ast.ImportFrom, alias: ast.alias) -> str:
    return f"{'.' * node.level}{node.module or ''}:{alias.name.strip('*')}"


def _decorates_class(name: str, value: ast.expr | None, scope: Scope) -> bool:
    """As in `AutoModel = auto_class_update(AutoModel)`."""
    is_given = isinstance(value, ast.Call) and [*map(dotted, value.args[:1])] == [name]
    return is_given and scope.get(name, {}).get("kind") == "class"


class _Reader:
    def __init__(self, stub: bool) -> None:
        self._stub = stub
        self._facts: ModuleFacts = {"stars": [], "typing_stars": [], "imports": []}
        self._table = lazy.TableBuilder()
        self._literals: dict[str, ast.expr] = {}
        self._typing_only: Scope = {}
        self._getattr: Function | None = None
        self._enclosing: list[Scope] = []  # non-empty inside a class body

    def read(self, tree: ast.Module, text: str) -> ModuleFacts:
        facts = self._facts
        facts["names"] = self._run(tree.body, {}, None) or {}
        dynamic = text
        if self._getattr:
            facts["served"], serves_others = lazy.read_module_getattr(
                self._getattr, self._literals, self._typing_only
            )
            if serves_others:
                facts["open"] = "its __getattr__ computes names"
            lines = text.split("\n")  # what __getattr__ puts in globals() is only its own cache
            dynamic = "\n".join(lines[: self._getattr.lineno] + lines[self._getattr.end_lineno :])
        elif "__getattr__" in facts["names"]:
            facts["open"] = "its __getattr__ is defined elsewhere"
        if any(pattern.search(dynamic) for pattern in _WRITES_GLOBALS):
            facts["open"] = "it creates names at run time"
        if "sys.m" in text and _HOOKS_IMPORTS.search(text):
            words = re.findall(r"""(\w+)["']""", text)
            facts["aliases"] = sorted({word for word in words if word.islower()})
            if "lazy" in facts:  # what it sets on itself are those modules
                facts.pop("open", None)
        if message := definitions.deprecation_in(tree.body):
            facts["deprecated"] = message
        return facts

    def _refer(self, node: ast.AST, scope: Scope) -> str:
        """An imported name is replaced at once, since the module may bind it again later."""
        head, _, rest = (name := dotted(node)).partition(".")
        binding = (self._enclosing[0] if self._enclosing and head not in scope else scope).get(head, {})
        if binding.get("kind") == "ref":
            to = binding["to"]
            return to + ("" if to.endswith(":") or not rest else ".") + rest
        return f":{name}" if name else "?"

    def _run(self, body: list[ast.stmt], scope: Scope, condition: str | None) -> Scope | None:
        """The names after these statements, or None if they end by raising."""
        for node in body:
            after: Scope | None = scope
            if isinstance(node, ast.Raise):
                return None
            if isinstance(node, ast.If):
                after = self._branch(node, scope, condition)
            elif isinstance(node, ast.Try):
                after = self._attempt(node, scope, condition)
            elif isinstance(node, ast.With):
                if any(last_name(item.context_expr) == "suppress" for item in node.items):
                    after = self._perhaps([node.body], scope, f"{OPTIONAL}line {node.lineno} raises nothing")
                else:
                    self._bind_values(scope, [i.optional_vars for i in node.items if i.optional_vars], node)
                    after = self._run(node.body, scope, condition)
            elif isinstance(node, ast.For | ast.While):
                loop = (
                    [ast.Assign([node.target], ast.Constant(...), lineno=0)]
                    if isinstance(node, ast.For)
                    else []
                )
                after = self._perhaps([[*loop, *node.body]], scope, f"the loop at line {node.lineno} runs")
            elif isinstance(node, ast.Match):
                after = self._perhaps([c.body for c in node.cases], scope, f"line {node.lineno} matches")
            else:
                self._simple(node, scope, condition)
            if after is None:
                return None
            scope = after
        return scope

    def _perhaps(self, bodies: list[list[ast.stmt]], scope: Scope, condition: str) -> Scope:
        ends = [self._run(body, dict(scope), condition) for body in bodies]
        return conditions.merge([end for end in ends if end is not None] + [scope], condition)

    def _branch(self, node: ast.If, scope: Scope, condition: str | None) -> Scope | None:
        known = conditions.decide(node.test)
        if known is not None:
            if "TYPE_CHECKING" in ast.dump(node.test):
                self._note_typing_only(node.orelse if known else node.body)
            return self._run(node.body if known else node.orelse, scope, condition)
        text = conditions.describe(node.test)
        if condition is None and (installed := _IS_INSTALLED.fullmatch(text)):
            needed = self._facts.setdefault("imports_with", {}).setdefault(installed[1], [])
            for each in node.body:
                if isinstance(each, ast.ImportFrom):
                    needed += (_reference(each, alias) for alias in each.names)
        stars, ends, added = self._facts["stars"], [], []
        for body in (node.body, node.orelse):
            before = len(stars)
            ends.append(self._run(body, dict(scope), condition or text))
            added.append({star["to"]: star for star in stars[before:] if star.get("condition") == text})
        for source in added[0].keys() & added[1].keys():  # both branches import it
            for branch in added:
                del branch[source]["condition"]
        reached = [end for end in ends if end is not None]
        return conditions.merge(reached, text) if reached else None

    def _attempt(self, node: ast.Try, scope: Scope, condition: str | None) -> Scope | None:
        text = f"line {node.lineno} raises nothing"
        if any(syntax.caught(handler) & _IMPORT_ERRORS for handler in node.handlers):
            text = OPTIONAL + text
        handlers = [h for h in node.handlers if not isinstance(h.body[-1], ast.Raise)]
        first = node.body[0]
        # The idiom `try: if not is_x_available(): raise ...`, whose handler lists stand-ins or nothing.
        if len(node.body) == 1 and isinstance(first, ast.If) and isinstance(first.body[-1], ast.Raise):
            text = conditions.describe(getattr(first.test, "operand", ast.UnaryOp(ast.Not(), first.test)))
            stand_ins = [
                word for handler in handlers for word in syntax.strings_in(handler) if "dummy" in word
            ]
            self._table.stand_ins += stand_ins
            if conditions.decide(first.test) is False or stand_ins:
                handlers = []
        ends = [self._run(node.body + node.orelse, dict(scope), condition or (text if handlers else None))]
        ends += [self._run(handler.body, dict(scope), condition or text) for handler in handlers]
        reached = [end for end in ends if end is not None]
        return (
            self._run(node.finalbody, conditions.merge(reached, text, True), condition) if reached else None
        )

    def _note_typing_only(self, body: list[ast.stmt]) -> None:
        for node in body:
            if isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                for alias in node.names:
                    if alias.name == "*":
                        self._facts["typing_stars"].append(f"{module}:")
                    self._typing_only[alias.asname or alias.name] = {"to": f"{module}:{alias.name}"}

    def _simple(self, node: ast.stmt, scope: Scope, condition: str | None) -> None:
        def refer(expression: ast.AST) -> str:
            return self._refer(expression, scope)

        if isinstance(node, Function):
            earlier = scope.get(node.name, {})
            if not ({"setter", "deleter"} & set(map(last_name, node.decorator_list)) and earlier):
                scope[node.name] = definitions.read_function(node, refer)
            if node.name == "__getattr__" and not self._enclosing:
                self._getattr = node
        elif isinstance(node, ast.ClassDef):
            self._enclosing.append(scope)
            members = self._run(node.body, {}, None) or {}
            self._enclosing.pop()
            scope[node.name] = definitions.read_class(node, members, refer)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, scope, condition)
        else:
            if not self._enclosing:
                self._table.see(node, condition)
                self._note_exports(node, condition)
            self._assign(node, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope, condition: str | None) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name, needed = alias.asname or alias.name.partition(".")[0], f"{alias.name}:"
                to = needed if alias.asname else f"{name}:"
            else:
                name = alias.asname or alias.name
                needed = to = _reference(node, alias)
            binding: Binding = {"kind": "ref", "to": to, "line": node.lineno}
            if condition is None:
                self._facts["imports"].append(needed)
            if name == "*":
                self._facts["stars"].append(binding | {"condition": condition} if condition else binding)
            elif self._stub and alias.asname != alias.name:  # a stub imports for its own annotations
                scope[name] = binding | {"condition": "the compiled module has what its stub imports"}
            else:
                scope[name] = binding

    def _assign(self, node: ast.stmt, scope: Scope) -> None:
        value = getattr(node, "value", None)
        if isinstance(node, ast.Delete):
            for target in syntax.flatten(node.targets):
                scope.pop(dotted(target), None)
        assigned = [node.target] if self._stub and isinstance(node, ast.AnnAssign) else syntax.targets(node)
        whole = getattr(node, "targets", assigned)
        for target in assigned:
            if isinstance(target, ast.Name) and value and dotted(value) and target in whole:
                local = scope.get(dotted(value))
                scope[target.id] = local or {"kind": "ref", "to": self._refer(value, scope), "guessed": True}
            elif isinstance(target, ast.Name) and _decorates_class(target.id, value, scope):
                scope[target.id] = scope[target.id] | {"custom": True}
            elif isinstance(target, ast.Name):
                self._bind_values(scope, [target], node)
                if value and not self._enclosing:
                    self._literals[target.id] = value
            elif isinstance(target, ast.Attribute) and "members" in (
                owner := scope.get(dotted(target.value), {})
            ):
                owner["members"].setdefault(target.attr, {"kind": "value", "line": node.lineno})
            elif isinstance(target, ast.Subscript) and ast.unparse(target) == "sys.modules[__name__]":
                if isinstance(value, ast.Call) and last_name(value).endswith("LazyModule"):
                    self._facts["lazy"] = self._table.finish(value, lambda n: self._refer(n, scope))
                else:
                    self._facts["open"] = "it replaces itself with another object"
            elif isinstance(target, ast.Subscript):
                self._literals.pop(dotted(target.value), None)
                literals.note_key(scope.get(dotted(target.value), {}), target.slice)
        if isinstance(node, ast.AugAssign):
            self._literals.pop(dotted(node.target), None)
            literals.note_key(scope.get(dotted(node.target), {}), None)
        elif isinstance(node, ast.Expr) and isinstance(value, ast.Call):  # a method may change a table
            self._literals.pop(owner_name := dotted(value.func).rpartition(".")[0], None)
            literals.note_key(scope.get(owner_name, {}), None)
            if last_name(value) == "install_config_module":
                self._facts["becomes"] = "torch.utils._config_module:ConfigModule"
        elif type(node).__name__ == "TypeAlias":
            self._bind_values(scope, [getattr(node, "name")], node)  # noqa: B009 - new in Python 3.12

    def _bind_values(self, scope: Scope, names: list[ast.expr], node: ast.stmt) -> None:
        for target in syntax.flatten(names):
            if isinstance(target, ast.Name):
                is_whole = target in getattr(node, "targets", [target])
                known = literals.read_value(getattr(node, "value", None), scope) if is_whole else {}
                if is_whole and (containers := syntax.containers(getattr(node, "value", None))):
                    known["containers"] = containers
                scope[target.id] = {"kind": "value", "line": node.lineno, **known}

    def _note_exports(self, node: ast.stmt, condition: str | None) -> None:
        value = getattr(node, "value", None)
        if "__all__" in map(dotted, syntax.targets(node)):
            if condition is None:
                self._facts["exported"], self._facts["exported_open"] = [], False
        elif isinstance(value, ast.Call) and dotted(value.func).startswith("__all__.") and value.args:
            value = ast.List(value.args) if last_name(value) == "append" else value.args[0]
            value = None if "remove" in ast.dump(node) else value
        elif not (isinstance(node, ast.AugAssign) and dotted(node.target) == "__all__"):
            return
        names = [*map(syntax.string, value.elts)] if isinstance(value, ast.List | ast.Tuple) else [None]
        self._facts.setdefault("exported", []).extend(filter(None, names))
        if None in names:
            self._facts["exported_open"] = True
