"""Which releases have a name, how it changed, and where it went."""

from dataclasses import dataclass, field
from itertools import groupby

from regraft_compat.claims import moves
from regraft_compat.claims.evaluation import Claim, Context, Evaluator, Verdict
from regraft_compat.claims.names import not_found
from regraft_compat.errors import Exit
from regraft_compat.kinds import Kind
from regraft_compat.symbols.answers import Found, explain, presence
from regraft_compat.symbols.signatures import Signature, return_lengths, signature_of

_KIND_NAMES = {"def": "function", "instance": "instance attribute", "foreign": "import"}


@dataclass(frozen=True)
class Description(Claim):
    """Not a pin: its value says what the name is."""

    def evaluate(self, context: Context) -> Verdict:
        answer = context.resolver.resolve(self.symbol)
        if not isinstance(answer, Found):
            return not_found(self.symbol, answer)
        kind = (
            "method" if answer.owner and answer.kind == "def" else _KIND_NAMES.get(answer.kind, answer.kind)
        )
        details = {"kind": kind, "defined_at": answer.name, "deprecated": answer.deprecated}
        details["default" if kind == "field" else "value"] = answer.facts.get("default")
        if answer.kind == "def":
            if isinstance(signature := signature_of(context.resolver, answer, True), Signature):
                details["signature"] = str(signature)
            lengths = return_lengths(context.resolver, answer)
            details["returns"] = " or ".join(sorted(str(length) for length in lengths if length))
        return Verdict(presence(answer), explain(answer), value={k: v for k, v in details.items() if v})


@dataclass(frozen=True)
class Era:
    """Consecutive releases in which the name is the same."""

    versions: list[str]
    present: bool | None
    details: dict[str, str]
    message: str = ""
    moved_to: list[str] = field(default_factory=list)


@dataclass
class HistoryReport:
    symbol: str
    package: str
    eras: list[Era]
    exit: Exit
    warnings: list[str]


def history(evaluator: Evaluator, symbol: str, since: str | None = None) -> HistoryReport:
    claim = Description(symbol)
    package = evaluator.package_of(claim)
    releases = evaluator.catalog.tracked(package, since)
    verdicts = {
        release: found[claim]
        for release, found in evaluator.ask_all(dict.fromkeys(releases, (claim,))).items()
    }

    def shape(verdict: Verdict) -> tuple:
        details = dict(verdict.value or {})
        details["deprecated"] = "deprecated" in details  # a reworded warning is no change
        return verdict.holds, details, verdict.holds is None and verdict.message

    runs = [list(run) for _, run in groupby(releases, lambda release: shape(verdicts[release]))]
    homes = moves.locate(evaluator, ((run[0], symbol) for run in runs if verdicts[run[0]].holds is False))
    eras = []
    for run in runs:
        verdict, versions = verdicts[run[0]], [release.version for release in run]
        eras.append(
            Era(
                versions, verdict.holds, verdict.value or {}, verdict.message, homes.get((run[0], symbol), [])
            )
        )
    outcomes = {verdict.holds for verdict in verdicts.values()}
    if any(verdict.kind == Kind.FAULT for verdict in verdicts.values()) or (
        None in outcomes and True not in outcomes
    ):
        status = Exit.UNDETERMINED
    else:
        status = Exit.HOLDS if True in outcomes else Exit.BROKEN
    return HistoryReport(symbol, package, eras, status, list(evaluator.catalog.warnings))
