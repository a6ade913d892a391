"""Whether a base class still calls a method that a subclass overrides, and in a way that fits it."""

from collections.abc import Iterator
from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Context, Verdict
from regraft_compat.claims.names import AboutName, not_found
from regraft_compat.kinds import Kind
from regraft_compat.symbols import syntax
from regraft_compat.symbols.answers import Found, Unknown
from regraft_compat.symbols.classes import lineage, standard_object
from regraft_compat.symbols.definitions import parameters_of
from regraft_compat.symbols.resolver import Resolver
from regraft_compat.symbols.selfcalls import SelfCall
from regraft_compat.symbols.signatures import Signature

# The value of a verdict: the class lacks the method; has it, but never calls it; or only mentions its name.
ABSENT, IDLE, MENTIONED = "absent", "idle", "mentioned"


def parse_parameters(text: str) -> Signature:
    function = syntax.parse(f"def override({text}): ...").body[0]
    assert isinstance(function, syntax.Function)
    return Signature(tuple(parameters_of(function.args)))


def _is_readable(cls: Found | Unknown) -> bool:
    if isinstance(cls, Unknown):
        return False
    return not cls.module.compiled if cls.module else standard_object(cls) is not None


@dataclass(frozen=True)
class Members(AboutName):
    """Not a pin: its value lists the names that a class has or inherits."""

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        names: set[str] = set()
        for base in lineage(resolver, found):
            if isinstance(base, Found):
                names.update(base.facts.get("members", ()), base.facts.get("fields", ()))
            elif (verdict := not_found(self.symbol, base)).kind == Kind.FAULT:
                return verdict
        return Verdict(True, value=sorted(names))


@dataclass(frozen=True, kw_only=True)
class Override(AboutName):
    parameters: str = "*args, **kwargs"  # the override's, without `self`
    count: int | None = None  # of the values that it returns
    replaced: tuple[str, ...] = ()  # other methods that the subclass overrides without calling super()

    def evaluate(self, context: Context) -> Verdict:
        verdict = super().evaluate(context)
        owner, _, name = self.symbol.rpartition(".")
        if verdict.kind == Kind.REMOVED and isinstance(context.resolver.resolve(owner), Found):
            message = f"{owner} has no {name}, so an override of it is never called"
            return Verdict(False, message, Kind.OVERRIDE, self.symbol, ABSENT)
        return verdict

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        owner, _, name = self.symbol.rpartition(".")
        if found.receiver is None or found.module is None:
            return Verdict(None, f"{self.symbol} is not a method whose source can be read", Kind.OPAQUE)
        uses = [(cls, call) for cls, call in self._live_calls(resolver, found.receiver, name)]
        if not uses and not all(map(_is_readable, lineage(resolver, found.receiver))):
            return Verdict(None, f"a base class of {owner} has no source, and may call {name}", Kind.OPAQUE)
        if not uses:
            message = f"nothing in {owner} calls {name}, so an override of it has no effect there"
            return Verdict(False, message, Kind.OVERRIDE, self.symbol, IDLE)
        signature = parse_parameters(self.parameters)
        for cls, call in uses:
            if call.via != "self" or call.caller in self.replaced:
                continue
            problems = [p[1] for p in signature.mismatches(call.positional, call.keywords, call.spread)]
            if self.count and call.unpacked and self.count != call.unpacked:
                problems.append(f"returns {self.count} values where {call.unpacked} are unpacked")
            if problems:
                caller = f"{cls.name.rpartition('.')[2]}.{call.caller}"
                message = f"{caller} calls {name}, but the override " + " and ".join(problems)
                return Verdict(False, message, Kind.OVERRIDE, self.symbol)
        return HOLDS if any(call.via == "self" for _, call in uses) else Verdict(True, value=MENTIONED)

    def _live_calls(self, resolver: Resolver, cls: Found, name: str) -> Iterator[tuple[Found, SelfCall]]:
        shadowed: set[str] = set()  # methods of later bases that can no longer run
        for base in lineage(resolver, cls):
            if not isinstance(base, Found) or base.module is None or base.module.path is None:
                continue
            by_class = resolver.store.self_calls(base.module.files, base.module.path)
            own = by_class.get(str(base.facts["line"]), ())
            functions = (SelfCall(*call)._replace(via="other") for call in by_class["0"] if call[1] == name)
            dead = {name, *shadowed & base.facts["members"].keys()}
            adaptive = {
                caller for caller, callee, *_ in own if callee == "signature"
            }  # it suits any override
            for call in [*(SelfCall(*call) for call in own if call[1] == name), *functions]:
                if call.via != "super" and call.caller not in dead:
                    yield base, call._replace(via="other") if call.caller in adaptive else call
            delegated = {callee for _, callee, via, *_ in own if via != "self"}
            methods = {method for method, facts in base.facts["members"].items() if facts["kind"] == "def"}
            shadowed |= methods - delegated
