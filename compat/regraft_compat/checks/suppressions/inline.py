"""`# regraft: ignore[SELECTORS] REASON`, on a line or alone above it."""

import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from regraft.core.caps import within
from regraft_compat.disk import Refused
from regraft_compat.scanning.files import cells_of, kind_of, read_script
from regraft_compat.scanning.values import Location

_COMMENT = re.compile(r"#\s*regraft\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Ignore:
    where: Location
    lines: range
    reason: str
    names: tuple[str, ...] = ()  # kinds of finding, or the ends of symbols
    package: str = ""
    window: str = ""
    fault: str = ""  # why it has no effect

    def covers(self, line: int, kind: str, symbol: str, package: str, version: str) -> bool:
        is_named = any(name == kind or f".{symbol}".endswith(f".{name}") for name in self.names)
        return (
            not self.fault
            and line in self.lines
            and (is_named or not self.names)
            and self.package in ("", package)
            and within(version, self.window)
        )


def ignores_in(files: Iterable[str]) -> dict[tuple[str, int], list[Ignore]]:
    """By file and cell."""
    return {
        (file, cell): list(_read(file, cell, text, is_python))
        for file in files
        for cell, text, is_python in _texts(Path(file))
        if _COMMENT.search(text)
    }


def _texts(path: Path) -> list[tuple[int, str, bool]]:
    """A file that cannot be read has been reported by the scan."""
    if (kind := kind_of(path, named=True)) in ("python", "notebook"):
        return [(cell, text, kind == "python") for cell, text in cells_of(path, lambda problem: None)]
    try:
        return [(0, read_script(path), False)]
    except Refused:
        return []


def _read(file: str, cell: int, text: str, is_python: bool) -> Iterator[Ignore]:
    lines = [line.strip() for line in text.split("\n")]
    for number, comment in _python_comments(text) if is_python else enumerate(lines, 1):
        if not (match := _COMMENT.search(comment)):
            continue
        first = number
        while first < len(lines) and lines[first - 1].startswith("#"):
            first += 1
        last = first
        while last < len(lines) and lines[last - 1].endswith("\\"):  # no comment can stand among these
            last += 1
        while first > 1 and lines[first - 2].endswith("\\"):
            first -= 1
        yield _ignore(Location(file, cell, number), range(first, last + 1), match[1] or "", match[2])


def _python_comments(text: str) -> Iterator[tuple[int, str]]:
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                yield token.start[0], token.string
    except (tokenize.TokenError, SyntaxError):
        return


def _ignore(where: Location, lines: range, selectors: str, rest: str) -> Ignore:
    reason = rest.partition(" #")[0].strip(" \t:-")
    if not reason:
        return Ignore(where, lines, "", fault="it gives no reason; write `# regraft: ignore REASON`")
    if reason.startswith("["):
        return Ignore(where, lines, reason, fault="its bracket is not closed")
    names, package, window = [], "", ""
    for selector in re.split(r"[\s,]+(?=[A-Za-z_]|--)", selectors.strip(" ,")):
        if re.fullmatch(r"[\w.-]*", selector):
            names.append(selector.removeprefix("--").replace("-", "_"))
            continue
        try:
            requirement = Requirement(selector)
        except InvalidRequirement:
            return Ignore(
                where, lines, reason, fault=f"{selector!r} is no kind, name or range such as trl>=1"
            )
        if package:
            return Ignore(where, lines, reason, fault="it has more than one range")
        package, window = canonicalize_name(requirement.name), str(requirement.specifier)
    return Ignore(where, lines, reason, tuple(filter(None, names)), package, window)
