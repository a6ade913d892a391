"""What a scan of a project's files found, and what it left out."""

from dataclasses import dataclass, field, replace

from regraft_compat.scanning.guards import both
from regraft_compat.scanning.recipes.parsers import Parser, Setting
from regraft_compat.scanning.values import Restriction, Use


@dataclass(frozen=True)
class Recipe:
    """One that no command names. Only upstream's fields can show which parser it is for."""

    file: str
    settings: list[Setting]
    candidates: list[Parser]
    named: bool  # by the user, who then expects it to be checked


@dataclass
class Usage:
    uses: list[Use] = field(default_factory=list)
    found: list[str] = field(default_factory=list)  # every file of a kind that is scanned
    read: set[str] = field(default_factory=set)  # those of them that were checked whole
    unread: list[str] = field(default_factory=list)  # why each such file or cell could not be scanned
    skipped: list[str] = field(default_factory=list)  # what else was left out, which is no fault
    recipes: list[Recipe] = field(default_factory=list)
    installs: dict[str, dict[str, str]] = field(default_factory=dict)  # by file, its own ranges
    required: dict[str, list[Restriction]] = field(default_factory=dict)  # by file

    def restricted(self, use: Use) -> Use:
        at, spans = use.where, self.required.get(use.where.file, ())
        guards = [
            guard for cell, lines, guard in spans if cell is None or (cell == at.cell and at.line in lines)
        ]
        return replace(use, guard=both(use.guard, *guards)) if guards else use

    def leave_recipe(self, file: str, named: bool) -> None:
        reason = f"{file} is not the recipe of any script or `trl` command that was found"
        (self.unread if named else self.skipped).append(reason)
