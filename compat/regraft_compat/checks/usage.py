"""Judge a project's uses of upstream in each release where they can be reached."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from regraft_compat.claims.evaluation import FAULT, Claim, Evaluator, Verdict, Verdicts
from regraft_compat.claims.names import Exists
from regraft_compat.claims.overrides import UNCALLED
from regraft_compat.errors import Unavailable
from regraft_compat.scanning.guards import Guard, atoms, reachable
from regraft_compat.scanning.values import Location, Role, Use
from regraft_compat.sources.files import Release

_NEED_A_WITNESS = ("member", "monkeypatch", "override", "edited-anchor")


@dataclass
class Judged:
    """Uses that differ only in where they are."""

    claim: Claim
    role: Role
    places: list[Location]
    verdicts: dict[Release, Verdict]


def group(uses: Sequence[Use]) -> dict[tuple[Claim, Role, Guard], list[Location]]:
    assigned = {use.claim for use in uses if use.role == "monkeypatch"}
    groups: dict[tuple[Claim, Role, Guard], list[Location]] = defaultdict(list)
    for use in uses:
        if not (use.role in ("read", "member") and use.claim in assigned):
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
            reached[claim.module, guard] = [
                r for r in releases if reachable(guard, claim.module, r.version, answers[r])
            ]
        verdicts = {release: answers[release][claim] for release in reached[claim.module, guard]}
        if role == "extension":  # the project calls it itself, so it matters only how the base does
            verdicts = {
                release: verdict for release, verdict in verdicts.items() if verdict.value != UNCALLED
            }
        if verdicts:
            judged.append(Judged(claim, role, places, verdicts))
    return _witnessed(evaluator, judged)


def _witnessed(evaluator: Evaluator, judged: list[Judged]) -> list[Judged]:
    """A method that no release ever had or called is the project's own, not an override that broke."""

    def shows_dependency(verdict: Verdict) -> bool:
        misfit = verdict.kind == "override" and verdict.value != UNCALLED
        return bool(verdict.holds) or misfit or verdict.kind == FAULT

    doubtful = [
        j for j in judged if j.role in _NEED_A_WITNESS and not any(map(shows_dependency, j.verdicts.values()))
    ]
    claims: dict[str, set[Claim]] = defaultdict(set)
    for each in doubtful:
        if any(verdict.holds is False for verdict in each.verdicts.values()):
            claims[evaluator.package_of(each.claim)].add(each.claim)
    questions = {release: claims[name] for name in claims for release in _one_per_series(evaluator, name)}
    faults: Verdicts = {}
    confirmed: set[Claim] = set()
    for verdicts in evaluator.ask_all(questions).values():
        faults |= {claim: verdict for claim, verdict in verdicts.items() if verdict.kind == FAULT}
        confirmed |= {
            c for c, verdict in verdicts.items() if shows_dependency(verdict) and verdict.kind != FAULT
        }
    dropped = set()
    for each in doubtful:
        if each.claim not in confirmed and each.claim in faults:
            each.verdicts = dict.fromkeys(each.verdicts, faults[each.claim])
        elif each.claim not in confirmed:
            dropped.add(id(each))
    return [each for each in judged if id(each) not in dropped]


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
        verdict.kind == "opaque" or (verdict.kind != FAULT and not isinstance(claim, Exists))
    )
