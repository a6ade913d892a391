"""Whether a release can be installed together with a project's other requirements, and on its Pythons."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from regraft.core.caps import within
from regraft_compat.errors import Unavailable
from regraft_compat.project import ranges
from regraft_compat.project.config import Config
from regraft_compat.project.ranges import Range
from regraft_compat.sources.catalog import Catalog, requirement_on
from regraft_compat.sources.files import Release
from regraft_compat.versions import all_of, ceiling, describe


def narrow(config: Config, catalog: Catalog, names: Iterable[str]) -> None:
    """Take out of the project's ranges the releases that it can never install, unless that is all of them."""
    for name in () if config.is_regraft else sorted(names):  # its locks show that, and a check must be quick
        with suppress(Unavailable):  # whatever needs the release reports that
            package, releases = catalog.packages[name], catalog.supported(name)
            causes = {r.version: cause for r in releases if (cause := _why_never(config, catalog, r))}
            if 0 < len(causes) < len(releases):
                rest = all_of([package.supported, ",".join(f"!={version}" for version in causes)])
                catalog.restrict(replace(package, supported=rest or package.supported))
                which, cause = describe(causes, [r.version for r in releases]), next(iter(causes.values()))
                catalog.left_out.append(f"{name} {which}, which the project cannot install ({cause})")


def _why_never(config: Config, catalog: Catalog, release: Release) -> str | None:
    name, version, declared = release.package, release.version, config.declarations
    if catalog.index.settings.is_too_new(name, release.uploaded):
        return "exclude-newer is set to an earlier day"
    bases = [Range("", each, [], None) for each in declared.selections if each.is_base and each.lines]
    holders = [each for each in reaching(config, name, version) if within(version, each.specifier)] or bases
    causes = [cause for each in holders for cause in _clashes(config, catalog, release, each)]
    return lost_pythons(config, release, None, version) or (causes[0] if causes and all(causes) else None)


def reaching(config: Config, package: str, version: str) -> list[Range]:
    """The project's ranges that do not end below this version."""
    found = ranges.ranges(config.declarations, package).get(package, [])
    return [each for each in found if within(version, ceiling(each.specifier))]


def lost_pythons(config: Config, release: Release, before: Release | None, current: str) -> str | None:
    """Why the release cannot be installed on a Python that the project supports and `before` did."""
    declared, found = config.declarations.python, reaching(config, release.package, current)
    if not declared:
        return None
    pythons = ranges.pythons(declared)
    if found and all(each.machine for each in found):
        pythons = [p for p in pythons if any(each.machine and each.machine.python == p for each in found)]

    def series(release: Release) -> list[str]:
        admitted = SpecifierSet(needed_python(release)).filter(pythons)
        return list(dict.fromkeys(python.rpartition(".")[0] for python in admitted))

    if kept := series(release):
        lost = [python for python in series(before or release) if python not in kept]
        if not lost:
            return None
        effect = f"it cannot be installed on {', '.join(lost)}"
    else:
        effect = "no Python suits both"
    return (
        f"{release} requires Python {needed_python(release)}, and the project supports {declared}: {effect}"
    )


def needed_python(release: Release) -> str:
    try:
        return str(SpecifierSet(release.open().requires_python()))
    except InvalidSpecifier:  # pip ignores it too
        return ""


def conflict(config: Config, catalog: Catalog, release: Release, current: str) -> str | None:
    """Why some installation that has the package today could not have this release, if so."""
    holders = reaching(config, release.package, current)
    return next(
        filter(None, (cause for each in holders for cause in _clashes(config, catalog, release, each))), None
    )


def _clashes(config: Config, catalog: Catalog, release: Release, one: Range) -> list[str | None]:
    """For each kind of machine. An override replaces what upstream requires, so it is in no conflict."""
    roles = {
        role: {line.name for line in one.selection.lines if line.role == role}
        for role in ("requires", "overrides")
    }
    tracked = [name for name in catalog.packages if name in roles["requires"] and name != release.package]
    beside = (
        {name: each for name, each in specifiers.items() if name not in roles["overrides"]}
        for specifiers in ranges.beside(one, config.declarations.python)
    )
    return [_clash(catalog, release, specifiers, tracked) for specifiers in beside]


def _clash(
    catalog: Catalog, release: Release, specifiers: Mapping[str, str], tracked: list[str]
) -> str | None:
    """Each tracked package needs a release that suits this one, the project, and what this one requires."""
    narrowed = {}
    for name, ours in specifiers.items():
        theirs = requirement_on(release.open().requires, name) or ""
        if name != release.package and (both := all_of([ours, theirs]) if theirs else ours) is None:
            return f"{release} requires {name}{theirs}, but the project requires {name}{ours}"
        narrowed[name] = f"=={release.order.public}" if name == release.package else both or ""

    def objection(other: Release) -> str | None:
        for name, ours in narrowed.items():
            if (theirs := requirement_on(other.open().requires, name)) and all_of([ours, theirs]) is None:
                return f"{other} requires {name}{theirs}, which excludes " + (
                    str(release) if name == release.package else f"{name}{ours}"
                )
        return None

    for name in (name for name in tracked if name in narrowed):
        others = [other for other in catalog.stable(name)[::-1] if within(other.version, narrowed[name])]
        if not others:
            return f"no release of {name}{narrowed[name]} suits both {release} and the project"
        if all(map(objection, others)):
            return objection(others[0])
    return None
