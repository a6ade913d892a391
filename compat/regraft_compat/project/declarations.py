"""Requirements as a project writes them, each with its place."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from packaging.utils import canonicalize_name

from regraft_compat.sources.catalog import parse_requirement
from regraft_compat.sources.settings import Settings
from regraft_compat.sources.urls import printable
from regraft_compat.versions import public_range

Keys = tuple[str | int, ...]
Role = Literal["requires", "constrains", "overrides"]


@dataclass(frozen=True)
class Line:
    name: str
    specifier: str
    file: Path
    spot: Keys | range  # the keys that lead to it in a TOML file, or its lines in any other
    marker: str = ""
    extras: tuple[str, ...] = ()
    url: str = field(default="", repr=False)
    role: Role = "requires"
    poetry: bool = False  # the file holds only the range, in Poetry's syntax
    column: int = 0  # in bytes, where its string starts in the first of its lines
    fixed: str = ""  # why it cannot be edited


@dataclass
class Selection:
    """What one install command takes: the base requirements, or those with an extra, a group or a file."""

    name: str
    lines: list[Line]
    is_base: bool = False
    is_side_file: bool = False  # a requirements file that may be installed on top of the project
    unnamed: list[str] = field(default_factory=list)  # paths and URLs that a requirements file lists


@dataclass
class Declarations:
    selections: list[Selection] = field(default_factory=list)
    python: str = ""
    indexes: Settings = field(default_factory=Settings)
    # By package, or under "" for all: what may bound it, and is not heeded.
    caveats: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def lines(self, name: str) -> list[Line]:
        return list(dict.fromkeys(line for s in self.selections for line in s.lines if line.name == name))

    def parse(self, text: str, file: Path, spot: Keys | range, **more: Any) -> list[Line]:
        """If the text is no requirement, the package that it seems to name gets a caveat."""
        requirement = parse_requirement(text)
        specifier = public_range(requirement.specifier) if requirement else None
        if requirement is None or specifier is None:
            if word := re.match(r"\w[\w.-]*", text):
                problem = f"{file}: {printable(text)!r} is not a valid requirement, so it is left out"
                self.caveats[canonicalize_name(word[0])].append(problem)
            return []
        name, marker = canonicalize_name(requirement.name), str(requirement.marker or "")
        if requirement.url:
            self.note_url(name, requirement.url, file)
        extras = tuple(sorted(requirement.extras))
        return [Line(name, specifier, file, spot, marker, extras, requirement.url or "", **more)]

    def note_url(self, name: str, url: str, file: Path) -> None:
        self.caveats[name].append(
            f"{file} installs {name} from {printable(url)}, not from an index. That copy is not checked, "
            f"unless --against {name}=... names it"
        )
