"""`# regraft: ignore[SELECTORS] REASON`, on a line or alone above it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from regraft.core.caps import within
from regraft_compat.scanning.files import comments_in
from regraft_compat.scanning.values import Location

_COMMENT = re.compile(r"#\s*regraft\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Ignore:
    where: Location
    lines: range
    reason: str
    names: tuple[str, ...] = ()  # kinds of finding, or the ends of symbols
    package: str = ""
    specifier: str = ""
    fault: str = ""  # why it has no effect

    def covers(self, line: int, kind: str, symbol: str, package: str, version: str) -> bool:
        is_named = any(name == kind or f".{symbol}".endswith(f".{name}") for name in self.names)
        return (
            not self.fault
            and line in self.lines
            and (is_named or not self.names)
            and self.package in ("", package)
            and within(version, self.specifier)
        )


def ignores_in(files: Iterable[str]) -> dict[tuple[str, int], list[Ignore]]:
    """By file and cell."""
    found = defaultdict(list)
    for file in files:
        for cell, number, lines, match in comments_in(Path(file), _COMMENT):
            found[file, cell].append(_ignore(Location(file, cell, number), lines, match[1] or "", match[2]))
    return found


def _ignore(where: Location, lines: range, selectors: str, rest: str) -> Ignore:
    reason = rest.partition(" #")[0].strip(" \t:-")
    if not reason:
        return Ignore(where, lines, "", fault="it gives no reason; write `# regraft: ignore REASON`")
    if reason.startswith("["):
        return Ignore(where, lines, reason, fault="its bracket is not closed")
    names, package, specifier = [], "", ""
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
        package, specifier = canonicalize_name(requirement.name), str(requirement.specifier)
    return Ignore(where, lines, reason, tuple(filter(None, names)), package, specifier)
