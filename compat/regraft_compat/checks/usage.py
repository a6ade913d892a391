"""Judge a project's uses of upstream in each release where they can be reached."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from regraft_compat.claims.evaluation import FAULT, Claim, Evaluator, Verdict, Verdicts
from regraft_compat.claims.names import Exists
from regraft_compat.claims.overrides import ABSENT, IDLE, MENTIONED
from regraft_compat.errors import Unavailable
from regraft_compat.scanning.guards import Guard, atoms, conjuncts, negate, reachable
from regraft_compat.scanning.values import Location, Role, Use
from regraft_compat.sources.files import Release

# Kinds of verdict on a use that would fail, but may never run.
GUARDED, NEWER_MODEL = "guarded", "model"
_NEED_A_WITNESS = ("member", "monkeypatch", "override", "edited-anchor", "model")


@dataclass
class Judged:
    """Uses that differ only in where they are."""

    claim: Claim
    role: Role
    places: list[Location]
    verdicts: dict[Release, Verdict]
    unsure: set[Release] = field(default_factory=set)  # in which it may not be reached


def group(uses: Sequence[Use]) -> dict[tuple[Claim, Role, Guard], list[Location]]:
    patches = [use for use in uses if use.role in ("monkeypatch", "polyfill")]
    polyfills = {
        use for use in patches if use.role == "polyfill" or negate(use.claim) in conjuncts(use.guard)
    }
    supplied = {use.claim for use in polyfills}
    assigned = supplied | {use.claim for use in patches if use.claim not in conjuncts(use.guard)}
    groups: dict[tuple[Claim, Role, Guard], list[Location]] = defaultdict(list)
    for use in uses:
        own = assigned if use.role in ("read", "member") else supplied if use.role == "import" else ()
        if use.claim not in own and not (polyfills and use in polyfills):
            groups[use.claim, use.role, use.guard].append(use.where)
    return groups


def claims_of(uses: Iterable[Use], module: str) -> set[Claim]:
    own = {(use.claim, use.guard) for use in uses if use.claim.module == module}
    tested = {
        atom for _, guard in own for atom in atoms(guard) if isinstance(atom, Claim) and atom.module == module
    }
    return {claim for claim, _ in own} | tested


def judge(evaluator: Evaluator, uses: Sequence[Use], answers: Mapping[Release, Verdicts]) -> list[Judged]:
    """`answers` has a verdict on each of `claims_of` the uses."""
    by_module: dict[str, list[Release]] = defaultdict(list)
    for release in answers:
        by_module[evaluator.catalog.packages[release.package].module].append(release)
    judged, reached = [], {}
    for (claim, role, guard), places in group(uses).items():
        if (claim.module, guard) not in reached:
            releases = by_module[claim.module]
            reached[claim.module, guard] = {
                r: reachable(guard, claim.module, r.version, answers[r]) for r in releases
            }
        sure = reached[claim.module, guard]
        verdicts = {
            release: answers[release][claim]
            for release in sure
            if sure[release] or (sure[release] is None and answers[release][claim].holds is False)
        }
        if role == "extension":  # the project calls it itself, so it matters only how the base does
            verdicts = {r: verdict for r, verdict in verdicts.items() if verdict.value not in (ABSENT, IDLE)}
        judged.append(Judged(claim, role, places, verdicts, {r for r in verdicts if not sure[r]}))
    _ask_witnesses(evaluator, [each for each in judged if each.role in _NEED_A_WITNESS])
    for each in judged:
        for release in each.unsure & each.verdicts.keys():
            if (verdict := each.verdicts[release]).holds is False:
                message = f"{verdict.message}; whether this line runs there cannot be told"
                each.verdicts[release] = Verdict(None, message, GUARDED, verdict.subject)
    return [each for each in judged if each.verdicts]


def _ask_witnesses(evaluator: Evaluator, judged: list[Judged]) -> None:
    """A method that no release ever had or called is the project's own, not an override that broke."""
    claims: dict[str, set[Claim]] = defaultdict(set)
    for each in judged:
        if any(v.holds is False and not _is_witnessed(r, v, each.verdicts) for r, v in each.verdicts.items()):
            claims[evaluator.package_of(each.claim)].add(each.claim)
    answers = evaluator.ask_all(
        {r: claims[name] for name in claims for r in _one_per_series(evaluator, name)}
    )
    for each in judged:
        past = {r: verdicts[each.claim] for r, verdicts in answers.items() if each.claim in verdicts}
        fault = next((verdict for verdict in past.values() if verdict.kind == FAULT), None)
        past |= each.verdicts
        for release, verdict in [*each.verdicts.items()]:
            if verdict.holds or verdict.kind == FAULT:
                continue
            if each.role == "model":
                if (
                    verdict.holds is False
                    and not any(v.holds for v in _before(release, past))
                    and any(v.holds for v in past.values())
                ):
                    message = f"{each.claim.symbol} comes later, so this function cannot run for that model"
                    each.verdicts[release] = Verdict(True, message, NEWER_MODEL)
            elif not _is_witnessed(release, verdict, past):
                del each.verdicts[release]
                each.verdicts |= {release: fault} if fault else {}


def _is_witnessed(release: Release, verdict: Verdict, past: Mapping[Release, Verdict]) -> bool:
    def depends(other: Verdict) -> bool:
        return bool(other.holds) or (other.kind == "override" and other.value is None)

    if verdict.value == IDLE:  # anyone may call a method, so it is a break only if the class once did
        return any(depends(other) and other.value != MENTIONED for other in _before(release, past))
    return any(map(depends, past.values())) or any(other.value == IDLE for other in _before(release, past))


def _before(release: Release, verdicts: Mapping[Release, Verdict]) -> Iterator[Verdict]:
    # A copy may state the version of the release that it was made from.
    return (v for other, v in verdicts.items() if other != release and other.order <= release.order)


def _one_per_series(evaluator: Evaluator, name: str) -> list[Release]:
    try:
        releases = evaluator.catalog.tracked(name)
    except Unavailable as error:
        evaluator.catalog.warn(
            f"{error}; overrides and monkeypatches of {name} are not compared with its past"
        )
        return []
    return [next(run) for _, run in groupby(releases, lambda release: release.version.split(".")[:2])]


def is_undecidable_by_nature(claim: Claim, verdict: Verdict) -> bool:
    """Attributes of a run-time object and signatures of compiled code are beyond any reading of source."""
    return verdict.holds is None and (
        verdict.kind == "opaque" or (verdict.kind not in (FAULT, GUARDED) and not isinstance(claim, Exists))
    )
