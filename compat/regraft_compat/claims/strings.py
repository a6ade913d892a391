"""The claims about strings that upstream tells apart: the keys of a table, and the values of an option."""

from collections.abc import Iterator
from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Verdict
from regraft_compat.claims.names import AboutName, AboutSignature
from regraft_compat.errors import nearest_hint
from regraft_compat.symbols.answers import Found, Module
from regraft_compat.symbols.choices import Choices
from regraft_compat.symbols.resolver import Resolver
from regraft_compat.symbols.signatures import Signature


@dataclass(frozen=True, kw_only=True)
class HasKey(AboutName):
    entry: str

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        facts = found.facts
        keys = list(facts["members"]) if _is_enum(found) else facts.get("keys", [])
        if self.entry in keys:
            return HOLDS
        if not keys or found.others or facts.get("more_keys"):
            return Verdict(None, f"the keys of {self.symbol} are known only at run time", "opaque")
        message = f"{self.symbol} has no key {self.entry!r}{nearest_hint(self.entry, keys, 0.75)}"
        return Verdict(False, message, "key", f"{self.symbol}[{self.entry!r}]")


@dataclass(frozen=True, kw_only=True)
class Accepts(AboutSignature):
    """It holds if the value is among the option's choices, and fails if the code nowhere spells it."""

    value: str
    keyword: str = ""
    position: int = 0  # if it is not given by keyword

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        if _is_enum(found) and not self.keyword:
            return self._verdict(self.symbol, _enum_values(found), set())
        return super()._judge(resolver, found)

    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict:
        slots = [p.name for p in signature.parameters if p.kind in ("positional", "either")]
        name = self.keyword or "".join(slots[self.position : self.position + 1])
        subject = f"{self.symbol}.{name}"
        choices: set[str] = set()
        words: set[str] = set()
        for module in _readers(resolver, found, signature.homes.get(name)):
            read = _choices_in(resolver, module)
            if warning := read["deprecated"].get(name, {}).get(self.value):
                return Verdict(
                    True, f"{subject}={self.value!r} is deprecated: {warning}", "deprecated", subject
                )
            choices.update(_choices_of(resolver, module, name))
            words.update(read["words"])
        return self._verdict(subject, choices, words)

    def _verdict(self, subject: str, choices: set[str], words: set[str]) -> Verdict:
        if self.value in choices:
            return HOLDS
        if len(choices) < 2 or self.value in words:
            return Verdict(None, f"the source does not list the values of {subject}", "opaque")
        message = f"{self.value!r} is not a value of {subject}{nearest_hint(self.value, choices, 0.6)}"
        return Verdict(False, message, "value", subject)


def _readers(resolver: Resolver, callee: Found, home: Module | None) -> Iterator[Module]:
    """The modules that may look at an option: its own, the callee's, and the trainer beside a config."""
    if home is None or callee.module is None:
        return
    trainer = resolver.import_module(callee.module.name.removesuffix("_config") + "_trainer")
    for module in dict.fromkeys(
        [home, callee.module, trainer.module if isinstance(trainer, Found) else None]
    ):
        if module and module.path and not module.compiled:
            yield module


def _choices_in(resolver: Resolver, module: Module) -> Choices:
    assert module.path is not None
    return resolver.store.choices(module.files, module.path)


def _choices_of(resolver: Resolver, module: Module, name: str) -> Iterator[str]:
    read = _choices_in(resolver, module)
    for holder, values in read["values"].items():
        # As `task` is looked up in SUPPORTED_TASKS and TASK_ALIASES.
        is_its_table = holder.isupper() and f"_{name}_" in f"_{holder.lower().removesuffix('s')}_"
        if is_its_table or holder in (name, f"{name}s"):
            yield from values
            yield from resolver.facts(module).get("names", {}).get(holder, {}).get("keys", ())
    for listing in read["lists"].get(name, ()):
        found = resolver.follow(f":{listing}", module)
        if not isinstance(found, Found) or found.module is None or found.module.compiled:
            continue
        if _is_enum(found):
            yield from _enum_values(found)
        elif found.kind == "value" and found.module.path:
            yield from found.facts.get("keys", ())
            yield from _choices_in(resolver, found.module)["values"].get(found.name.rpartition(".")[2], ())


def _is_enum(found: Found) -> bool:
    return any(base.endswith("Enum") for base in found.facts.get("bases", ()))


def _enum_values(enum: Found) -> set[str]:
    spelled = (facts.get("default", "") for facts in enum.facts["members"].values())
    return {text[1:-1] for text in spelled if text.startswith("'")}
