"""Claims that combine others. All their parts are about one package."""

from collections.abc import Sequence
from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Claim, Context, Verdict
from regraft_compat.kinds import Kind


def any_of(verdicts: Sequence[Verdict]) -> Verdict:
    for wanted in (True, None):
        if matching := [verdict for verdict in verdicts if verdict.holds is wanted]:
            return next((verdict for verdict in matching if verdict.kind == Kind.FAULT), matching[0])
    return verdicts[0]._replace(message="; ".join(verdict.message for verdict in verdicts))


@dataclass(frozen=True, kw_only=True)
class AnyOf(Claim):
    parts: tuple[Claim, ...]

    def evaluate(self, context: Context) -> Verdict:
        return any_of([part.evaluate(context) for part in self.parts])


@dataclass(frozen=True, kw_only=True)
class AllOf(Claim):
    parts: tuple[Claim, ...]

    def evaluate(self, context: Context) -> Verdict:
        verdicts = [part.evaluate(context) for part in self.parts]
        for wanted in (False, None):
            if matching := [verdict for verdict in verdicts if verdict.holds is wanted]:
                return matching[0]._replace(message="; ".join(verdict.message for verdict in matching))
        return HOLDS


@dataclass(frozen=True, kw_only=True)
class Implies(Claim):
    condition: Claim
    then: Claim

    def evaluate(self, context: Context) -> Verdict:
        condition = self.condition.evaluate(context)
        if condition.holds is False:
            return Verdict(True, f"it is not needed: {condition.message}")
        verdict = self.then.evaluate(context)
        if verdict.holds or condition.holds:
            return verdict
        return condition._replace(message=f"{condition.message}; if so, {verdict.message}")
