"""Facts about one function or class."""

import ast
import re
from collections.abc import Callable, Iterable

from regraft_compat.symbols import syntax
from regraft_compat.symbols.facts import OPTIONAL, Binding, Parameter
from regraft_compat.symbols.forwarding import read_forwarding
from regraft_compat.symbols.syntax import Function, dotted, keyword, last_name, statements

Refer = Callable[[ast.AST], str]
CONSTRUCTORS = ("__init__", "__post_init__", "__new__")


def parameters_of(arguments: ast.arguments) -> list[Parameter]:
    def text(node: ast.expr | None) -> str | None:
        return None if node is None else source_text(node)

    leading = [(a.arg, "positional") for a in arguments.posonlyargs] + [
        (a.arg, "either") for a in arguments.args
    ]
    defaults = [None] * (len(leading) - len(arguments.defaults)) + arguments.defaults
    found = [Parameter(*named, text(default)) for named, default in zip(leading, defaults, strict=True)]
    found += [Parameter(arguments.vararg.arg, "*", None)] if arguments.vararg else []
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(Parameter(argument.arg, "keyword", text(default)))
    return found + ([Parameter(arguments.kwarg.arg, "**", None)] if arguments.kwarg else [])


def source_text(node: ast.expr) -> str:
    return repr(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def deprecation_in(body: Iterable[ast.stmt]) -> str | None:
    """The message of a deprecation warning that these statements always give."""
    for node in body:
        if (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and "warn" in last_name(node.value)
        ):
            message = "".join(syntax.strings_in(node.value))
            categories = [*node.value.args, keyword(node.value, "category")]
            if {"FutureWarning", "DeprecationWarning"} & set(map(last_name, categories)) or re.search(
                r"(?i)\bdeprecated\b", message
            ):
                return message or "it warns that it is deprecated"
    return None


def _definition(node: Function | ast.ClassDef) -> Binding:
    facts: Binding = {"line": node.lineno, "end": node.end_lineno or node.lineno}
    if node.decorator_list:
        facts["first_line"] = node.decorator_list[0].lineno
        facts["decorators"] = [last_name(decorator) for decorator in node.decorator_list]
    for decorator in node.decorator_list:
        name = last_name(decorator).lstrip("_")
        if name in ("deprecated", "deprecate", "deprecate_method"):
            facts["deprecated"] = " ".join(syntax.strings_in(decorator)) or "it is marked deprecated"
        elif "deprecat" in name:
            old = [text for given in getattr(decorator, "args", ()) for text in syntax.strings_in(given)]
            facts.setdefault("old_keywords", []).extend(old)
    return facts


def read_function(node: Function, refer: Refer) -> Binding:
    facts = _definition(node)
    facts["kind"], facts["parameters"] = "def", parameters_of(node.args)
    if message := deprecation_in(node.body):
        facts["deprecated"] = message
    body = list(statements(node.body))
    returns = [r for s in body if isinstance(s, ast.Return) for r in _returned(s.value, refer)]
    facts["returns"] = list(dict.fromkeys(returns))
    if imports := [each for each in node.body if isinstance(each, ast.ImportFrom) and not each.level]:
        facts["imports"] = [f"{each.module}:{alias.name}" for each in imports for alias in each.names]
    if node.args.kwarg:
        facts |= read_forwarding(node, node.args.kwarg.arg, refer)
    if node.name == "__getattr__":
        calls = (
            call for call in ast.walk(node) if isinstance(call, ast.Call) and last_name(call) == "endswith"
        )
        facts["suffixes"] = sorted({text for call in calls for text in syntax.strings_in(call)})
    return facts


def _returned(value: ast.expr | None, refer: Refer) -> list[int | str]:
    if isinstance(value, ast.IfExp):
        return _returned(value.body, refer) + _returned(value.orelse, refer)
    if (length := syntax.tuple_length(value)) is not None:
        return [length]
    if value is None or syntax.is_constant(value, None):
        return []
    if isinstance(value, ast.Call) and (name := dotted(value.func)):
        return [name if name.startswith("self.") else refer(value.func)]
    return ["?"]


def read_class(node: ast.ClassDef, members: dict[str, Binding], refer: Refer) -> Binding:
    facts = _definition(node)
    bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
    facts["kind"], facts["bases"], facts["members"] = "class", [refer(base) for base in bases], members
    decorator = next((d for d in node.decorator_list if last_name(d) == "dataclass"), None)
    if decorator:
        facts["dataclass"] = not syntax.is_constant(keyword(decorator, "init"), False)
    if (metaclass := keyword(node, "metaclass")) and last_name(metaclass) != "ABCMeta":
        facts["metaclass"] = refer(metaclass)
    if "metaclass" in facts or len(node.decorator_list) > bool(decorator):
        facts["custom"] = True
    facts["fields"] = _fields(node, syntax.is_constant(keyword(decorator, "kw_only"), True))
    methods = [method for method in node.body if isinstance(method, Function)]
    for method in sorted(methods, key=lambda method: method.name not in CONSTRUCTORS):
        _read_instance_attributes(method, facts)
        if method.name in CONSTRUCTORS:
            message = members.get(method.name, {}).get("deprecated")
            # A class that warns against being instantiated, as torch's Function does, is there to extend.
            if message and "not be instantiated" not in message:
                facts.setdefault("deprecated", message)
            _mark_deprecated_fields(method, facts["fields"])
    return facts


def _fields(node: ast.ClassDef, keyword_only: bool) -> dict[str, Binding]:
    fields: dict[str, Binding] = {}
    for line in node.body:
        if not (isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name)):
            continue
        outermost = last_name(getattr(line.annotation, "value", None)) + " " + last_name(line.annotation)
        keyword_only |= "KW_ONLY" in outermost
        if "ClassVar" in outermost or "KW_ONLY" in outermost:
            continue
        field: Binding = {"kind": "field", "line": line.lineno}
        default, call = line.value, None
        if isinstance(default, ast.Call) and last_name(default) in ("field", "Field"):
            call, default = default, keyword(default, "default") or next(iter(default.args), None)
            if factory := keyword(call, "default_factory"):
                default = factory.body if isinstance(factory, ast.Lambda) else ast.Call(factory, [], [])
        if containers := syntax.containers(default, line.annotation):
            field["containers"] = containers
        if default is not None:
            field["default"] = source_text(default)
        if syntax.is_constant(keyword(call, "init"), False):
            field["no_init"] = True
        if keyword_only or syntax.is_constant(keyword(call, "kw_only"), True):
            field["keyword_only"] = True
        fields[line.target.id] = field
    return fields


def _mark_deprecated_fields(method: Function, fields: dict[str, Binding]) -> None:
    for node in method.body:
        if isinstance(node, ast.If) and (message := deprecation_in(node.body)):
            name = _tested_for_being_set(node.test, fields)
            if name in fields and name in message:
                fields[name]["deprecated"] = message


def _tested_for_being_set(test: ast.expr, fields: dict[str, Binding]) -> str:
    """Any narrower test, as of a value or a type, deprecates that value and not the field."""
    if isinstance(test, ast.BoolOp):
        names = {_tested_for_being_set(part, fields) for part in test.values}
        return names.pop() if len(names) == 1 else ""
    if not isinstance(test, ast.Compare):
        return dotted(test).removeprefix("self.")
    name, given = dotted(test.left).removeprefix("self."), source_text(test.comparators[0])
    default = fields.get(name, {}).get("default")
    if isinstance(test.ops[0], ast.IsNot | ast.NotEq):
        return name if given in ("None", default) else ""
    return name if (given, default) == ("True", "False") else ""


def _read_instance_attributes(method: Function, facts: Binding) -> None:
    if not method.args.args:
        return
    this, constructs = method.args.args[0].arg, method.name in CONSTRUCTORS
    for node in statements(method.body):
        names = [
            t.attr for t in syntax.targets(node) if isinstance(t, ast.Attribute) and dotted(t.value) == this
        ]
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            called, on_self = last_name(call), bool(call.args) and dotted(call.args[0]) == this
            if called in ("register_buffer", "register_parameter", "__setattr__") or (
                called == "setattr" and on_self
            ):
                given = call.args[on_self : on_self + 1]
                names += filter(None, map(syntax.string, given))
                if constructs and method.args.kwarg and not names:
                    facts["open"] = True
            elif constructs and dotted(call.func) == f"{this}.__dict__.update":
                facts["open"] = True
        for name in names:
            attribute: Binding = {"kind": "instance", "line": node.lineno}
            if containers := syntax.containers(
                getattr(node, "value", None), getattr(node, "annotation", None)
            ):
                attribute["containers"] = containers
            if not constructs:
                attribute["condition"] = f"{OPTIONAL}{method.name}() has run"
            facts["members"].setdefault(name, attribute)
