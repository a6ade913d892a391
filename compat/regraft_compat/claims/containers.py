"""Whether a project and upstream agree on an attribute being a list, a set or a dict."""

from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Context, Verdict
from regraft_compat.claims.names import AboutName
from regraft_compat.kinds import Kind
from regraft_compat.symbols.answers import Found
from regraft_compat.symbols.classes import lineage
from regraft_compat.symbols.resolver import Resolver

_METHODS = {kind.__name__: set(dir(kind)) for kind in (list, tuple, set, dict)}


@dataclass(frozen=True, kw_only=True)
class Container(AboutName):
    container: str = ""  # what the project puts there
    method: str = ""  # or what it calls on the one that upstream puts there

    def evaluate(self, context: Context) -> Verdict:
        verdict = super().evaluate(context)  # a missing name is the project's own, or has another claim
        return verdict if verdict.kind in (Kind.CONTAINER, Kind.FAULT) else HOLDS

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        problem, declared = "", found.facts.get("containers", [])
        if self.method and declared and not any(self.method in _METHODS[each] for each in declared):
            problem = f"is a {' or '.join(declared)}, which has no {self.method}()"
        elif (
            self.container
            and declared
            and {each == "dict" for each in declared} == {self.container != "dict"}
        ):
            problem = f"is a {' or '.join(declared)}, and the project makes it a {self.container}"
        for base in (
            lineage(resolver, found.receiver)
            if found.receiver and self.container not in ("", *declared)
            else ()
        ):
            if isinstance(base, Found) and base.module and base.module.path and not problem:
                by_class = resolver.store.attribute_methods(base.module.files, base.module.path)
                called = by_class.get(str(base.facts["line"]), {}).get(found.name.rpartition(".")[2], ())
                lacking = set().union(*_METHODS.values()).intersection(called) - _METHODS.get(
                    self.container, set()
                )
                if lacking:
                    problem = f"is made a {self.container}, but {base.name} calls its {min(lacking)}()"
        return Verdict(False, f"{self.symbol} {problem}", Kind.CONTAINER, self.symbol) if problem else HOLDS
