"""The attributes of an object that also takes attributes from its files, as transformers' configs do."""

import re
from dataclasses import dataclass

from regraft_compat.claims.names import Exists
from regraft_compat.symbols.answers import Absent, Answer, Found
from regraft_compat.symbols.classes import lineage, member
from regraft_compat.symbols.loaders import typical_subclasses
from regraft_compat.symbols.resolver import Resolver

_SPECIAL_TOKEN = re.compile(r"(\w+_tokens?)(_ids?)?")


@dataclass(frozen=True)
class Attribute(Exists):
    """An instance has it without being given it."""

    def _resolve(self, resolver: Resolver) -> Answer:
        owner, _, name = self.symbol.rpartition(".")
        cls = resolver.resolve(owner)
        if not isinstance(cls, Found) or cls.kind != "class":
            return resolver.resolve(self.symbol)
        answer = _declared(resolver, cls, name)
        for subclass in map(
            resolver.resolve, typical_subclasses(owner) if isinstance(answer, Absent) else ()
        ):
            if not isinstance(subclass, Found) or subclass.kind != "class":
                continue
            if not isinstance(added := _declared(resolver, subclass, name), Absent):
                return added
        return answer


def _declared(resolver: Resolver, cls: Found, name: str) -> Answer:
    answer = member(resolver, cls, name, declared=True)
    if isinstance(answer, Absent):
        for base in lineage(resolver, cls):
            if isinstance(base, Found) and _serves(resolver, base, name):
                return Found(f"{base.name}.{name}", base.module, {"kind": "value"})
    return answer


def _serves(resolver: Resolver, cls: Found, name: str) -> bool:
    """Through a config's table of other names, or a tokenizer's `__getattr__`."""
    members = cls.facts.get("members", {})
    if name in members.get("attribute_map", {}).get("keys", ()):
        return True
    token = _SPECIAL_TOKEN.fullmatch(name)
    if not (token and "__getattr__" in members and cls.module and cls.module.path):
        return False
    values = resolver.store.choices(cls.module.files, cls.module.path)["values"]
    return any(token[1] in words for holder, words in values.items() if "key" in holder or holder.isupper())
