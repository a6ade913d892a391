"""The findings that a project had when it adopted the scan. They are counted by file, so lines may move."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path

from regraft_compat.checks.findings import Finding
from regraft_compat.errors import BadUsage
from regraft_compat.project.files import read_text, replace_file
from regraft_compat.project.tables import Place
from regraft_compat.versions import as_range

BASELINE_FILE = "regraft-baseline.json"
_SCHEMA = 1
Key = tuple[str, str, str, str]


@dataclass(frozen=True, order=True)
class Entry:
    file: str  # from the baseline's folder
    symbol: str
    kind: str
    package: str
    versions: str
    count: int

    @property
    def key(self) -> Key:
        return self.file, self.symbol, self.kind, self.package


@dataclass(frozen=True)
class Baseline:
    path: Path
    entries: Sequence[Entry] = ()

    def group(self, findings: Iterable[Finding]) -> dict[Key, list[Finding]]:
        groups, folder = defaultdict[Key, list[Finding]](list), self.path.resolve().parent
        named = cache(lambda file: Path(os.path.relpath(Path(file).resolve(), folder)).as_posix())
        for finding in findings:
            groups[named(finding.where.file), finding.symbol, finding.kind, finding.package].append(finding)
        return groups

    def entries_for(self, findings: Iterable[Finding], checked: Callable[[str], list[str]]) -> list[Entry]:
        """A break that lasts to the newest release is accepted in later ones too."""
        entries = []
        for key, same in self.group(findings).items():
            listed, broken = checked(same[0].package), {v for finding in same for v in finding.versions}
            specifier = as_range(broken, listed)
            if listed[0] in broken:
                specifier = f">={listed[0]},{specifier}".rstrip(",")
            entries.append(Entry(*key, specifier, len(same)))
        return entries


def read_baseline(path: Path) -> Baseline:
    try:
        stored = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{path} is not valid JSON: {error}") from None
    place = Place(path)
    if isinstance(stored, dict) and stored.get("schema", _SCHEMA) != _SCHEMA:
        place.fail(f"schema {stored['schema']!r} needs a newer regraft; this one reads schema {_SCHEMA}")
    place.check(
        _only(stored, ("schema", "findings")), {"schema": int, "findings": list}, ("schema", "findings")
    )
    types = {field.name: int if field.name == "count" else str for field in fields(Entry)}
    entries = []
    for number, entry in enumerate(stored["findings"], 1):
        here = place.inside(f"findings[{number}]")
        given = here.check(_only(entry, types), types, tuple(types))
        here.version_range(given, "versions")
        entries.append(Entry(**given))
    return Baseline(path, entries)


def _only(table: object, keys: Iterable[str]) -> object:
    """A later release may add keys."""
    return {key: table[key] for key in keys if key in table} if isinstance(table, dict) else table


def write_baseline(path: Path, entries: Iterable[Entry]) -> None:
    rows = ",".join(f"\n  {json.dumps(asdict(entry))}" for entry in sorted(entries))
    replace_file(path, f'{{"schema": {_SCHEMA}, "findings": [{rows}\n]}}\n'.encode())
