"""The ranges that an installer would obey, for each choice of extras, Python and platform."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

from packaging.markers import Marker
from packaging.version import Version

from regraft.core.caps import within
from regraft_compat.project.declarations import Declarations, Line, Selection
from regraft_compat.versions import all_of, ceiling, either

_PYTHONS = [f"3.{minor}.{patch}" for minor in range(7, 16) for patch in (0, 99)]
_SYSTEMS = {
    ("linux", "x86_64"): ("Linux", "posix"),
    ("linux", "aarch64"): ("Linux", "posix"),
    ("darwin", "arm64"): ("Darwin", "posix"),
    ("darwin", "x86_64"): ("Darwin", "posix"),
    ("win32", "AMD64"): ("Windows", "nt"),
}


class Machine(NamedTuple):
    python: str
    system: tuple[str, str]


class Range(NamedTuple):
    specifier: str
    selection: Selection
    lines: list[Line]  # all of the selection's for this package
    machine: Machine | None  # None if it has no marker, or one that fits no machine that is tried


def declared_ranges(declared: Declarations) -> dict[str, str]:
    """By package, all that some installation of the project may get."""
    return {
        name: either(dict.fromkeys(each.specifier for each in found))
        for name, found in ranges(declared).items()
    }


def ranges(declared: Declarations, only: str | None = None) -> dict[str, list[Range]]:
    found: dict[str, list[Range]] = defaultdict(list)
    bounds: dict[str, list[Range]] = defaultdict(list)  # on what only other packages require
    for selection in declared.selections:
        for name, lines in by_name(line for line in selection.lines if only in (None, line.name)).items():
            required = any(line.role == "requires" for line in lines)
            (found if required else bounds)[name] += _ranges(lines, selection, declared.python)
    every = {name: _under_the_cap(_stated(each)) for name, each in (bounds | found).items()}
    return {name: each for name, each in every.items() if each}


def _stated(found: list[Range]) -> list[Range]:
    """A bare name leaves the range to other files. Beside a range in its own file, it means "any"."""
    bounding = {line.file for each in found if each.specifier for line in each.lines}

    def is_open(each: Range) -> bool:
        return all(line.file in bounding for line in each.lines)

    return [each for each in found if each.specifier or not bounding or is_open(each)]


def _under_the_cap(found: list[Range]) -> list[Range]:
    """A side file that only sets a floor does not lift the project's own cap."""
    own = either(each.specifier for each in found if not each.selection.is_side_file)
    return [
        each._replace(specifier=all_of([each.specifier, ceiling(own)]) or each.specifier)
        if each.selection.is_side_file and not ceiling(each.specifier)
        else each
        for each in found
    ]


def by_name(lines: Iterable[Line]) -> dict[str, list[Line]]:
    grouped = defaultdict(list)
    for line in lines:
        grouped[line.name].append(line)
    return grouped


def _ranges(lines: list[Line], selection: Selection, python: str) -> Iterator[Range]:
    needed = any(line.role == "requires" for line in lines)
    for holding, machines in _outcomes(frozenset(line.marker for line in lines), python).items():
        active = [line for line in lines if line.marker in holding]
        if any(line.role == "requires" or not needed for line in active):
            for specifier, machine in product(_admitted(active), machines):
                yield Range(specifier, selection, lines, machine)


@cache
def _outcomes(markers: frozenset[str], python: str) -> dict[frozenset[str], list[Machine | None]]:
    """Each set of markers that can hold together, with a machine for each Python on which it does."""
    if markers == {""}:
        return {markers: [None]}
    outcomes: dict[frozenset[str], dict[str, Machine | None]] = defaultdict(dict)
    unmet = set(markers)
    for machine in starmap(Machine, product(pythons("", " ".join([python, *markers])), _SYSTEMS)):
        holding = frozenset(marker for marker in markers if applies(marker, machine))
        unmet -= holding
        if within(machine.python, python):
            outcomes[holding].setdefault(machine.python, machine)
    outcomes |= {frozenset({"", marker}): {"": None} for marker in sorted(unmet)}
    return {holding: list(machines.values()) for holding, machines in outcomes.items()}


def _admitted(lines: Sequence[Line]) -> list[str]:
    """What these lines admit together. If they exclude each other, each is checked by itself."""
    overrides = [line for line in lines if line.role == "overrides"]
    specifiers = [line.specifier for line in overrides or lines]
    together = _together(tuple(specifiers))
    return specifiers if together is None else [together]


_together = cache(all_of)


def pythons(specifier: str, mentions: str = "") -> list[str]:
    """The Python releases that are tried: the ends of each series, and those that the texts name."""
    named = [
        [*map(int, found.split(".")), 0] for found in re.findall(r"\b3(?:\.\d+)+", f"{specifier} {mentions}")
    ]
    near = [f"3.{minor + step}.{patch}" for _, minor, patch, *_ in named for step in (0, 1)]
    return [version for version in sorted({*_PYTHONS, *near}, key=Version) if within(version, specifier)]


@cache
def applies(marker: str, machine: Machine) -> bool:
    if not marker:
        return True
    values = {"python_full_version": machine.python, "python_version": machine.python.rpartition(".")[0]}
    values |= dict(zip(("sys_platform", "platform_machine"), machine.system, strict=True))
    values |= dict(zip(("platform_system", "os_name"), _SYSTEMS[machine.system], strict=True))
    try:
        return _marker(marker).evaluate(values | {"extra": ""})
    except (ValueError, KeyError):  # a comparison that has no meaning
        return False


_marker = cache(Marker)


def beside(one: Range, python: str) -> Iterator[dict[str, str]]:
    """The version ranges of all that is installed with this range, on each machine where it applies."""
    markers = frozenset(line.marker for line in one.selection.lines)
    here = [frozenset(marker for marker in markers if applies(marker, one.machine))] if one.machine else None
    for holding in here or _outcomes(markers, python):
        active = by_name(line for line in one.selection.lines if line.marker in holding)
        yield {name: either(_admitted(lines)) for name, lines in sorted(active.items())}
