"""The content of `cap`'s report."""

from collections.abc import Iterator
from dataclasses import replace

from regraft_compat import versions
from regraft_compat.checks.cap import CapReport
from regraft_compat.checks.check import Result
from regraft_compat.reports.causes import as_results, by_cause
from regraft_compat.reports.document import Document, Item, plural


def of_cap(report: CapReport) -> Document:
    def entries(results: list[Result], suffix: str = "") -> list[Item]:
        return by_cause(results, {report.package: report.listed}, lambda result: result.status, suffix)

    blockers, later = entries(report.blockers), entries(report.later)
    old = entries([r for r in report.broken_now if r.status == "broken" and r.pin != "run"])
    items = [*_outcome(report), *blockers]
    if old:
        title = f"errors, which --verbose lists, are there already in {report.package} "
        detail = "\n".join(item.detail for item in old)
        items.append(Item("warning", title + report.broken_now[0].version, label="old", detail=detail))
    items += entries([r for r in report.broken_now if r.status != "broken" or r.pin == "run"], " at the cap")
    items += by_cause(as_results(report.changes), {report.package: report.listed}, lambda _: "warning")
    items += [replace(item, rule="") for item in entries(report.floor_blockers, " (below the floor)")]
    items += [replace(item, rule="", label="later") for item in later]
    verdict, step = _verdict(report, len(blockers), len(old)), _next_step(report)
    diffs = [*report.diffs.values()]
    return Document(
        f"regraft cap {report.package}", verdict, report.exit, [], items, report.unchecked, step, diffs
    )


def _outcome(report: CapReport) -> Iterator[Item]:
    name, files = report.package, ", ".join(report.edited)
    if report.written:
        yield Item("ok", f"{files}: {name} is now capped at {report.written}", label="written")
    if report.written_floor:
        yield Item("ok", f"{files}: {name} now starts at {report.written_floor}", label="written")
    if report.refusal:
        yield Item("broken", "the cap is unchanged", report.refusal, "refused")
    if report.conflict and report.conflict != report.refusal:
        yield Item(
            "broken", "with the project's other requirements", report.conflict, "conflict", rule="conflict"
        )
    for run in report.runs:
        others = ", ".join(f"{other} {version}" for other, version in run.versions.items() if other != name)
        title = f"{name} {run.version}" + f" with {others}" * bool(others)
        yield Item("ok" if run.outcome == "passed" else "broken", title, label=run.outcome)
    if report.stale:
        title = f"{name} {versions.describe(report.stale, report.listed)} passed only with other code"
        yield Item("warning", title, label="stale")


def _verdict(report: CapReport, causes: int, old: int) -> str:
    name = report.package
    parts = [f"{name} is capped at {report.current}" if report.cap else f"{name} has no cap"]
    if doubts := [result for result in report.broken_now if result.status != "broken" or result.pin == "run"]:
        parts[0] += ", which could not be decided" if _are_undecided(doubts) else ", which does not pass"
    elif report.asked and report.asked == report.highest_safe:
        parts.append(f"{report.asked} " + ("cannot be installed" if report.conflict else "is safe"))
    elif report.highest_safe == report.current and report.cap and not report.blocked_at:
        parts.append("there is no newer release")
    elif report.highest_safe:
        first = "the highest safe version is " if report.cap or report.asked else "a first cap would be <="
        parts.append(first + report.highest_safe)
        if report.conflict:
            parts[-1] += (
                f", but the other requirements allow only {report.highest_installable or report.current}"
            )
    if report.blocked_at and _are_undecided(report.blockers):
        is_unread = any(result.fault for result in report.blockers)
        parts.append(
            f"{report.blocked_at} could not be checked"
            if is_unread
            else f"source alone cannot decide {report.blocked_at}"
        )
    elif report.blocked_at:
        by = f"by {plural(causes, 'problem')}" + f" up to {report.asked}" * (
            report.asked not in (None, report.blocked_at)
        )
        parts.append(f"{report.blocked_at} is blocked, {by}")
    parts += [f"the floor is {report.floor}"] * bool(report.floor)
    return "; ".join(parts + [f"{plural(old, 'old error')} not counted"] * bool(old))


def _next_step(report: CapReport) -> str:
    command, best = f"regraft cap {report.package}", report.highest_installable
    if report.written or report.written_floor:
        return ""
    if report.blocked_at and _are_undecided(report.blockers) and not any(r.fault for r in report.blockers):
        return f'{command} --to {report.asked or report.blocked_at} --run "YOUR TESTS"'
    if best and best != report.current and report.asked in (None, best):
        return f"{command} --to {best} " + ("--write" if report.runs else '--run "YOUR TESTS", or --write')
    is_open = report.blockers or report.broken_now or report.diffs
    return (command + f" --to {report.asked}" * bool(report.asked) + " --verbose") * bool(is_open)


def _are_undecided(results: list[Result]) -> bool:
    return all(result.status == "unknown" for result in results)
