"""Inheritance: the order of base classes, and where an attribute comes from."""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace

from regraft_compat.symbols.answers import Absent, Answer, Found, Lookup, Unknown

# Parts of the standard library that are harmless to import and look at.
_INSPECTABLE = ("builtins", "abc", "argparse", "collections", "contextlib", "enum", "logging", "typing")
# Its __getattr__ serves only what was assigned or registered, which is read like any attribute.
_PLAIN_GETATTR = "torch.nn.modules.module.Module"
_MAX_DEPTH = 40


def standard_object(found: Found) -> object | None:
    if found.module is None and found.name.partition(".")[0] in _INSPECTABLE:
        try:
            return pkgutil.resolve_name(found.name)
        except (ImportError, AttributeError, ValueError):
            return None
    return None


def foreign_attribute(owner: Found, name: str) -> Answer:
    """An import from a package that is not tracked is taken at its word; nothing is known beyond it."""
    if owner.binding is None:
        return Found(f"{owner.name}.{name}", None, {"kind": "value"})
    if (known := standard_object(owner)) is not None and hasattr(known, name):
        return Found(f"{owner.name}.{name}", None, {"kind": "value"})
    return Unknown(f"{owner.name} belongs to a package that is not tracked", opaque=True)


def lineage(resolver: Lookup, cls: Found, depth: int = 0) -> Iterator[Found | Unknown]:
    """The method resolution order. A single base is read only when the caller gets that far."""
    yield cls
    references = cls.facts.get("bases", [])
    if not references or cls.module is None:
        return
    orders = []
    for reference in references:
        base = resolver.follow(reference, cls.module)
        order: Iterator[Found | Unknown]
        if (
            isinstance(base, Found)
            and base.kind in ("class", "foreign")
            and base != cls
            and depth < _MAX_DEPTH
        ):
            doubt = [Unknown(f"{base.name} has several definitions")] if base.others else []
            order = _chain(lineage(resolver, base, depth + 1), doubt)
        elif resolver.isolated and isinstance(base, Unknown) and base.opaque:
            order = iter([])
        else:
            cause = f": {base.reason}" if not isinstance(base, Found) else ""
            order = iter([Unknown(f"a base class of {cls.name} cannot be read{cause}")])
        if len(references) == 1:
            yield from order
            return
        orders.append(list(order))
    yield from _linearize(orders)


def _chain(order: Iterator[Found | Unknown], rest: list[Unknown]) -> Iterator[Found | Unknown]:
    yield from order
    yield from rest


def _linearize(orders: list[list[Found | Unknown]]) -> Iterator[Found | Unknown]:
    """C3, which takes the first head where Python would refuse the class."""
    orders = [*orders, [order[0] for order in orders if order]]
    while orders := [order for order in orders if order]:
        free = (order[0] for order in orders if not any(order[0] in other[1:] for other in orders))
        head = next(free, orders[0][0])
        yield head
        orders = [[cls for cls in order if cls != head] for order in orders]


def member(resolver: Lookup, cls: Found, name: str, declared: bool = False) -> Answer:
    """With `declared`, what an instance may get at run time does not count."""
    doubt: Unknown | None = None
    weak: Answer | None = None  # an instance attribute or a bare annotation, which a base may define properly
    for base in lineage(resolver, cls):
        if isinstance(base, Unknown):
            doubt = doubt or base
        elif base.module is None:
            known = standard_object(base)
            if known is not None and hasattr(known, name) and not hasattr(object, name):
                return Found(f"{base.name}.{name}", None, {"kind": "value"})
            if known is None and not resolver.isolated:
                doubt = doubt or Unknown(f"{cls.name} inherits from {base.name}, which is not tracked")
        elif (answer := _own_member(resolver, base, name)) is None:
            computes = "__getattr__" in base.facts["members"] and base.name != _PLAIN_GETATTR
            if not declared and (computes or base.facts.get("open")):
                doubt = doubt or Unknown(f"instances of {base.name} get attributes at run time")
        elif isinstance(answer, Found) and answer.condition:
            weak = weak or replace(answer, receiver=cls)
        else:
            return replace(answer, receiver=cls) if isinstance(answer, Found) else answer
    if hasattr(object, name) or hasattr(type, name):
        return Found(f"builtins.object.{name}", None, {"kind": "value"})
    missing = Absent(f"{cls.name} has no {name}", f"{cls.name}.{name}", cls)
    return weak or doubt or _from_metaclass(resolver, cls, name) or missing


def _from_metaclass(resolver: Lookup, cls: Found, name: str) -> Answer | None:
    for base in lineage(resolver, cls):
        if isinstance(base, Found) and base.module and "metaclass" in base.facts:
            meta = resolver.follow(base.facts["metaclass"], base.module)
            if not isinstance(meta, Found) or meta.kind not in ("class", "foreign"):
                return Unknown(f"the metaclass of {base.name} cannot be read")
            answer = member(resolver, meta, name)
            return None if isinstance(answer, Absent) else answer
    return None


def _own_member(resolver: Lookup, cls: Found, name: str) -> Answer | None:
    assert cls.module is not None
    field, binding = cls.facts["fields"].get(name), cls.facts["members"].get(name)
    if field and (binding is None or binding["kind"] != "def"):
        declares_fields = "dataclass" in cls.facts or "custom" in cls.facts or _has_field_base(cls)
        if binding is None and not declares_fields:
            field = field | {"condition": "something assigns it; the class only annotates it"}
        binding = field
    return resolver.bound(binding, cls.module, name, cls) if binding else None


def _has_field_base(cls: Found) -> bool:
    return any(base.endswith(("NamedTuple", "Struct", "BaseModel")) for base in cls.facts["bases"])
