"""How upstream changed the methods that a project rewrites, replaces or overrides."""

import difflib
from collections.abc import Sequence

from regraft_compat.checks.findings import Judged
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.claims.names import Anchor, Source
from regraft_compat.claims.overrides import Override
from regraft_compat.claims.rewrites import Fits
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.sources.files import Release


def between(
    config: Config, evaluator: Evaluator, uses: Sequence[Judged], old: Release, new: Release
) -> dict[str, str]:
    claims = [Source(symbol) for symbol in _patched(config, uses, old.package, old, new)]
    answers, diffs = evaluator.ask_all({old: claims, new: claims}), {}
    for claim in claims:
        verdicts = [answers[release][claim] for release in (old, new)]
        if faults := [verdict.message for verdict in verdicts if verdict.kind == Kind.FAULT]:
            raise Unavailable(faults[0])
        before, after = ((verdict.value or "").splitlines(keepends=True) for verdict in verdicts)
        if diff := "".join(
            difflib.unified_diff(before, after, f"{claim.symbol} in {old}", f"{claim.symbol} in {new}")
        ):
            diffs[claim.symbol] = diff
    return diffs


def _patched(config: Config, uses: Sequence[Judged], name: str, *releases: Release) -> list[str]:
    symbols = {use.claim.symbol for use in uses if use.role == "monkeypatch"}
    for claim in [*(form for pin in config.pins for form in pin.forms), *(use.claim for use in uses)]:
        if isinstance(claim, Fits):
            symbols |= {rule.target for r in releases for rule in claim.patch.rules_for({name: r.version})}
        elif isinstance(claim, Override | Anchor):
            symbols.add(claim.symbol)
    return sorted(symbol for symbol in symbols if symbol.partition(".")[0] == config.packages[name].module)
