"""Versions, version ranges and runs of consecutive releases.

A version range is written as a specifier, or as several with `||` between them, of which one must fit.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import groupby, product

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version


def alternatives(specifier: str) -> list[str]:
    return [part.strip() for part in specifier.split("||")]


def either(specifiers: Iterable[str]) -> str:
    """The union. A range that only adds bounds to another adds nothing to it."""
    ranges = {frozenset(map(str, SpecifierSet(part))): part for w in specifiers for part in alternatives(w)}
    return " || ".join(part for bounds, part in ranges.items() if not any(other < bounds for other in ranges))


def all_of(specifiers: Iterable[str]) -> str | None:
    """The intersection, or None if the bounds exclude each other."""
    ranges = [""]
    for specifier in dict.fromkeys(specifiers):
        joined = (str(SpecifierSet(",".join(pair))) for pair in product(ranges, alternatives(specifier)))
        ranges = [part for part in dict.fromkeys(joined) if _is_possible(part)]
    return either(ranges) if ranges else None


def _is_possible(specifier: str) -> bool:
    lowest, highest = bottom(specifier), _top(specifier)
    return lowest is None or highest is None or (lowest, True) <= highest


def bottom(specifier: str) -> Version | None:
    """The lower bound, if every range has one."""
    bounds = [
        max((Version(s.version) for s in SpecifierSet(_unbounded(part)) if s.operator != "!="), default=None)
        for part in alternatives(specifier)
    ]
    return None if None in bounds else min(filter(None, bounds))


def _top(specifier: str) -> tuple[Version, bool] | None:
    """The upper bound of one range, and whether it is inside."""
    return min(
        ((Version(s.version), s.operator == "<=") for s in SpecifierSet(_bounds(specifier))), default=None
    )


def _highest(specifier: str) -> str:
    return max(alternatives(specifier), key=lambda part: (_top(part) is None, _top(part) or ()))


def floor(specifier: str) -> str:
    """What remains of a version range if its highest range loses its upper bounds."""
    highest = _highest(specifier)
    return either(_unbounded(part) if part == highest else part for part in alternatives(specifier))


@cache
def ceiling(specifier: str) -> str:
    """The part of a version range that bounds it from above."""
    return _bounds(_highest(specifier))


def _unbounded(specifier: str) -> str:
    bounds = []
    for spec in SpecifierSet(specifier):
        if spec.operator in ("~=", "==", "==="):
            bounds.append(f">={Version(spec.version.removesuffix('.*')).public}")
        elif spec.operator not in ("<", "<="):
            bounds.append(str(spec))
    return ",".join(sorted(bounds))


def _bounds(specifier: str) -> str:
    bounds = []
    for spec in SpecifierSet(specifier):
        if spec.operator in ("<", "<="):
            bounds.append(str(spec))
        elif spec.operator == "~=" or (spec.operator == "==" and spec.version.endswith(".*")):
            release = Version(spec.version.removesuffix(".*")).release
            *series, last = release[:-1] if spec.operator == "~=" else release
            bounds.append("<" + ".".join(map(str, [*series, last + 1])))
        elif spec.operator in ("==", "==="):
            bounds.append(f"<={Version(spec.version).public}")
    return ",".join(sorted(bounds))


def runs(chosen: Collection[str], ordered: Sequence[str]) -> list[list[str]]:
    return [list(run) for inside, run in groupby(ordered, set(chosen).__contains__) if inside]


def span(run: Sequence[str]) -> str:
    return run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}"


def describe(chosen: Collection[str], ordered: Sequence[str]) -> str:
    return ", ".join(map(span, runs(chosen, ordered)))


def as_range(chosen: Collection[str], ordered: Sequence[str]) -> str:
    """A specifier that picks `chosen` out of `ordered`, open at either end that it reaches."""
    places = [place for place, version in enumerate(ordered) if version in chosen]
    first, last = places[0], places[-1]
    parts = [f">={ordered[first]}"] if first else []
    parts += [f"!={version}" for version in ordered[first:last] if version not in chosen]
    return ",".join(parts + [f"<{following}" for following in ordered[last + 1 : last + 2]])


def public_range(specifiers: SpecifierSet) -> str | None:
    """`==2.11.0+cu128` names a build of 2.11.0, which has that release's source."""
    parts = []
    for each in specifiers:
        version = each.version.partition("+")[0]
        try:
            Version(version.removesuffix(".*"))
        except InvalidVersion:
            return None
        parts.append(each.operator.replace("===", "==") + version)
    return ",".join(sorted(parts))


def ranges_in(requirements: Iterable[str]) -> dict[str, str]:
    """Of several ranges of a package, any may be the one that is installed."""
    specifiers: dict[str, str] = {}
    for text in requirements:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if specifier := public_range(requirement.specifier):
            name = canonicalize_name(requirement.name)
            specifiers[name] = either([specifiers.get(name, specifier), specifier])
    return specifiers


def ranges_in_text(text: str) -> dict[str, str]:
    """By package, in a line such as `trl>=1, <2 peft==0.17 and why`."""
    return ranges_in(re.findall(r"[\w.-]+(?:[ ,]*[<>=!~]=?\s*\d[\w.*+]*)+", text))
