"""The content of `cap`'s report."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from packaging.version import Version

from regraft_compat.checks.check import Result
from regraft_compat.reports.document import Annotation, Document, Item

if TYPE_CHECKING:  # the other commands need not load what runs tests and edits files
    from regraft_compat.checks.cap import CapReport


def of_cap(report: "CapReport") -> Document:
    name, items, annotations = report.package, [], []
    groups = {
        "": report.blockers,
        " at the cap": report.broken_now,
        " below the floor": report.floor_blockers,
    }
    for label, results in groups.items():
        for result in results:
            title = f"{result.pin}: {name} {result.version}".strip()
            text = f"{result.message}\n{result.why}".strip()
            items.append(Item(result.status, title, text, result.status + label))
            if results is not report.floor_blockers:
                annotations.append(
                    Annotation(result.status, result.group, f"{title}\n{text}", report.places.get(result.pin))
                )
    for change in report.changes:
        title = f"{change.where}: {name} {change.versions[0]}"
        items.append(Item("warning", title, change.message, change.kind))
        annotations.append(Annotation("warning", change.kind, change.message, change.where))
    if report.conflict:
        annotations.append(Annotation("broken", "conflict", report.conflict))
    items += [*_tests(report), *_outcome(report)]
    return Document(
        f"regraft cap {name}",
        _summary(report),
        items=items,
        diffs=[*report.diffs.values()],
        annotations=annotations,
    )


def _tests(report: "CapReport") -> Iterator[Item]:
    for run in report.runs:
        others = ", ".join(
            f"{name} {version}" for name, version in run.versions.items() if name != report.package
        )
        title = f"{report.package} {run.version}" + f" with {others}" * bool(others)
        yield Item("ok" if run.outcome == "passed" else "broken", title, label=run.outcome)
    if untrained := [version for version in report.untrained if version not in report.stale]:
        yield Item("warning", "no passing training result", ", ".join(untrained), "untrained")
    if report.stale:
        yield Item("warning", "trained only with other code than today's", ", ".join(report.stale), "stale")


def _outcome(report: "CapReport") -> Iterator[Item]:
    name, files = report.package, ", ".join(report.edited)
    if report.conflict:
        yield Item(
            "broken", "cannot be installed with the project's other requirements", report.conflict, "conflict"
        )
    elif report.highest_safe and Version(report.highest_safe) > Version(report.current):
        yield Item("ok", f"{name} {report.highest_safe} resolves with the project's other requirements")
    if report.written:
        yield Item("ok", f"{files}: {name} is now capped at {report.written}", label="written")
    if report.written_floor:
        yield Item("ok", f"{files}: {name} now starts at {report.written_floor}", label="written")
    if report.refusal:
        yield Item("broken", "the cap is unchanged", report.refusal, "refused")


def _summary(report: "CapReport") -> str:
    parts = [
        f"{report.package} is capped at {report.current}" if report.cap else f"{report.package} has no cap"
    ]
    if report.broken_now:
        parts[0] += f", which {_verdict(report.broken_now, 'does not pass')}"
    if report.asked and report.asked == report.highest_safe:
        parts.append(f"{report.asked} " + ("cannot be installed" if report.conflict else "is safe"))
    elif report.highest_safe and not (report.broken_now and report.highest_safe == report.current):
        parts.append(f"the highest safe version is {report.highest_safe}")
    if report.highest_safe and not (report.cap or report.asked):
        parts.append(f"a first cap would be <={report.highest_safe}")
    if report.blocked_at:
        parts.append(f"{report.blocked_at} {_verdict(report.blockers, 'is blocked')}")
    if report.floor:
        parts.append(f"the floor is {report.floor}")
    return "; ".join(parts) + f". Not checked: {'; '.join(report.unchecked)}"


def _verdict(results: list[Result], if_broken: str) -> str:
    return "could not be decided" if all(result.status == "unknown" for result in results) else if_broken
