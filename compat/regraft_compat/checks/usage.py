"""Judge a project's uses of upstream in each release where they can be reached."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from regraft_compat.checks import other_releases
from regraft_compat.checks.findings import Judged
from regraft_compat.claims.evaluation import Claim, Evaluator, Verdict, Verdicts
from regraft_compat.claims.loose_anchors import HasPlace, LooseAnchor
from regraft_compat.claims.names import Exists, Keyword
from regraft_compat.claims.overrides import ABSENT, IDLE, Members, Override
from regraft_compat.kinds import Kind
from regraft_compat.scanning.guards import Guard, Reachability, atoms, conjuncts, negate
from regraft_compat.scanning.values import Location, Role, Use
from regraft_compat.sources.files import Release


def without_own_methods(evaluator: Evaluator, uses: Sequence[Use], releases: Iterable[Release]) -> list[Use]:
    """Most methods of a subclass override nothing in any release. Asking once per base class shows which."""
    releases = [*releases]
    uses = _without_misplaced_anchors(evaluator, uses, {release.package for release in releases})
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
                known[base].update(wanted[base] if verdict.kind == Kind.FAULT else verdict.value or ())

    learn(wanted, releases)
    open_bases = [base for base in known if wanted[base] - known[base]]
    packages = sorted(set(map(evaluator.package_of, open_bases)))
    learn(open_bases, [r for name in packages for r in other_releases.one_per_series(evaluator, name)])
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


def _without_misplaced_anchors(evaluator: Evaluator, uses: Sequence[Use], packages: set[str]) -> list[Use]:
    """A rewriter is for a package only if some release of it has a module or a class of that name."""
    places = {c: HasPlace(c.symbol, place=c.place) for use in uses if isinstance(c := use.claim, LooseAnchor)}
    questions: dict[Release, set[Claim]] = {}
    for name in packages.intersection(map(evaluator.package_of, places)):
        own: set[Claim] = {place for place in places.values() if evaluator.package_of(place) == name}
        questions |= dict.fromkeys(other_releases.one_per_series(evaluator, name), own)
    answers = evaluator.ask_all(questions).values()
    found = {
        place for verdicts in answers for place, verdict in verdicts.items() if verdict.holds is not False
    }
    return [use for use in uses if not isinstance(use.claim, LooseAnchor) or places[use.claim] in found]


def group(uses: Sequence[Use]) -> dict[tuple[Claim, Role, Guard, bool], list[Location]]:
    patches = [use for use in uses if use.role in ("monkeypatch", "polyfill")]
    polyfills = {
        use for use in patches if use.role == "polyfill" or negate(use.claim) in conjuncts(use.guard)
    }
    supplied = {use.claim for use in polyfills}
    assigned = supplied | {use.claim for use in patches if use.claim not in conjuncts(use.guard)}
    required = {use.claim for use in uses if use.role.endswith("anchor") and _is_required(use)}
    groups: dict[tuple[Claim, Role, Guard, bool], list[Location]] = defaultdict(list)
    for use in uses:
        own = assigned if use.role in ("read", "member") else supplied if use.role == "import" else ()
        own = required if use.role == "tested-anchor" else own
        if use.claim not in own and not (polyfills and use in polyfills):
            groups[use.claim, use.role, use.guard, use.optional].append(use.where)
    return groups


def _is_required(use: Use) -> bool:
    return use.role != "tested-anchor" and use.claim not in conjuncts(use.guard)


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
    reach = {
        module: Reachability(module, [(release.version, answers[release]) for release in releases])
        for module, releases in by_module.items()
    }
    judged = []
    columns: dict[Claim, list[Verdict]] = {}
    for (claim, role, guard, optional), places in group(uses).items():
        if claim.module not in reach:
            continue
        releases, sure = by_module[claim.module], reach[claim.module].of(guard)
        if claim not in columns:
            columns[claim] = [answers[release][claim] for release in releases]
        rows = [*zip(releases, columns[claim], sure, strict=True)]
        verdicts = {r: v for r, v, runs in rows if runs or (runs is None and v.holds is False)}
        if role == "extension":  # the project calls it itself, so it matters only how the base does
            verdicts = {r: verdict for r, verdict in verdicts.items() if verdict.value not in (ABSENT, IDLE)}
        if role == "result":
            verdicts = {release: _as_result(verdict) for release, verdict in verdicts.items()}
        unsure = {release for release, _, runs in rows if runs is None and release in verdicts}
        is_tested = isinstance(claim, Keyword) and any(
            isinstance(atom, Keyword) and atom.keyword == claim.keyword for atom in atoms(guard)
        )
        judged.append(Judged(claim, role, places, verdicts, unsure, optional, is_tested))
    other_releases.weigh(evaluator, judged)
    for each in judged:
        for release in each.unsure & each.verdicts.keys():
            if (verdict := each.verdicts[release]).holds is False:
                message = f"{verdict.message}; whether this line runs there cannot be told"
                each.verdicts[release] = Verdict(None, message, Kind.GUARDED, verdict.subject)
    return [each for each in judged if each.verdicts]


def _as_result(verdict: Verdict) -> Verdict:
    if verdict.kind != Kind.DEFAULT:
        is_settled = verdict.kind == Kind.FAULT or verdict.holds
        return verdict if is_settled else Verdict(None, verdict.message, Kind.OPAQUE)
    message = f"{verdict.message}, so the result cannot be used like this"
    return verdict._replace(kind=Kind.RESULT, message=message)


def is_undecidable_by_nature(claim: Claim, verdict: Verdict) -> bool:
    """Attributes of a run-time object and signatures of compiled code are beyond any reading of source."""
    return verdict.holds is None and (
        verdict.kind == Kind.OPAQUE
        or (verdict.kind not in (Kind.FAULT, Kind.GUARDED) and not isinstance(claim, Exists))
    )
