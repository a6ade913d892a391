"""[[known]] for a scan, and what a scan accepts as known breaks for a check."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from regraft.core.caps import within
from regraft_compat.checks.findings import Judged
from regraft_compat.checks.suppressions.inline import ignores_in
from regraft_compat.claims.evaluation import Claim, Verdict
from regraft_compat.claims.names import Call, Keyword
from regraft_compat.claims.pins import KnownBreak, label
from regraft_compat.kinds import Kind
from regraft_compat.project.config import Config
from regraft_compat.scanning.values import Location
from regraft_compat.sources.files import Release


def pin_namer(config: Config) -> Callable[[Claim], list[str]]:
    """For a claim: the pin that is derived from its use, then those that are written for it."""
    written: dict[tuple[Claim, ...], list[str]] = defaultdict(list)
    for pin in config.pins:
        written[pin.forms].append(pin.name)
    return lambda claim: [f"uses:{label(claim)}", *written.get((claim,), ())]


def reason_for(known: Sequence[KnownBreak], pins: Sequence[str], version: str) -> str | None:
    return next((each.reason for each in known if each.pin in pins and within(version, each.versions)), None)


def implied_known(config: Config, judged: Sequence[Judged]) -> Iterator[KnownBreak]:
    """A derived pin's break is accepted if a scan would suppress it at each of its places."""
    failing: dict[tuple[str, Release], list[tuple[Judged, Verdict]]] = defaultdict(list)
    for each in judged:
        for release, verdict in each.verdicts.items():
            if verdict.holds is False:
                failing[f"uses:{label(each.claim)}", release].append((each, verdict))
    ignores = ignores_in(
        {place.file for uses in failing.values() for each, _ in uses for place in each.places}
    )
    pin_names = pin_namer(config)

    def reason(each: Judged, verdict: Verdict, release: Release, place: Location) -> str | None:
        kind = Kind.MONKEYPATCH if each.role == "monkeypatch" else verdict.kind
        symbol = verdict.subject or each.claim.symbol
        for ignore in ignores.get((place.file, place.cell), ()):
            for named in (kind, Kind.MOVED) if kind == Kind.REMOVED else (kind,):
                if ignore.covers(place.line, named, symbol, release.package, release.version):
                    return ignore.reason
        # A project that asks for both its pins and a scan has always listed the breaks of each.
        pins = pin_names(each.claim)[: 1 if config.chooses_scan else None]
        return reason_for(config.known, pins, release.version)

    def is_echo(each: Judged, verdict: Verdict) -> bool:
        return isinstance(each.claim, Call) and verdict.kind == Kind.KEYWORD

    accepted: dict[tuple[str, Release], str] = {}
    for (pin, release), uses in failing.items():
        reasons = [reason(each, verdict, release, place) for each, verdict in uses for place in each.places]
        if reasons[0] and all(reasons) and not is_echo(*uses[0]):
            accepted[pin, release] = reasons[0]
    # A lost keyword also breaks the pin of each call that passes it.
    for (pin, release), uses in failing.items():
        if is_echo(*uses[0]):
            lost = [(name, release) for name in _keyword_pins(uses[0][0].claim) if (name, release) in failing]
            if lost and all(key in accepted for key in lost):
                accepted[pin, release] = accepted[lost[0]]
    written = {pin.forms: pin.name for pin in config.pins if pin.why.startswith("used at ")}  # by a scan
    for (pin, release), why in accepted.items():
        twins = {written.get((each.claim,)) for each, _ in failing[pin, release]}
        yield from (KnownBreak(name, f"=={release.version}", why) for name in {pin, *twins} if name)


def _keyword_pins(call: Claim) -> Iterable[str]:
    assert isinstance(call, Call)
    return (f"uses:{label(Keyword(call.symbol, keyword=name))}" for name in call.keywords)
