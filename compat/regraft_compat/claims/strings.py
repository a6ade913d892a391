"""The claims about strings that upstream tells apart: the keys of a table, and the values of an option."""

from collections.abc import Iterator
from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Verdict
from regraft_compat.claims.names import AboutName, AboutSignature
from regraft_compat.errors import nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.symbols.answers import Answer, Found, Module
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
            return Verdict(None, f"the keys of {self.symbol} are known only at run time", Kind.OPAQUE)
        message = f"{self.symbol} has no key {self.entry!r}{nearest_hint(self.entry, keys, 0.75)}"
        return Verdict(False, message, Kind.KEY, f"{self.symbol}[{self.entry!r}]")


@dataclass(frozen=True, kw_only=True)
class Accepts(AboutSignature):
    """It holds if the value is among the option's choices, and fails if the code nowhere spells it.

    That is certain only if the choices are declared, or if the code refuses any other value.
    """

    value: str
    keyword: str = ""
    position: int = 0  # if it is not given by keyword

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        if _is_enum(found) and not self.keyword:
            return self._verdict(self.symbol, _enum_values(found), set(), True)
        return super()._judge(resolver, found)

    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict:
        slots = [p.name for p in signature.parameters if p.kind in ("positional", "either")]
        name = self.keyword or "".join(slots[self.position : self.position + 1])
        subject = f"{self.symbol}.{name}"
        choices: set[str] = set()
        words: set[str] = set()
        is_closed = False
        for module in _readers(resolver, found, signature.homes.get(name)):
            read = _choices_in(resolver, module)
            if warning := read["deprecated"].get(name, {}).get(self.value):
                return Verdict(
                    True, f"{subject}={self.value!r} is deprecated: {warning}", Kind.DEPRECATED, subject
                )
            declared, tested = _choices_of(resolver, module, name)
            choices |= declared | tested
            is_closed |= bool(declared) or name in read["closed"]
            words.update(read["words"])
        return self._verdict(subject, choices, words, is_closed)

    def _verdict(self, subject: str, choices: set[str], words: set[str], is_closed: bool) -> Verdict:
        if self.value in choices:
            return HOLDS
        if len(choices) < 2 or self.value in words:
            return Verdict(None, f"the source does not list the values of {subject}", Kind.OPAQUE)
        problem = "a value of" if is_closed else "among the values that the code tests for in"
        message = f"{self.value!r} is not {problem} {subject}{nearest_hint(self.value, choices, 0.6)}"
        return Verdict(False, message, Kind.VALUE if is_closed else Kind.UNLISTED, subject)


def _readers(resolver: Resolver, callee: Found, home: Module | None) -> Iterator[Module]:
    """The modules that may look at an option: its own, the callee's, and the trainer beside a config."""
    if home is None or callee.module is None:
        return
    trainer = resolver.import_module(callee.module.name.removesuffix("_config") + "_trainer")
    near = [callee.module, trainer.module if isinstance(trainer, Found) else None]
    # What a subclass in another package tests for is no list of its base's values.
    is_inherited = home.name.partition(".")[0] != callee.module.name.partition(".")[0]
    for module in dict.fromkeys([home] if is_inherited else [home, *near]):
        if module and module.path and not module.compiled:
            yield module


def _choices_in(resolver: Resolver, module: Module) -> Choices:
    assert module.path is not None
    return resolver.store.choices(module.files, module.path)


def _choices_of(resolver: Resolver, module: Module, name: str) -> tuple[set[str], set[str]]:
    """The values that an enum, an alias or a table declares, and those that the code spells or tests for."""
    read, declared, tested = _choices_in(resolver, module), set[str](), set[str]()
    for holder, values in read["values"].items():
        # As `task` is looked up in SUPPORTED_TASKS and TASK_ALIASES.
        is_its_table = holder.isupper() and f"_{name}_" in f"_{holder.lower().removesuffix('s')}_"
        if is_its_table or holder in (name, f"{name}s"):
            keys = resolver.facts(module).get("names", {}).get(holder, {}).get("keys", ())
            (declared if is_its_table else tested).update(values, keys)
    for listings, found in ((read["lists"], declared), (read["tested"], tested)):
        for listing in listings.get(name, ()):
            found.update(_listed(resolver, resolver.follow(f":{listing}", module)))
    return declared, tested


def _listed(resolver: Resolver, found: Answer) -> set[str]:
    if not isinstance(found, Found) or not found.module or found.module.compiled or not found.module.path:
        return set()
    if found.kind != "value":
        return _enum_values(found) if _is_enum(found) else set()
    values = _choices_in(resolver, found.module)["values"].get(found.name.rpartition(".")[2], ())
    return {*found.facts.get("keys", ()), *values}


def _is_enum(found: Found) -> bool:
    return any(base.endswith("Enum") for base in found.facts.get("bases", ()))


def _enum_values(enum: Found) -> set[str]:
    spelled = (facts.get("default", "") for facts in enum.facts["members"].values())
    return {text[1:-1] for text in spelled if text.startswith("'")}
