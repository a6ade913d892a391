"""A report as GitHub's workflow commands, which a job prints to annotate the user's files."""

from itertools import starmap

from regraft_compat.reports.document import Document, Item, printable
from regraft_compat.reports.places import in_repository
from regraft_compat.scanning.values import Location

_COMMANDS = {"broken": "error", "warning": "warning", "unknown": "warning"}


def render(document: Document) -> str:
    summary = f"::notice title={_property(document.title)}::{_data(document.summary)}"
    return "\n".join([*starmap(_command, document.annotations), summary])


def _command(item: Item, where: Location | None) -> str:
    properties = {"title": f"regraft: {item.rule}"}
    if where:
        file, line = in_repository(where)
        properties |= {"file": file, "line": str(line)}
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
    return f"::{_COMMANDS[item.state]} {listed}::{_data(item.message)}"


def _data(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\n", "%0A"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
