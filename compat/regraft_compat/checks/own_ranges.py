"""Files with ranges of their own: notebooks and scripts that install them, and projects inside a project."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from packaging.version import InvalidVersion

from regraft.core.caps import within
from regraft_compat.errors import BadUsage
from regraft_compat.project.config import Config
from regraft_compat.project.ranges import declared_ranges
from regraft_compat.project.requirements import find_root, read_declarations
from regraft_compat.scanning.guards import Required
from regraft_compat.scanning.inventory import Usage
from regraft_compat.scanning.project import where_installed
from regraft_compat.scanning.values import Use
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release
from regraft_compat.versions import describe, either

Ranges = tuple[tuple[str, str], ...]  # each package with its version range


def by_ranges(source: Usage, config: Config) -> dict[Ranges, list[Use]]:
    """The uses, by the ranges that replace the project's for them."""

    @cache
    def of_project(root: Path | None) -> dict[str, str]:
        if root is None or config.root not in root.parents:
            return {}
        try:
            inner = declared_ranges(read_declarations(root))
        except BadUsage as error:
            source.skipped.append(f"{error}, so the outer project's ranges stand for that folder")
            return {}
        # Its files may run in the outer project's environment too.
        return {
            name: either(filter(None, [config.declared.get(name), specifier]))
            for name, specifier in inner.items()
            if specifier
        }

    root_of = cache(find_root)

    @cache
    def of_file(file: str) -> Ranges:
        specifiers = of_project(root_of(Path(file).resolve().parent)) | source.installs.get(file, {})
        tracked = (item for item in specifiers.items() if item[0] in config.packages)
        return tuple(sorted(item for item in tracked if item not in config.declared.items()))

    groups: dict[Ranges, list[Use]] = {(): []}
    for use in source.uses:
        groups.setdefault(of_file(use.where.file), []).append(use)
    return groups


def keep_to_installs(source: Usage, against: Sequence[tuple[str, str]], named: Sequence[Path]) -> None:
    """The release that a project moves to reaches a file that installs its own only if that admits it."""
    installs = {file: specifiers for file, specifiers in source.installs.items() if Path(file) not in named}
    for file, specifiers in installs.items():
        if outside := [name for name, place in against if not _admits(specifiers.get(name, ""), place)]:
            own = outside[0] + specifiers[outside[0]]
            source.skipped.append(f"{file} installs {own} itself; name it to check it against another")
            if len(outside) == len(against):
                source.read.discard(file)
    source.uses = [where_installed(use, installs.get(use.where.file, {})) for use in source.uses]


def _admits(specifier: str, place: str) -> bool:
    with suppress(InvalidVersion):  # a folder or a git ref
        return within(place, specifier)
    return not specifier


def refused(checks: Iterable[Required], releases: Mapping[str, list[Release]], catalog: Catalog) -> list[str]:
    """The releases in which some code is not checked, because it refuses them itself."""
    notes = []
    for check in sorted(checks, key=lambda check: check.where):
        package = catalog.packages[catalog.by_module[check.module].name]
        listed = [release.version for release in releases.get(package.name, ())]
        where = os.path.relpath(check.where)
        outside = [version for version in listed if not check.holds(version)]
        if outside and (check.is_declared or any(within(version, package.supported) for version in outside)):
            notes.append(f"{package.name} {describe(outside, listed)} in the code that {where} restricts")
        elif outside and len(outside) < len(listed):
            catalog.warn(f"{where} refuses {package.name} {outside[0]}: raise that check with the cap")
    return notes
