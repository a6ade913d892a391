"""Gather what fails into one entry for each cause."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from regraft_compat import versions
from regraft_compat.checks.check import Result
from regraft_compat.checks.findings import Finding
from regraft_compat.kinds import Kind
from regraft_compat.reports.document import SEVERITY, Item, State, plural, some

STATES: dict[str, State] = {"error": "broken", "warning": "warning", "unknown": "unknown"}


def as_results(findings: Iterable[Finding]) -> list[Result]:
    return [
        Result(f.package, version, "", "broken", f.message, f.kind, "", False, f.kind, f.symbol, (f.where,))
        for f in findings
        for version in f.versions or [""]
    ]


def by_cause(
    results: Iterable[Result],
    listed: Mapping[str, Sequence[str]],
    state: Callable[[Result], State],
    suffix: str = "",
) -> list[Item]:
    """The gravest first, and then the most widespread. `suffix` ends each title."""
    causes = defaultdict(list)
    for result in results:
        causes[state(result), _cause(result)].append(result)
    items = [_item(same, listed, outcome, suffix) for (outcome, _), same in causes.items()]
    return sorted(
        items, key=lambda item: (item.state == "warning", -SEVERITY.index(item.state), -len(item.places))
    )


def _cause(result: Result) -> tuple[str, ...]:
    """A name that is lost with its module, or a keyword that several classes lose, is one cause."""
    line = result.message.partition("\n")[0].replace(f"{result.package} {result.version}", "")
    if result.fault:
        return (result.kind,)
    if lost := re.search("does not exist: ([^;]*)", line):
        return result.package, lost[1]
    if keyword := re.search(r"takes no keyword (\w+)|takes (\w+) only as|^(\w+) is not a field", line):
        return (keyword[1] or keyword[2] or keyword[3],)
    if result.kind == Kind.OVERRIDE and result.places:  # of several bases
        return result.kind, str(result.places[0])
    if result.kind in (Kind.UNVALIDATED, Kind.DEFAULT, Kind.DEPENDENCY):
        return result.package, result.kind, result.subject * (result.kind == Kind.DEFAULT)
    return result.package, line


def _item(same: list[Result], listed: Mapping[str, Sequence[str]], state: State, suffix: str) -> Item:
    first, places = same[0], sorted({place for result in same for place in result.places})
    failing = {name: {r.version for r in same if r.package == name} for name in listed}
    releases = "; ".join(
        f"{name} {versions.describe(each, listed[name])}" for name, each in failing.items() if any(each)
    )
    pins = [result.pin for result in same if result.pin and not result.places]
    count = f", in {plural(len(places), 'place')}" * (len(places) > 1)
    title = ": ".join(filter(None, [some(pins, 3), releases + suffix + count]))
    messages = {result.message.replace(f"{result.package} {result.version}", ""): result for result in same}
    # Each paragraph once: several trainers may rely on the same changed function.
    blocks = (block for r in messages.values() for block in re.split(r"\n(?=--- )", r.message))
    reasons = (
        f"needed because: {result.why}" for result in same if result.why and not (result.fault or places)
    )
    derived = (f"pin: {result.pin}" for result in same if result.pin and result.places)
    detail = "\n".join(dict.fromkeys([*blocks, *reasons, *derived, *(f"at {place}" for place in places)]))
    text = first.message if first.pin == "run" else first.message.partition("\n")[0]
    if others := [r.subject for r in same if r.subject != first.subject and r.subject and not pins]:
        text += f"\nalso {some(others, 2)}"
    if first.fault and len(messages) > 1:
        text += f"\nand {len(messages) - 1:,} more that could not be read"
    is_use = places and state != "unknown"
    label = f"{'error' if state == 'broken' else state} ({first.kind})" if is_use else ""
    return Item(state, title, text, label, places, detail, first.kind if is_use else first.group)
