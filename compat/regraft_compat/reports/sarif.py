"""A report as SARIF 2.1.0, for code scanning services."""

import json
import os
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from regraft_compat.reports.document import Annotation, Document, printable
from regraft_compat.reports.places import in_repository

_LEVELS = {"broken": "error", "warning": "warning", "unknown": "note"}


def render(document: Document) -> str:
    placed = [annotation for annotation in document.annotations if annotation.where]
    # GitHub refuses a result without a location, and SARIF keeps these for what the tool could not do.
    unplaced = [annotation for annotation in document.annotations if not annotation.where]
    notices = [{"level": _LEVELS[each.state], "message": _message(each.message)} for each in unplaced]
    rules = [
        {"id": rule, "shortDescription": {"text": f"Upstream compatibility: {rule}"}}
        for rule in sorted({annotation.rule for annotation in placed})
    ]
    invocation = {
        "executionSuccessful": all(annotation.state != "unknown" for annotation in unplaced),
        "toolExecutionNotifications": [*notices, {"level": "note", "message": _message(document.summary)}],
    }
    run = {
        "tool": {"driver": {"name": "regraft", "version": version("regraft"), "rules": rules}},
        "invocations": [invocation],
        "results": [_result(annotation) for annotation in placed],
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


def _message(text: str) -> dict[str, str]:
    """Brackets would start a link."""
    return {"text": printable(text).replace("[", r"\[").replace("]", r"\]")}


def _result(annotation: Annotation) -> dict[str, Any]:
    assert annotation.where
    file, line = in_repository(annotation.where)
    place = {"artifactLocation": {"uri": quote(os.fsencode(file))}, "region": {"startLine": line}}
    return {
        "ruleId": annotation.rule,
        "level": _LEVELS[annotation.state],
        "message": _message(annotation.message),
        "locations": [{"physicalLocation": place}],
    }
