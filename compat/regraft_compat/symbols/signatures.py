"""What a callable accepts, and how many values it returns."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from regraft_compat.errors import nearest_hint
from regraft_compat.symbols.answers import Found, Unknown
from regraft_compat.symbols.classes import lineage, standard_object
from regraft_compat.symbols.facts import Binding, Parameter
from regraft_compat.symbols.resolver import Resolver

_NOT_CALLED_AS_WRITTEN = {"overload", "property", "cached_property", "singledispatch", "singledispatchmethod"}


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    deprecated: dict[str, str] = field(default_factory=dict)  # keywords that still work, with a warning
    inherited: frozenset[str] = frozenset()  # declared in another package

    def rejects_keyword(self, name: str) -> bool:
        named = (p.name == name and p.kind in ("either", "keyword") for p in self.parameters)
        return not (any(named) or name in self.deprecated or any(p.kind == "**" for p in self.parameters))

    def mismatches(
        self, positional: int, keywords: Collection[str], spread: bool
    ) -> list[tuple[str, str, str]]:
        """Why a call of this shape raises TypeError, as (kind, parameter, message)."""
        slots = [p.name for p in self.parameters if p.kind in ("positional", "either")]
        names = [p.name for p in self.parameters if p.kind in ("either", "keyword")]
        problems = [
            ("keyword", name, f"takes no keyword {name}{nearest_hint(name, names, 0.8)}")
            for name in keywords
            if self.rejects_keyword(name)
        ]
        if positional > len(slots) and not any(p.kind == "*" for p in self.parameters):
            problems.append(("arguments", "", f"takes {len(slots)} positional arguments, not {positional}"))
        twice = [name for name in slots[:positional] if name in keywords and name in names]
        problems += [("arguments", name, f"gets {name} both by position and by keyword") for name in twice]
        if not spread and not self.deprecated.keys() - names & set(keywords):  # an old name may stand in
            given = {*slots[:positional], *keywords}
            needed = (p.name for p in self.parameters if p.default is None and p.kind not in ("*", "**"))
            problems += [("required", name, f"requires {name}") for name in needed if name not in given]
        return problems

    def __str__(self) -> str:
        shown = (
            p.kind * (p.kind in ("*", "**")) + p.name + ("" if p.default is None else f"={p.default}")
            for p in self.parameters
        )
        return f"({', '.join(shown)})"


def signature_of(resolver: Resolver, found: Found, on_instance: bool = False) -> Signature | Unknown:
    """As a caller sees it. A plain method that is called through its class still wants `self`."""
    if found.others or found.module is None or found.module.compiled:
        return Unknown(f"the signature of {found.name} is not in its source")
    if found.kind == "class":
        return _inherited(found, lineage(resolver, found), "__init__")
    decorators = set(found.facts.get("decorators", ()))
    if found.kind != "def" or decorators & _NOT_CALLED_AS_WRITTEN:
        return Unknown(f"{found.name} is not a plain function")
    bound = (
        found.receiver and "staticmethod" not in decorators and (on_instance or "classmethod" in decorators)
    )
    if bound and found.receiver and found.owner and "forwards" in found.facts:
        return _inherited(found, lineage(resolver, found.receiver), found.name.rpartition(".")[2])
    return _written(found.facts, bool(bound))


def _written(function: Binding, bound: bool) -> Signature:
    parameters = [Parameter(*parameter) for parameter in function["parameters"]]
    if bound and parameters and parameters[0].kind != "*":
        del parameters[0]
    return Signature(
        tuple(parameters), {name: f"{name} is deprecated" for name in function.get("old_keywords", ())}
    )


def _inherited(origin: Found, order: Iterator[Found | Unknown], method: str) -> Signature | Unknown:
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
            own = _written(function, bound=True)
            if "forwards" in function and isinstance(rest := _inherited(origin, order, method), Signature):
                return _combined(own, rest, function["forwards"])
            return own
        if cls.facts.get("dataclass"):
            return _from_fields([cls, *order])
    return Signature(()) if method == "__init__" else Unknown(f"no base class defines {method}")


def _builds_constructor(cls: Found, has_own: bool) -> bool:
    members = cls.facts["members"]
    return "__new__" in members or (not has_own and ("custom" in cls.facts or "__init_subclass__" in members))


def _combined(own: Signature, rest: Signature, supplied: list[str]) -> Signature:
    """The signature of a method that hands its remaining arguments to `super()`."""
    if all(p.kind in ("*", "**") for p in own.parameters) and len(own.parameters) == 2 and not supplied:
        return rest
    taken = {*supplied, *(p.name for p in own.parameters if p.kind != "**")}
    # The method may fill the base's required parameters by position, so none is required of the caller.
    more = [
        p if p.kind == "**" else Parameter(p.name, "keyword", p.default or "...")
        for p in rest.parameters
        if p.name not in taken and p.kind in ("either", "keyword", "**")
    ]
    kept = [p for p in own.parameters if p.kind != "**"]
    inherited = frozenset(p.name for p in more)
    return replace(
        own, parameters=(*kept, *more), deprecated=rest.deprecated | own.deprecated, inherited=inherited
    )


def _from_fields(order: list[Found | Unknown]) -> Signature | Unknown:
    fields: dict[str, tuple[Binding, str]] = {}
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
    accepted = {name: declared for name, (declared, _) in fields.items() if not declared.get("no_init")}
    return Signature(
        tuple(
            Parameter(n, "keyword" if f.get("keyword_only") else "either", f.get("default"))
            for n, f in accepted.items()
        ),
        {name: declared["deprecated"] for name, declared in accepted.items() if "deprecated" in declared},
        frozenset(name for name, (_, home) in fields.items() if home != package),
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
