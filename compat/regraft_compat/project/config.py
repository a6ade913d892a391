"""A project's configuration: `[tool.regraft]` in pyproject.toml, or a matrix file with the same keys."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

import regraft
from regraft.core import caps
from regraft.core.files import shipped_matrix
from regraft_compat.claims.dependencies import DependencyImports
from regraft_compat.claims.pins import KnownBreak, Pin, patch_pins
from regraft_compat.errors import BadUsage, nearest_hint
from regraft_compat.project.declarations import Declarations, Line, Selection
from regraft_compat.project.files import read_toml
from regraft_compat.project.formats.tree import Tree
from regraft_compat.project.ranges import declared_ranges
from regraft_compat.project.requirements import find_root, read_declarations
from regraft_compat.project.tables import Place, read_pin
from regraft_compat.sources.catalog import Package
from regraft_compat.versions import ranges_in_text

MATRIX_FILE = "regraft.toml"
RESULTS_FOLDER = ".regraft"
_SCHEMA = 1
_KEYS = {"schema": int, "packages": dict, "pins": list, "known": list, "scan": list, "exclude": list}
_KEYS |= {"training": str, "matrix": str, "requires": dict}


@dataclass
class Config:
    root: Path
    training: Path  # the folder of training results
    packages: dict[str, Package] = field(default_factory=dict)
    declared: dict[str, str] = field(default_factory=dict)  # the project's own ranges
    pins: list[Pin] = field(default_factory=list)
    known: list[KnownBreak] = field(default_factory=list)
    upcoming: dict[str, list[str]] = field(default_factory=dict, kw_only=True)  # each package's branches
    shipped_branches: set[str] = field(default_factory=set, kw_only=True)  # those that regraft lists
    scan: list[Path] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    requires: dict[str, str] = field(default_factory=dict)  # by a pattern of files, or FILE::FUNCTION
    configured: bool = False
    warnings: list[str] = field(default_factory=list)
    declarations: Declarations = field(default_factory=Declarations)
    demands_training: bool = False  # the project names a folder of training results
    suites: dict[str, list[str]] = field(default_factory=dict, kw_only=True)  # that a cap needs, by package
    chooses_scan: bool = False
    is_regraft: bool = False

    def track(self, name: str) -> str:
        """The package of this name or module. A new one is tracked from its first release."""
        for package in self.packages.values():
            if canonicalize_name(name) == package.name or name == package.module:
                return package.name
        name = canonicalize_name(name)
        caveats = tuple(dict.fromkeys([*self.declarations.caveats[""], *self.declarations.caveats[name]]))
        specifier = self.declared.get(name, "")
        self.packages[name] = Package(name, name.replace("-", "_"), supported=specifier, caveats=caveats)
        return name

    def tracked(self, name: str) -> str:
        if canonicalize_name(name) not in self.packages:
            hint = nearest_hint(name, self.packages)
            raise BadUsage(f"{name!r} is not a tracked package ({', '.join(self.packages)}){hint}")
        return canonicalize_name(name)

    def read_against(self, given: Sequence[str]) -> list[tuple[str, str]]:
        """Each `PACKAGE=RELEASE` as a pair. A release alone is one of TRL."""
        pairs = []
        for text in given:
            name, separator, place = text.partition("=")
            if not separator:
                name, place = "trl", text
            if not place.lstrip("=") or "/" in name:
                raise BadUsage("--against takes PACKAGE=RELEASE, as in trl=1.0.0")
            pairs.append((self.tracked(name), place.removeprefix("=")))
        return pairs


def for_checking(file: Path | None = None, start: Path | None = None) -> Config:
    """The configuration in force here. Where the project has none, it is regraft's own."""
    config = for_project(start or Path.cwd(), file)
    if config.configured:
        return config
    own = _own(shipped_matrix(), None)
    if config.declared.keys() & own.packages.keys():
        own.warnings.append(
            f"{config.root} has no [tool.regraft] or {MATRIX_FILE}, so regraft's own pins are checked; "
            "`regraft scan` checks that project's code"
        )
    return own


def with_regrafts_pins(config: Config) -> Config:
    own = _own(shipped_matrix(), None)
    return replace(config, pins=own.pins, known=own.known, scan=own.scan, exclude=[])


def for_project(start: Path, file: Path | None = None) -> Config:
    start = (file.parent if file else start).resolve()
    marked = find_root(start)
    root = marked or (start if start.is_dir() else start.parent)
    pyproject = root / "pyproject.toml"
    document = read_toml(pyproject) if pyproject.is_file() else {}
    chosen = file if file and file.resolve() != pyproject else None
    tree = Tree(pyproject, document)
    if tree.get(str, "project", "name") == "regraft" and not chosen:
        return _own(root / "matrix" if (root / "matrix/pins.toml").is_file() else shipped_matrix(), root)
    config = _defaults(shipped_matrix(), root, read_declarations(root))
    if chosen and chosen.name == "pyproject.toml":
        pyproject, document, chosen = chosen, read_toml(chosen), None
    if chosen:
        _read(config, read_toml(chosen), Place(chosen))
    else:
        table = document.get("tool", {}).get("regraft")
        if table is not None:
            _read(config, table, Place(pyproject, "tool.regraft"))
        if (root / MATRIX_FILE).is_file() and (table or {}).get("matrix") != MATRIX_FILE:
            _read(config, read_toml(root / MATRIX_FILE), Place(root / MATRIX_FILE))
    # Pins do not cover code that was written after them. But what lies around a loose pin file is not theirs.
    if not config.chooses_scan and (marked or not config.pins):
        config.scan = [root]
    return config


def _defaults(matrix: Path, root: Path, declarations: Declarations) -> Config:
    config = Config(
        root, root / RESULTS_FOLDER, declared=declared_ranges(declarations), declarations=declarations
    )
    _read(config, read_toml(matrix / "packages.toml"), Place(matrix / "packages.toml"))
    config.configured, config.shipped_branches = False, set().union(*config.upcoming.values())
    return config


def _own(matrix: Path, checkout: Path | None) -> Config:
    root = checkout or Path(regraft.__file__).parents[1]
    config = _defaults(matrix, root, read_declarations(checkout) if checkout else _installed_caps(root))
    config.training, config.demands_training, config.is_regraft = matrix / "training", True, True
    config.pins += patch_pins()
    _read(config, read_toml(matrix / "pins.toml"), Place(matrix / "pins.toml"))
    config.scan, config.chooses_scan = [Path(regraft.__file__).parent], True
    return config


def _installed_caps(root: Path) -> Declarations:
    lines = [Line(name, str(specifier), root, ()) for name, specifier in caps.supported().items()]
    return Declarations([Selection("", lines, is_base=True)])


def _read(config: Config, table: Any, place: Place) -> None:
    place.check(table, _KEYS)
    if table.get("schema", _SCHEMA) != _SCHEMA:
        place.fail(f"schema {table['schema']} needs a newer regraft; this one reads schema {_SCHEMA}")
    config.configured, folder = True, place.file.parent
    for name, settings in table.get("packages", {}).items():
        _read_package(config, name, settings, place.inside(f"packages.{name}"))
    names = {pin.name for pin in config.pins}
    for number, entry in enumerate(table.get("pins", []), 1):
        _add_pin(config, entry, place.inside(f"pins[{number}]"), names)
    for number, entry in enumerate(table.get("known", []), 1):
        here = place.inside(f"known[{number}]")
        here.check(entry, {"pin": str, "versions": str, "reason": str}, ("pin", "versions", "reason"))
        config.known.append(KnownBreak(entry["pin"], here.version_range(entry, "versions"), entry["reason"]))
    for path in (folder / name for name in place.strings(table, "scan")):
        if not path.exists():
            place.fail(f"scan names {path}, which does not exist")
        config.scan.append(path)
    config.chooses_scan |= "scan" in table
    config.exclude += place.strings(table, "exclude")
    for key, text in table.get("requires", {}).items():
        if not isinstance(text, str) or ranges_in_text(text).keys().isdisjoint(config.packages):
            place.inside("requires").fail(f"{key!r} must be a range of a tracked package, as in 'trl>=1,<2'")
        config.requires[key] = text
    if "training" in table:
        config.training, config.demands_training = folder / table["training"], True
    if "matrix" in table:
        if place.file.name != "pyproject.toml":
            place.fail("only pyproject.toml can name a matrix file")
        _read(config, read_toml(folder / table["matrix"]), Place(folder / table["matrix"]))


def _read_package(config: Config, name: str, settings: object, place: Place) -> None:
    given = dict(place.check(settings, {"since": str, "module": str, "upcoming": list, "suites": list}))
    try:
        Version(given.get("since", "0"))
    except InvalidVersion:
        place.fail(f"since = {given['since']!r} is not a version")
    name = config.track(name)
    if not all(branch.startswith("git+") for branch in place.strings(given, "upcoming")):
        place.fail("upcoming must list branches as git+URL@REF")
    config.upcoming[name] = given.pop("upcoming", config.upcoming.get(name, []))
    if not all(re.fullmatch(r"\w[\w-]*", suite) for suite in place.strings(given, "suites")):
        place.fail("suites must list the names of folders inside the folder of training results")
    config.suites[name] = given.pop("suites", config.suites.get(name, []))
    config.packages[name] = replace(config.packages[name], **given)


def _add_pin(config: Config, entry: object, place: Place, names: set[str]) -> None:
    pin = read_pin(entry, place)
    modules = [package.module for package in config.packages.values()]
    if (module := pin.forms[0].module) not in modules:
        place.fail(
            f"{module!r} is not tracked{nearest_hint(module, modules)}; add [packages.{module}] to track it"
        )
    for form in pin.forms:
        if isinstance(form, DependencyImports) and form.companion not in config.packages:
            place.fail(
                f"companion {form.companion!r} is not tracked{nearest_hint(form.companion, config.packages)}"
            )
    if pin.name in names:
        place.fail(f"another pin is named {pin.name!r}; give this one its own name")
    names.add(pin.name)
    config.pins.append(pin)
