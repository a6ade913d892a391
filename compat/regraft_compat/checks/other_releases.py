"""Weigh a use that fails in one release against the package's other releases."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from packaging.version import Version

from regraft.core.caps import within
from regraft_compat.checks.findings import Judged
from regraft_compat.claims.evaluation import HOLDS, Claim, Evaluator, Verdict
from regraft_compat.claims.names import UNREAD, Call, Exists, Keyword, NotDeprecated
from regraft_compat.claims.overrides import IDLE, MENTIONED
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.sources.files import Release
from regraft_compat.versions import ceiling

Evidence = dict[Release, Verdict]

# A name that no release ever had is the project's own, not a dependency that broke.
_MAY_BE_ITS_OWN = ("member", "monkeypatch", "override", "edited-anchor", "result")
_MAY_MISS = ("tested-anchor", "loose-anchor")
_OF_A_MODEL = re.compile(r"^transformers\.(\w+\.)*(?!PreTrainedModel\.)\w+(For[A-Z]\w+|Model)\.\w+$")
_IDLE_WITHOUT_IT = ("monkeypatch", "override")
_REJECT_WHAT_IS_LEFT = ("from_pretrained", "from_config", "generate")
_LACKS = {Kind.REMOVED, Kind.KEYWORD, Kind.REQUIRED, Kind.ARGUMENTS, Kind.RETURNS, Kind.OVERRIDE, Kind.ANCHOR}
_LACKS |= {Kind.VALUE, Kind.UNLISTED, Kind.KEY, Kind.CONTAINER}


def weigh(evaluator: Evaluator, judged: list[Judged]) -> None:
    doubtful = [each for each in judged if _needs_evidence(each)]
    claims: dict[str, set[Claim]] = defaultdict(set)
    for each in doubtful:
        claims[evaluator.package_of(each.claim)].add(each.claim)
    answers = evaluator.ask_all({r: claims[name] for name in claims for r in one_per_series(evaluator, name)})
    for each in doubtful:
        past = {r: verdicts[each.claim] for r, verdicts in answers.items() if each.claim in verdicts}
        supported = evaluator.catalog.packages[evaluator.package_of(each.claim)].supported
        if each.role == "model":
            _excuse_older(each, past, Kind.NEWER_MODEL, "so this function cannot run for that model")
        elif each.role in _MAY_MISS:
            _keep_losses(each, past, supported)
        else:
            if each.role in _MAY_BE_ITS_OWN:
                # An object may have names of its own, which a release above the cap happens to take up.
                cap = ceiling(supported) if each.role == "member" and isinstance(each.claim, Exists) else ""
                _drop_own_names(each, {r: v for r, v in past.items() if within(r.version, cap)})
                _doubt_models_class(evaluator, each)
            if _may_wait(each) and any(
                v.holds is not False and within(r.version, supported)
                for r, v in (past | each.verdicts).items()
            ):
                _excuse_older(each, past, Kind.NEWER, _consequence(each))
            _fail_unread(each, past)
            _doubt_receiver(each, past)
    _drop_other_spellings([each for each in doubtful if each.role == "monkeypatch"])


def _needs_evidence(each: Judged) -> bool:
    verdicts = each.verdicts.values()
    if any(verdict.value == UNREAD for verdict in verdicts):
        return True
    if each.role in _MAY_BE_ITS_OWN and not any(verdict.holds is False for verdict in verdicts):
        return bool(_without_precedent(each.verdicts, {}))  # what is undecided stays so in any range
    is_doubtful = each.role in (*_MAY_BE_ITS_OWN, *_MAY_MISS, "model") or _may_wait(each) or _is_method(each)
    return is_doubtful and any(verdict.holds is False for verdict in verdicts)


def _may_wait(each: Judged) -> bool:
    """Whether the project can do without this use in releases that do not have the name yet."""
    return (each.optional or each.role in _IDLE_WITHOUT_IT) and not isinstance(each.claim, NotDeprecated)


def _consequence(each: Judged) -> str:
    if each.role in _IDLE_WITHOUT_IT:
        return f"so this {each.role} does nothing before that"
    return "and this line runs only under a condition"


def _excuse_older(each: Judged, past: Evidence, kind: Kind, consequence: str) -> None:
    first = _earliest(past | each.verdicts, lambda v: v.holds is not False and v.kind != Kind.FAULT)
    for release, verdict in each.verdicts.items():
        if verdict.holds is False and verdict.kind in _LACKS and first and release.order < first:
            name = verdict.subject or each.claim.symbol
            message = f"{name} works like this only from {first} on, {consequence}"
            is_repeat = isinstance(each.claim, Call) and verdict.kind == Kind.KEYWORD  # `Keyword` tells it
            each.verdicts[release] = HOLDS if is_repeat else Verdict(True, message, kind, verdict.subject)


def _drop_own_names(each: Judged, past: Evidence) -> None:
    fault = next((verdict for verdict in past.values() if verdict.kind == Kind.FAULT), None)
    for release in _without_precedent(each.verdicts, past):
        del each.verdicts[release]
        each.verdicts |= {release: fault} if fault else {}


def _doubt_models_class(evaluator: Evaluator, each: Judged) -> None:
    """Models are wrapped, patched and wrongly annotated. Their class is sure only where the code works."""
    claim, failing = each.claim, [r for r, verdict in each.verdicts.items() if verdict.kind == Kind.REMOVED]
    if not (failing and _OF_A_MODEL.search(claim.symbol)) or any(v.holds for v in each.verdicts.values()):
        return
    with suppress(Unavailable):
        allowed = evaluator.catalog.supported(evaluator.package_of(claim))
        answers = evaluator.ask_all({release: [claim] for release in (allowed[0], allowed[-1])})
        for release in failing if not any(found[claim].holds for found in answers.values()) else ():
            each.verdicts[release] = each.verdicts[release]._replace(holds=True, kind=Kind.UNCONFIRMED)


def _is_method(each: Judged) -> bool:
    is_bound = isinstance(each.claim, Keyword | Call) and each.claim.on_instance
    return is_bound and each.claim.symbol.split(".")[-2:][0][:1].isupper()


def _doubt_receiver(each: Judged, past: Evidence) -> None:
    """If a method never took this call, the variable also holds objects of another class."""
    if _is_method(each) and past and all(v.holds is False for v in (past | each.verdicts).values()):
        kinds = (Kind.KEYWORD,) if isinstance(each.claim, Keyword) else (Kind.REQUIRED, Kind.ARGUMENTS)
        failing = {release: verdict for release, verdict in each.verdicts.items() if verdict.kind in kinds}
        each.verdicts |= {r: v._replace(holds=True, kind=Kind.UNCONFIRMED) for r, v in failing.items()}


def _keep_losses(each: Judged, past: Evidence, supported: str) -> None:
    """A project with a cap has lived with every miss below it. What goes missing above it is news."""
    evidence = past | each.verdicts
    first = _earliest(evidence, lambda verdict: bool(verdict.holds))
    cap = ceiling(supported)
    allowed = sorted((r for r in evidence if within(r.version, cap)), key=lambda release: release.order)
    for release, verdict in [*each.verdicts.items()]:
        if verdict.holds or verdict.kind == Kind.FAULT:
            continue
        if verdict.holds is None or first is None or release.order < first:
            del each.verdicts[release]
        elif cap and allowed and evidence[allowed[-1]].holds and not within(release.version, cap):
            continue
        elif cap or each.role == "tested-anchor":
            each.verdicts[release] = Verdict(True, verdict.message, Kind.SKIPPED, verdict.subject)


def _fail_unread(each: Judged, past: Evidence) -> None:
    """A keyword that a function once looked for is lost, though its **kwargs still take it."""
    claim, unread = each.claim, [r for r, verdict in each.verdicts.items() if verdict.value == UNREAD]
    first = _earliest(past | each.verdicts, lambda verdict: bool(verdict.holds) and verdict.value != UNREAD)
    lost = [release for release in unread if first and first < release.order]
    if not (lost and isinstance(claim, Keyword)) or each.is_tested:
        return
    if claim.symbol.rpartition(".")[2] in _REJECT_WHAT_IS_LEFT:
        each.claim = replace(claim, named=True)
        each.verdicts = {r: verdict for r, verdict in each.verdicts.items() if r not in unread}
        each.verdicts |= dict.fromkeys(lost, claim.unread())
    else:
        each.verdicts |= dict.fromkeys(lost, claim.unread()._replace(holds=True, kind=Kind.IGNORED))


def _drop_other_spellings(patches: list[Judged]) -> None:
    """Neighbouring lines that set a name under its old and its new spelling cover each other."""
    nearby: dict[tuple[str, str, int], list[Judged]] = defaultdict(list)
    for each in patches:
        for place in each.places:
            nearby[each.claim.symbol.rpartition(".")[0], place.file, place.line].append(each)
    works = {id(each): {r for r, v in each.verdicts.items() if v.holds and not v.kind} for each in patches}
    for (owner, file, line), here in [*nearby.items()]:
        for one, other in ((a, b) for a in here for b in nearby.get((owner, file, line + 1), ())):
            if not works[id(one)] & works[id(other)]:
                for each, cover in ((one, other), (other, one)):
                    each.verdicts = {r: v for r, v in each.verdicts.items() if r not in works[id(cover)]}


def _without_precedent(verdicts: dict[Release, Verdict], others: dict[Release, Verdict]) -> list[Release]:
    """The releases in which a use fails, but nothing shows that it ever depended on upstream."""

    def depends(verdict: Verdict) -> bool:
        return bool(verdict.holds) or (verdict.kind == Kind.OVERRIDE and verdict.value is None)

    evidence = others | verdicts
    ever = any(map(depends, evidence.values()))
    called = _earliest(evidence, lambda verdict: depends(verdict) and verdict.value != MENTIONED)
    present = _earliest(evidence, lambda verdict: verdict.value == IDLE)

    def has_precedent(release: Release, verdict: Verdict) -> bool:
        # Anyone may call a method, so its being idle is a break only if the class once called it.
        # An edited copy states the version that it was made from, hence <=.
        since = called if verdict.value == IDLE else present
        return (ever and verdict.value != IDLE) or (since is not None and since <= release.order)

    failing = (
        (r, verdict) for r, verdict in verdicts.items() if not verdict.holds and verdict.kind != Kind.FAULT
    )
    return [release for release, verdict in failing if not has_precedent(release, verdict)]


def _earliest(verdicts: Mapping[Release, Verdict], test: Callable[[Verdict], bool]) -> Version | None:
    return min((release.order for release, verdict in verdicts.items() if test(verdict)), default=None)


def one_per_series(evaluator: Evaluator, name: str) -> list[Release]:
    try:
        releases = evaluator.catalog.tracked(name)
    except Unavailable as error:
        evaluator.catalog.warn(f"{error}; uses of {name} are not compared with its past")
        return []
    return [next(run) for _, run in groupby(releases, lambda release: release.version.split(".")[:2])]
