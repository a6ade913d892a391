"""Reports as JSON. Keys may be added; the schema number rises if one changes or goes."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from regraft_compat.checks.check import CheckReport, Result
from regraft_compat.checks.findings import Finding
from regraft_compat.checks.history import HistoryReport
from regraft_compat.checks.scan_report import ScanReport
from regraft_compat.reports.scan_contents import not_checked

if TYPE_CHECKING:  # the other commands need not load what runs tests and edits files
    from regraft_compat.checks.cap import CapReport

SCHEMA = 1


def _result(result: Result) -> dict[str, Any]:
    return {
        key: getattr(result, key) for key in ("package", "version", "pin", "status", "message", "above_cap")
    }


def of_check(report: CheckReport) -> dict[str, Any]:
    return {"results": [_result(result) for result in report.results], "not_checked": report.unchecked}


def of_history(report: HistoryReport) -> dict[str, Any]:
    return {
        "symbol": report.symbol,
        "package": report.package,
        "releases": [{"version": v, "present": era.present} for era in report.eras for v in era.versions],
        "ranges": [
            {"first": era.versions[0], "last": era.versions[-1], "present": era.present}
            | {**era.details, "moved_to": era.moved_to, "message": era.message}
            for era in report.eras
        ],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    where = {"file": finding.where.file, "line": finding.where.line, "cell": finding.where.cell or None}
    where["pin"] = finding.pins[0] if finding.pins else None
    return where | {
        key: getattr(finding, key) for key in ("symbol", "kind", "severity", "package", "versions", "message")
    }


def of_scan(report: ScanReport) -> dict[str, Any]:
    return {
        "findings": [_finding(finding) for finding in report.findings],
        "undecided": [_finding(finding) for finding in report.undecided],
        "suppressed": [_finding(finding) | {"reason": finding.reason} for finding in report.suppressed],
        "errors": report.faults,
        "skipped": report.skipped,
        "not_checked": not_checked(report),
        "files": report.files,
        "releases": {package: report.versions(package) for package in report.releases},
        "symbols": sorted({each.claim.symbol for each in report.judged}),
    }


def _by_pin(results: list[Result]) -> list[dict[str, Any]]:
    """Each pin once, in the first release where it fails, with all its places."""
    found: dict[str, dict[str, Any]] = {}
    for result in results:
        places = found.setdefault(
            result.message if result.fault else result.pin, _result(result) | {"places": []}
        )["places"]
        places += sorted({*map(str, result.places)} - {*places})
    return [*found.values()]


def of_cap(report: "CapReport") -> dict[str, Any]:
    fields = {key: value for key, value in vars(report).items() if key not in ("exit", "warnings", "listed")}
    results = {key: _by_pin(fields[key]) for key in ("blockers", "later", "broken_now", "floor_blockers")}
    fields["runs"] = [*map(asdict, report.runs)]
    fields["not_checked"] = fields.pop("unchecked")
    return fields | results | {"changes": [_finding(finding) for finding in report.changes]}
