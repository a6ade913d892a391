"""Judge a project's uses of upstream in each release where they can be reached."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from packaging.version import Version

from regraft_compat.claims.evaluation import FAULT, Claim, Evaluator, Verdict, Verdicts
from regraft_compat.claims.names import Exists
from regraft_compat.claims.overrides import ABSENT, IDLE, MENTIONED, Members, Override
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


def without_own_methods(evaluator: Evaluator, uses: Sequence[Use], releases: Iterable[Release]) -> list[Use]:
    """Most methods of a subclass override nothing in any release. Asking once per base class shows which."""
    wanted: dict[Claim, set[str]] = defaultdict(set)
    for use in uses:
        if isinstance(use.claim, Override):
            owner, _, name = use.claim.symbol.rpartition(".")
            wanted[Members(owner)].add(name)
    known: dict[Claim, set[str]] = defaultdict(set)

    def learn(bases: Iterable[Claim], releases: Iterable[Release]) -> None:
        questions = {r: [base for base in bases if evaluator.package_of(base) == r.package] for r in releases}
        for verdicts in evaluator.ask_all({r: bases for r, bases in questions.items() if bases}).values():
            for base, verdict in verdicts.items():
                known[base].update(wanted[base] if verdict.kind == FAULT else verdict.value or ())

    learn(wanted, releases)
    open_bases = [base for base in known if wanted[base] - known[base]]
    packages = sorted(set(map(evaluator.package_of, open_bases)))
    learn(open_bases, [release for name in packages for release in _one_per_series(evaluator, name)])
    kept = []
    for use in uses:
        if isinstance(claim := use.claim, Override):
            owner, _, name = claim.symbol.rpartition(".")
            if name in (names := known[Members(owner)]):
                replaced = tuple(other for other in claim.replaced if other in names)
                kept.append(replace(use, claim=replace(claim, replaced=replaced)))
        else:
            kept.append(use)
    return kept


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
        if any(each.verdicts[release].holds is False for release in _unwitnessed(each.verdicts, {})):
            claims[evaluator.package_of(each.claim)].add(each.claim)
    answers = evaluator.ask_all(
        {r: claims[name] for name in claims for r in _one_per_series(evaluator, name)}
    )
    for each in judged:
        past = {r: verdicts[each.claim] for r, verdicts in answers.items() if each.claim in verdicts}
        fault = next((verdict for verdict in past.values() if verdict.kind == FAULT), None)
        if each.role == "model":
            first = _earliest(past | each.verdicts, lambda verdict: bool(verdict.holds))
            message = f"{each.claim.symbol} comes later, so this function cannot run for that model"
            for release, verdict in each.verdicts.items():
                if verdict.holds is False and first and release.order < first:
                    each.verdicts[release] = Verdict(True, message, NEWER_MODEL)
            continue
        for release in _unwitnessed(each.verdicts, past):
            del each.verdicts[release]
            each.verdicts |= {release: fault} if fault else {}


def _unwitnessed(verdicts: dict[Release, Verdict], others: dict[Release, Verdict]) -> list[Release]:
    """The releases in which a use fails, but nothing shows that it ever depended on upstream."""

    def depends(verdict: Verdict) -> bool:
        return bool(verdict.holds) or (verdict.kind == "override" and verdict.value is None)

    evidence = others | verdicts
    ever = any(map(depends, evidence.values()))
    called = _earliest(evidence, lambda verdict: depends(verdict) and verdict.value != MENTIONED)
    present = _earliest(evidence, lambda verdict: verdict.value == IDLE)

    def is_witnessed(release: Release, verdict: Verdict) -> bool:
        # Anyone may call a method, so its being idle is a break only if the class once called it.
        # An edited copy states the version that it was made from, hence <=.
        since = called if verdict.value == IDLE else present
        return (ever and verdict.value != IDLE) or (since is not None and since <= release.order)

    failing = ((r, verdict) for r, verdict in verdicts.items() if not verdict.holds and verdict.kind != FAULT)
    return [release for release, verdict in failing if not is_witnessed(release, verdict)]


def _earliest(verdicts: Mapping[Release, Verdict], test: Callable[[Verdict], bool]) -> Version | None:
    return min((release.order for release, verdict in verdicts.items() if test(verdict)), default=None)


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
