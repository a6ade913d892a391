"""Whether anything reads a keyword that a function takes only through **kwargs."""

from collections.abc import Iterator

from regraft_compat.symbols.answers import Answer, Found
from regraft_compat.symbols.classes import lineage, member
from regraft_compat.symbols.forwarding import SUPER
from regraft_compat.symbols.loaders import further_readers
from regraft_compat.symbols.resolver import Resolver

_MOST_FUNCTIONS = 24


def is_looked_for(resolver: Resolver, callee: Found, keyword: str) -> bool:
    """Generous: a parameter, a field or a mere string in anything that the **kwargs may reach will do."""
    bases = lineage(resolver, callee) if callee.kind == "class" else ()
    if any(isinstance(base, Found) and base.facts.get("open") for base in bases):
        return True  # it keeps each one as an attribute
    pending: list[Answer] = [callee]
    seen: set[Found] = set()
    while pending and len(seen) < _MOST_FUNCTIONS:
        found = pending.pop(0)
        if not isinstance(found, Found) or found.module is None or found in seen:
            continue
        seen.add(found)
        if found.kind == "class":
            if isinstance(member(resolver, found, keyword, declared=True), Found):
                return True
            pending += [resolver.attribute(found, name) for name in ("__init__", "__post_init__")]
        facts = found.facts
        if keyword in facts.get("named_keywords", ()) or any(
            p[0] == keyword for p in facts.get("parameters", ())
        ):
            return True
        if _is_in_a_table(resolver, found, keyword):
            return True
        pending += _receivers(resolver, found)
    return False


def _is_in_a_table(resolver: Resolver, method: Found, keyword: str) -> bool:
    """A method may sort its **kwargs by a constant of its class, as a tokenizer does its special tokens."""
    module, cls = method.module, method.receiver
    if not (cls and module and module.path and "named_keywords" in method.facts):
        return False
    values = resolver.store.choices(module.files, module.path)["values"]
    tables = (name for name, words in values.items() if name.isupper() and keyword in words)
    return any(isinstance(member(resolver, cls, name), Found) for name in tables)


def _receivers(resolver: Resolver, function: Found) -> Iterator[Answer]:
    assert function.module is not None
    cls, name = function.receiver, function.name.rpartition(".")[2]
    for target in function.facts.get("spreads_to", ()):
        if target == SUPER:
            bases = lineage(resolver, cls) if cls else ()
            yield from (resolver.attribute(base, name) for base in bases if isinstance(base, Found))
        elif not target.startswith("self."):
            yield resolver.follow(target, function.module)
        elif cls:
            method = target.removeprefix("self.")
            yield resolver.attribute(cls, method) if method else cls
    if cls:
        yield from map(resolver.resolve, further_readers(cls.name, name))
