"""What every report for people is made of, whatever it is printed as."""

import re
from dataclasses import dataclass, field
from typing import Literal

from regraft_compat.scanning.values import Location

State = Literal["ok", "broken", "warning", "expected", "unknown"]

MARKS: dict[State, str] = {"expected": "-", "ok": ".", "unknown": "?", "warning": "!", "broken": "X"}
SEVERITY = list(MARKS)  # in rising order
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LOG_COMMAND = re.compile(r"^[^\S\n]*+::|##(?:vso)?\[", re.MULTILINE)  # GitHub's and Azure's


def printable(text: str) -> str:
    """Others' text must not move a cursor, reorder a line, make XML invalid or command a CI runner."""
    text = _UNPRINTABLE.sub(lambda char: char[0].encode("unicode_escape").decode(), text)
    return _LOG_COMMAND.sub(lambda command: f"{command[0][:-1]}\\{command[0][-1]}", text)


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


@dataclass(frozen=True, slots=True)
class Cell:
    state: State
    message: str = ""


@dataclass
class Row:
    name: str
    group: str
    cells: dict[str, Cell] = field(default_factory=dict)  # by version


@dataclass
class Grid:
    package: str
    versions: list[str]
    rows: list[Row]

    def by_group(self) -> dict[str, dict[str, State]]:
        """The worst state of each group in each release."""
        groups: dict[str, dict[str, State]] = {}
        for row in self.rows:
            states = groups.setdefault(row.group, {})
            for version, cell in row.cells.items():
                states[version] = max(states.get(version, "expected"), cell.state, key=SEVERITY.index)
        return groups


@dataclass(frozen=True)
class Item:
    state: State
    title: str
    text: str = ""
    label: str = ""  # shown instead of the state's name


@dataclass(frozen=True)
class Annotation:
    """One problem at one place in the user's files."""

    state: State
    rule: str
    message: str
    where: Location | None = None


@dataclass
class Document:
    title: str
    summary: str
    grids: list[Grid] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    diffs: list[str] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
