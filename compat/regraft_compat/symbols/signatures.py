"""What a callable accepts, and how many values it returns."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from regraft_compat.errors import nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.symbols.answers import Found, Module, Unknown
from regraft_compat.symbols.classes import lineage, standard_object
from regraft_compat.symbols.facts import Binding, Forwarding, Parameter
from regraft_compat.symbols.forwarding import SUPER
from regraft_compat.symbols.resolver import Resolver

_NOT_CALLED_AS_WRITTEN = {"overload", "property", "cached_property", "singledispatch", "singledispatchmethod"}
_PASS_KEYWORDS_ON = {"staticmethod", "classmethod", "no_grad", "deprecate_args", "deprecate_kwarg"}
_DEEPEST_FORWARDING = 3


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    deprecated: dict[str, str] = field(default_factory=dict)  # keywords that still work, with a warning
    inherited: frozenset[str] = frozenset()  # declared in another package, or by what gets its **kwargs
    homes: dict[str, Module] = field(default_factory=dict)  # where each parameter is written

    def names(self, keyword: str) -> bool:
        named = (p.name == keyword and p.kind in ("either", "keyword") for p in self.parameters)
        return any(named) or keyword in self.deprecated

    def rejects_keyword(self, name: str) -> bool:
        return not (self.names(name) or any(p.kind == "**" for p in self.parameters))

    def mismatches(self, positional: int, keywords: Collection[str], spread: bool) -> list[tuple[Kind, str]]:
        """Why a call of this shape raises TypeError."""
        slots = [p.name for p in self.parameters if p.kind in ("positional", "either")]
        names = [p.name for p in self.parameters if p.kind in ("either", "keyword")]
        problems = [
            (Kind.KEYWORD, f"takes no keyword {name}{nearest_hint(name, names, 0.8)}")
            for name in keywords
            if self.rejects_keyword(name)
        ]
        if positional > len(slots) and not any(p.kind == "*" for p in self.parameters):
            problems.append((Kind.ARGUMENTS, f"takes {len(slots)} positional arguments, not {positional}"))
        twice = [name for name in slots[:positional] if name in keywords and name in names]
        problems += [(Kind.ARGUMENTS, f"gets {name} both by position and by keyword") for name in twice]
        if not spread and not self.deprecated.keys() - names & set(keywords):  # an old name may stand in
            given = {*slots[:positional], *keywords}
            needed = (p.name for p in self.parameters if p.default is None and p.kind not in ("*", "**"))
            problems += [(Kind.REQUIRED, f"requires {name}") for name in needed if name not in given]
        return problems

    def __str__(self) -> str:
        shown = (
            p.kind * (p.kind in ("*", "**")) + p.name + ("" if p.default is None else f"={p.default}")
            for p in self.parameters
        )
        return f"({', '.join(shown)})"


def signature_of(
    resolver: Resolver, found: Found, on_instance: bool = False, depth: int = 0
) -> Signature | Unknown:
    """As a caller sees it. A plain method that is called through its class still wants `self`."""
    if found.others or found.module is None or found.module.compiled:
        return Unknown(f"the signature of {found.name} is not in its source")
    if found.kind == "class":
        return _inherited(resolver, found, lineage(resolver, found), "__init__", depth)
    decorators = set(found.facts.get("decorators", ()))
    if found.kind != "def" or decorators & _NOT_CALLED_AS_WRITTEN:
        return Unknown(f"{found.name} is not a plain function")
    bound = (
        found.receiver and "staticmethod" not in decorators and (on_instance or "classmethod" in decorators)
    )
    if bound and found.receiver and found.owner and _calls_super(found.facts):
        order = lineage(resolver, found.receiver)
        return _inherited(resolver, found, order, found.name.rpartition(".")[2], depth)
    return _written(resolver, found.facts, found.module, bool(bound), depth)


def _calls_super(function: Binding) -> bool:
    return "forwards" in function and function["forwards"]["to"] == SUPER


def _written(resolver: Resolver, function: Binding, module: Module, bound: bool, depth: int) -> Signature:
    parameters = [Parameter(*parameter) for parameter in function["parameters"]]
    if bound and parameters and parameters[0].kind != "*":
        del parameters[0]
    deprecated = {name: f"{name} is deprecated" for name in function.get("old_keywords", ())}
    own = Signature(tuple(parameters), deprecated, homes={p.name: module for p in parameters})
    if "forwards" not in function or _calls_super(function) or depth >= _DEEPEST_FORWARDING:
        return own
    # A decorator may take keywords of its own, and a local variable may hide the module's name.
    target = resolver.follow(function["forwards"]["to"], module)
    if set(function.get("decorators", ())) - _PASS_KEYWORDS_ON or not isinstance(target, Found):
        return own
    rest = signature_of(resolver, target, depth=depth + 1)
    return _combined(own, rest, function["forwards"]) if isinstance(rest, Signature) else own


def _inherited(
    resolver: Resolver, origin: Found, order: Iterator[Found | Unknown], method: str, depth: int
) -> Signature | Unknown:
    for cls in order:
        if isinstance(cls, Unknown):
            return cls
        if cls.module is None and cls.name.rpartition(".")[2] in ("object", "ABC", "Generic"):
            continue
        function = cls.facts.get("members", {}).get(method)
        if function is None and method != "__init__" and cls.module:
            continue
        if cls.module is None or cls.module.compiled or _builds_constructor(cls, function is not None):
            return Unknown(f"the signature of {origin.name} depends on {cls.name}, and is made at run time")
        if function is not None:
            if function["kind"] != "def" or "overload" in function.get("decorators", ()):
                return Unknown(f"{cls.name}.{method} is not a plain function")
            own = _written(resolver, function, cls.module, True, depth)
            rest = _inherited(resolver, origin, order, method, depth) if _calls_super(function) else None
            return _combined(own, rest, function["forwards"]) if isinstance(rest, Signature) else own
        if cls.facts.get("dataclass"):
            return _from_fields([cls, *order])
    return Signature(()) if method == "__init__" else Unknown(f"no base class defines {method}")


def _builds_constructor(cls: Found, has_own: bool) -> bool:
    members = cls.facts["members"]
    return "__new__" in members or (not has_own and ("custom" in cls.facts or "__init_subclass__" in members))


def _combined(own: Signature, rest: Signature, forwarding: Forwarding) -> Signature:
    """The signature of a function that hands its remaining arguments on."""
    only_stars = [p.kind for p in own.parameters] == ["*", "**"]
    if only_stars and forwarding == {"to": SUPER, "supplied": [], "consumed": []}:
        return rest
    kept = [p for p in own.parameters if p.kind != "**"]
    taken = {p.name for p in kept}
    more = [Parameter(name, "keyword", "...") for name in forwarding["consumed"] if name not in taken]
    taken.update(forwarding["supplied"], forwarding["consumed"])
    # The function may fill required parameters by position, so none is required of the caller.
    more += [
        p if p.kind == "**" else Parameter(p.name, "keyword", p.default or "...")
        for p in rest.parameters
        if p.kind == "**" or (p.name not in taken and p.kind in ("either", "keyword"))
    ]
    inherited = frozenset(p.name for p in more)
    return Signature((*kept, *more), rest.deprecated | own.deprecated, inherited, rest.homes | own.homes)


def _from_fields(order: list[Found | Unknown]) -> Signature | Unknown:
    fields: dict[str, tuple[Binding, str]] = {}
    homes: dict[str, Module] = {}
    for cls in reversed(order):
        if isinstance(cls, Unknown):
            return cls
        if "custom" in cls.facts or (
            cls.module is None and standard_object(cls) is None and "Mixin" not in cls.name
        ):
            return Unknown(f"the fields that {cls.name} adds are known only at run time")
        package = cls.name.partition(".")[0]
        for name, declared in cls.facts["fields"].items() if "dataclass" in cls.facts else ():
            earlier = fields.get(name, ({}, ""))[0]
            kept: Binding = {"default": earlier["default"]} if "default" in earlier else {}
            fields[name] = kept | declared, package
            if cls.module and ("default" in declared or name not in homes):
                homes[name] = cls.module
    accepted = {name: declared for name, (declared, _) in fields.items() if not declared.get("no_init")}
    return Signature(
        tuple(
            Parameter(n, "keyword" if f.get("keyword_only") else "either", f.get("default"))
            for n, f in accepted.items()
        ),
        {name: declared["deprecated"] for name, declared in accepted.items() if "deprecated" in declared},
        frozenset(name for name, (_, home) in fields.items() if home != package),
        homes,
    )


def return_lengths(resolver: Resolver, found: Found, seen: Iterable[Found] = ()) -> set[int | None]:
    """The length of each tuple that a function may return. None stands for anything else."""
    if found.kind != "def" or found.module is None or found.module.compiled or found.others:
        return {None}
    lengths: set[int | None] = set()
    for returned in found.facts["returns"]:
        if isinstance(returned, int):
            lengths.add(returned)
            continue
        callee = None
        if returned.startswith("self.") and found.receiver and returned.count(".") == 1:
            callee = resolver.attribute(found.receiver, returned.removeprefix("self."))
        elif returned.startswith((":", ".", found.name.partition(".")[0] + ".")):
            callee = resolver.follow(returned, found.module)
        if not isinstance(callee, Found):
            lengths.add(None)
        elif callee != found and callee not in seen:
            lengths |= return_lengths(resolver, callee, [*seen, found])
    return lengths or {None}
