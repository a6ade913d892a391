"""Write what a scan found as pins."""

import os
from dataclasses import replace
from pathlib import Path

import tomlkit

from regraft_compat.checks.findings import Judged
from regraft_compat.checks.scan import ScanReport
from regraft_compat.claims.evaluation import Claim, Verdict
from regraft_compat.claims.names import NotDeprecated
from regraft_compat.claims.pins import Pin, label
from regraft_compat.kinds import EXCUSED, Kind
from regraft_compat.project.config import MATRIX_FILE, Config
from regraft_compat.project.editing import edit_toml
from regraft_compat.project.tables import pin_table
from regraft_compat.sources.files import Release
from regraft_compat.versions import as_range


def write_pins(config: Config, report: ScanReport) -> tuple[Path, int]:
    """Add the new ones to the project's matrix file. Pins that are there already stay as they are."""
    by_claim: dict[Claim, list[Judged]] = {}
    for each in report.judged:
        by_claim.setdefault(each.claim, []).append(each)
    names, pinned = {pin.name for pin in config.pins}, {form for pin in config.pins for form in pin.forms}
    pins = []
    for claim, uses in sorted(by_claim.items(), key=lambda item: repr(item[0])):
        verdicts = {
            release: verdict
            for each in uses
            for release, verdict in each.verdicts.items()
            if verdict.kind not in (Kind.GUARDED, Kind.UNLISTED, *EXCUSED)
        }
        if claim in pinned or not verdicts or not _worth_pinning(claim, verdicts):
            continue
        name = next(n for n in (label(claim), f"{label(claim)}#{claim.key[:6]}") if n not in names)
        names.add(name)
        first = min(place for each in uses for place in each.places)
        where = replace(first, file=Path(os.path.relpath(first.file, config.root)).as_posix())
        only = as_range(
            {release.version for release in verdicts}, report.versions(next(iter(verdicts)).package)
        )
        pins.append(Pin(name, (claim,), why=f"used at {where}", only=only))
    path = config.root / MATRIX_FILE
    with edit_toml(path) as document:
        document.setdefault("schema", 1)
        for pin in pins:
            document.setdefault("pins", tomlkit.aot()).append(pin_table(pin))
    return path, len(pins)


def _worth_pinning(claim: Claim, verdicts: dict[Release, Verdict]) -> bool:
    """Not what cannot be decided; and of what merely warns, only what the scan reported."""
    if isinstance(claim, NotDeprecated):
        return any(verdict.kind == Kind.DEPRECATED for verdict in verdicts.values())
    return all(verdict.holds is not None for verdict in verdicts.values())
