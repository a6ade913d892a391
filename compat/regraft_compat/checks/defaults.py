"""Defaults that change under a project's calls."""

from collections import defaultdict

from regraft_compat.checks.findings import Judged
from regraft_compat.claims.evaluation import HOLDS, Evaluator, Verdict
from regraft_compat.claims.names import Call, Default, Defaults
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.sources.files import Release
from regraft_compat.symbols.defaults import same_value


def changed_defaults(evaluator: Evaluator, judged: list[Judged], against: bool) -> list[Judged]:
    """Defaults that a call leaves in force, compared with those of the oldest supported release."""
    calls = [(each, each.claim) for each in judged if isinstance(each.claim, Call) and not each.claim.spread]
    questions: dict[Release, set] = defaultdict(set)
    compared = []
    for each, call in calls:
        releases = list(each.verdicts)
        if against:
            try:
                releases.insert(0, evaluator.catalog.supported(releases[0].package)[0])
            except Unavailable as error:
                evaluator.catalog.warn(f"{error}; defaults are not compared with the supported releases")
        question = Defaults(call.symbol, on_instance=call.on_instance)
        compared.append((each, call, question, releases))
        for release in releases:
            questions[release].add(question)
    answers, changed = evaluator.ask_all(questions), []
    for each, call, question, releases in compared:
        first: dict[str, tuple[Release, str]] = {}
        verdicts: dict[str, dict[Release, Verdict]] = defaultdict(dict)
        for release in releases:
            for name, (position, default) in (answers[release][question].value or {}).items():
                if name not in call.keywords and (position is None or position >= call.positional):
                    baseline, was = first.setdefault(name, (release, default))
                    subject = f"{call.symbol}.{name}"
                    message = f"{subject} is left at its default, {default}; in {baseline} it was {was}"
                    if release in each.verdicts and release not in each.unsure:
                        verdicts[name][release] = (
                            HOLDS
                            if same_value(default, was)
                            else Verdict(False, message, Kind.DEFAULT, subject)
                        )
        for name, by_release in verdicts.items():
            if not all(verdict.holds for verdict in by_release.values()):
                claim = Default(call.symbol, on_instance=call.on_instance, keyword=name, value=first[name][1])
                changed.append(Judged(claim, "call", each.places, by_release))
    return changed
