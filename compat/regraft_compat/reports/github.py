"""A report as GitHub's workflow commands, which a job prints to annotate the user's files."""

from regraft_compat.reports.document import Annotation, Document, printable
from regraft_compat.reports.places import in_repository

_COMMANDS = {"broken": "error", "warning": "warning", "unknown": "warning"}


def render(document: Document) -> str:
    summary = f"::notice title={_property(document.title)}::{_data(document.summary)}"
    return "\n".join([*map(_command, document.annotations), summary])


def _command(annotation: Annotation) -> str:
    properties = {"title": f"regraft: {annotation.rule}"}
    if annotation.where:
        file, line = in_repository(annotation.where)
        properties |= {"file": file, "line": str(line)}
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
    return f"::{_COMMANDS[annotation.state]} {listed}::{_data(annotation.message)}"


def _data(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\n", "%0A"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
