"""A report as SARIF 2.1.0, for code scanning services."""

import json
import os
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from regraft_compat.reports.document import Document, Item, printable
from regraft_compat.reports.places import in_repository
from regraft_compat.scanning.values import Location

_LEVELS = {"broken": "error", "warning": "warning", "unknown": "note"}


def render(document: Document) -> str:
    placed = [(item, where) for item, where in document.annotations if where]
    # GitHub refuses a result without a location, and SARIF keeps these for what the tool could not do.
    unplaced = [item for item, where in document.annotations if not where]
    notices = [{"level": _LEVELS[each.state], "message": _message(each.message)} for each in unplaced]
    rules = [
        {"id": rule, "shortDescription": {"text": f"Upstream compatibility: {rule}"}}
        for rule in sorted({item.rule for item, _ in placed})
    ]
    invocation = {
        "executionSuccessful": all(item.state != "unknown" for item in unplaced),
        "toolExecutionNotifications": [*notices, {"level": "note", "message": _message(document.summary)}],
    }
    run = {
        "tool": {"driver": {"name": "regraft", "version": version("regraft"), "rules": rules}},
        "invocations": [invocation],
        "results": [_result(*each) for each in placed],
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


def _message(text: str) -> dict[str, str]:
    """Brackets would start a link."""
    return {"text": printable(text).replace("[", r"\[").replace("]", r"\]")}


def _result(item: Item, where: Location) -> dict[str, Any]:
    file, line = in_repository(where)
    place = {"artifactLocation": {"uri": quote(os.fsencode(file))}, "region": {"startLine": line}}
    return {
        "ruleId": item.rule,
        "level": _LEVELS[item.state],
        "message": _message(item.message),
        "locations": [{"physicalLocation": place}],
    }
