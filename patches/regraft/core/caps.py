"""Version caps. They are written once, in pyproject.toml, and reach an installation as its metadata."""

import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version


@cache
def supported() -> dict[str, SpecifierSet]:
    """The supported range of each package that regraft requires, with or without an extra."""
    project_file = Path(__file__).parents[3] / "pyproject.toml"
    project = tomllib.loads(project_file.read_text("utf-8-sig")) if project_file.is_file() else {}
    if project.get("project", {}).get("name") == "regraft":  # a checkout, whose metadata may be stale
        extras = project["project"]["optional-dependencies"].values()
        lines = [line for extra in extras for line in extra]
    else:
        lines = metadata.requires("regraft") or []
    return {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}


@cache
def within(version: str, version_range: str | SpecifierSet) -> bool:
    """A development build or a pre-release counts as the release that it leads to, whose code it has.

    Otherwise as an installer decides: a local build is its release, and a post-release is a later one,
    since it may have other code (vLLM's do). A version_range that names a pre-release means that one.
    `||` stands between ranges, of which one must fit.
    """
    if "||" in str(version_range):
        return any(within(version, part) for part in str(version_range).split("||"))
    parsed, specifiers = Version(version), SpecifierSet(str(version_range))
    if parsed.is_prerelease and not specifiers.prereleases:
        leads_to_post = parsed.is_postrelease and not parsed.pre
        parsed = Version(parsed.base_version + (f".post{parsed.post}" if leads_to_post else ""))
    return specifiers.contains(parsed)


def above_cap(package: str, version: str) -> bool:
    ceilings = [spec for spec in supported().get(package, ()) if spec.operator in ("<", "<=")]
    return not all(within(version, str(spec)) for spec in ceilings)
