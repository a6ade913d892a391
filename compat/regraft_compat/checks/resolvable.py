"""Whether a release can be installed together with a project's other requirements, and on its Pythons."""

from collections.abc import Mapping

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from regraft.core.caps import within
from regraft_compat.project import ranges
from regraft_compat.project.config import Config
from regraft_compat.project.ranges import Range
from regraft_compat.sources.catalog import Catalog, requirement_on
from regraft_compat.sources.files import Release
from regraft_compat.versions import ceiling


def reaching(config: Config, package: str, version: str) -> list[Range]:
    """The project's ranges that do not end below this version."""
    found = ranges.ranges(config.declarations, package).get(package, [])
    return [each for each in found if within(version, ceiling(each.window))]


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
    """Why it cannot, if so. Tracked packages are solved together; any other needs one release that suits."""
    tried = []
    for each in reaching(config, release.package, current):
        for windows in ranges.beside(each, config.declarations.python):
            if windows not in tried:
                tried.append(windows)
                if problem := _solve(catalog, {release.package: release}, windows):
                    return problem
    return None


def _solve(catalog: Catalog, chosen: dict[str, Release], windows: Mapping[str, str]) -> str | None:
    *_, latest = chosen.values()
    for name, ours in windows.items():
        theirs = requirement_on(latest.open().requires, name)
        if not theirs or name == latest.package:
            continue
        if name in chosen:
            if not within(chosen[name].version, theirs):
                return f"{latest} requires {name}{theirs}, which excludes {chosen[name]}"
        elif ours and not any(within(v, ours) and within(v, theirs) for v in _versions(catalog, name)):
            return f"{latest} requires {name}{theirs}, but the project requires {name}{ours}"
    name = next((name for name in catalog.packages if name in windows and name not in chosen), "")
    if not name:
        return None
    demands = {release: requirement_on(release.open().requires, name) for release in chosen.values()}
    window = ",".join(filter(None, demands.values()))
    first_problem = None
    for candidate in reversed(catalog.stable(name)):
        if within(candidate.version, window) and within(candidate.version, windows[name]):
            if (problem := _solve(catalog, chosen | {name: candidate}, windows)) is None:
                return None
            first_problem = first_problem or problem
    wanted = ", ".join(f"{release} requires {name}{demand}" for release, demand in demands.items() if demand)
    return (
        first_problem or f"no release of {name} suits: the project requires {name}{windows[name]}; {wanted}"
    )


def _versions(catalog: Catalog, name: str) -> list[str]:
    if name in catalog.packages:
        return [release.version for release in catalog.stable(name)]
    return [archive.version for archive in catalog.index.archives(name) if not archive.yanked]
