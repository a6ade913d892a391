"""What every report for people is made of, whatever it is printed as."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from regraft_compat.errors import Exit
from regraft_compat.scanning.values import Location

State = Literal["ok", "broken", "warning", "expected", "unknown"]

MARKS: dict[State, str] = {"expected": "-", "ok": ".", "unknown": "?", "warning": "!", "broken": "X"}
SEVERITY = list(MARKS)  # in rising order
_WIDEST = 240  # characters of a line in a brief report
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LOG_COMMAND = re.compile(r"^[^\S\n]*+::|##(?:vso)?\[", re.MULTILINE)  # GitHub's and Azure's


def printable(text: str) -> str:
    """Others' text must not move a cursor, reorder a line, make XML invalid or command a CI runner."""
    text = _UNPRINTABLE.sub(lambda char: char[0].encode("unicode_escape").decode(), text)
    return _LOG_COMMAND.sub(lambda command: f"{command[0][:-1]}\\{command[0][-1]}", text)


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def some(things: Iterable[object], most: int) -> str:
    names = [*dict.fromkeys(map(str, things))]
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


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
    """One cause, or one note."""

    state: State
    title: str
    text: str = ""
    label: str = ""  # shown instead of the state's name
    places: Sequence[Location] = ()
    detail: str = ""  # shown in place of the text and the first places, in a full report
    rule: str = ""  # its name for a code host; without one, it is not annotated

    @property
    def message(self) -> str:
        return f"{self.title}: {self.text}".removeprefix(": ")

    def body(self, is_full: bool) -> str:
        if is_full and self.detail:
            return self.detail
        lines = self.text.splitlines() + [f"at {some(self.places, 3)}"] * bool(self.places)
        return "\n".join(
            line if is_full or len(line) <= _WIDEST else f"{line[:_WIDEST]}..." for line in lines
        )


@dataclass
class Document:
    title: str
    verdict: str
    exit: Exit
    grids: list[Grid] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    next_step: str = ""
    diffs: list[str] = field(default_factory=list)
    is_full: bool = False  # with diffs and whole lists
    home: Location | None = None  # where to annotate what has no place of its own
    is_strict: bool = False  # a warning fails

    @property
    def summary(self) -> str:
        return f"{self.verdict}." + f" Not checked: {'; '.join(self.unchecked)}." * bool(self.unchecked)

    @property
    def annotations(self) -> list[tuple[Item, Location | None]]:
        found: list[tuple[Item, Location | None]] = []
        for item in (item for item in self.items if item.rule):
            found += [(item, at) for at in item.places] or [
                (item, None if item.state == "unknown" else self.home)
            ]
        return found
