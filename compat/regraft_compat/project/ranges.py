"""The ranges that an installer would obey, for each choice of extras, Python and platform."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from packaging.markers import Marker
from packaging.version import Version

from regraft.core.caps import within
from regraft_compat.project.declarations import Declarations, Line, Selection
from regraft_compat.versions import all_of, either

_PYTHONS = [f"3.{minor}.{patch}" for minor in range(7, 16) for patch in (0, 99)]
_SYSTEMS = {
    ("linux", "x86_64"): ("Linux", "posix"),
    ("linux", "aarch64"): ("Linux", "posix"),
    ("darwin", "arm64"): ("Darwin", "posix"),
    ("darwin", "x86_64"): ("Darwin", "posix"),
    ("win32", "AMD64"): ("Windows", "nt"),
}


@dataclass(frozen=True)
class Machine:
    python: str
    system: tuple[str, str]
    extra: str = ""


@dataclass(frozen=True)
class Range:
    window: str
    selection: Selection
    machine: Machine | None  # None if it has no marker, or one that fits no machine that is tried


def declared_windows(declared: Declarations) -> dict[str, str]:
    """By package, all that some installation of the project may get."""
    return {name: either(each.window for each in found) for name, found in ranges(declared).items()}


def ranges(declared: Declarations) -> dict[str, list[Range]]:
    found: dict[str, list[Range]] = defaultdict(list)
    bounds: dict[str, list[Range]] = defaultdict(list)  # on what only other packages require
    for selection in declared.selections:
        for name, lines in by_name(selection.lines).items():
            required = any(line.role == "requires" for line in lines)
            (found if required else bounds)[name] += _ranges(lines, selection, declared.python)
    every = {name: _stated(name, each) for name, each in (bounds | found).items()}
    return {name: each for name, each in every.items() if each}


def _stated(name: str, found: list[Range]) -> list[Range]:
    """A bare name leaves the range to other files. Only beside its own file's extras does it mean "any"."""

    def files(each: Range) -> set:
        return {line.file for line in each.selection.lines if line.name == name}

    stating = [each for each in found if each.window]
    if len(stating) in (0, len(found)):
        return found
    bounding = set().union(*map(files, stating))
    return [each for each in found if each.window or (each.selection.is_base and files(each) <= bounding)]


def by_name(lines: Iterable[Line]) -> dict[str, list[Line]]:
    grouped = defaultdict(list)
    for line in lines:
        grouped[line.name].append(line)
    return grouped


def _ranges(lines: list[Line], selection: Selection, python: str) -> Iterator[Range]:
    markers = {line.marker for line in lines if line.marker}
    if not markers:
        yield from (Range(window, selection, None) for window in _windows(lines))
        return
    text = " ".join(sorted(markers))
    extras = ["", *dict.fromkeys(re.findall(r'extra == "([^"]*)"', text))]
    every = [Machine(*parts) for parts in product(pythons("", f"{text} {python}"), _SYSTEMS, extras)]
    needed = any(line.role == "requires" for line in lines)
    seen = set()
    for machine in (machine for machine in every if within(machine.python, python)):
        active = tuple(line for line in lines if applies(line.marker, machine))
        installed = any(line.role == "requires" or not needed for line in active)
        if installed and (active, machine.python) not in seen:
            seen.add((active, machine.python))
            yield from (Range(window, selection, machine) for window in _windows(active))
    for marker in sorted(markers):
        if not any(applies(marker, machine) for machine in every):
            active = tuple(line for line in lines if line.marker in ("", marker))
            yield from (Range(window, selection, None) for window in _windows(active))


def _windows(lines: Sequence[Line]) -> list[str]:
    """What these lines admit together. If they exclude each other, each is checked by itself."""
    overrides = [line for line in lines if line.role == "overrides"]
    windows = [line.window for line in overrides or lines]
    together = _together(tuple(windows))
    return windows if together is None else [together]


_together = cache(all_of)


def pythons(window: str, mentions: str = "") -> list[str]:
    """The Python releases that are tried: the ends of each series, and those that the texts name."""
    named = [
        [*map(int, found.split(".")), 0] for found in re.findall(r"\b3(?:\.\d+)+", f"{window} {mentions}")
    ]
    near = [f"3.{minor + step}.{patch}" for _, minor, patch, *_ in named for step in (0, 1)]
    return [version for version in sorted({*_PYTHONS, *near}, key=Version) if within(version, window)]


@cache
def applies(marker: str, machine: Machine) -> bool:
    if not marker:
        return True
    values = {"python_full_version": machine.python, "python_version": machine.python.rpartition(".")[0]}
    values |= dict(zip(("sys_platform", "platform_machine"), machine.system, strict=True))
    values |= dict(zip(("platform_system", "os_name"), _SYSTEMS[machine.system], strict=True))
    try:
        return _marker(marker).evaluate(values | {"extra": machine.extra})
    except (ValueError, KeyError):  # a comparison that has no meaning
        return False


_marker = cache(Marker)


def beside(one: Range, python: str) -> Iterator[dict[str, str]]:
    """The windows of all that is installed with this range, on each machine where it applies."""
    for machine in [one.machine] if one.machine else _machines_that_differ(one.selection, python):
        active = by_name(line for line in one.selection.lines if applies(line.marker, machine))
        yield {name: either(_windows(lines)) for name, lines in sorted(active.items())}


def _machines_that_differ(selection: Selection, python: str) -> list[Machine]:
    markers = sorted({line.marker for line in selection.lines})
    machines = (Machine(*parts) for parts in product(pythons(python), _SYSTEMS))
    return list({tuple(applies(marker, each) for marker in markers): each for each in machines}.values())
