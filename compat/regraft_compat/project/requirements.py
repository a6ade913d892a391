"""Find a project, and read every file in which it declares requirements."""

from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from regraft_compat.project.declarations import Declarations
from regraft_compat.project.files import read_toml
from regraft_compat.project.formats import pip, pyproject, setuptools
from regraft_compat.sources.settings import from_uv
from regraft_compat.versions import alternatives

_MARKS = ("pyproject.toml", "regraft.toml", "setup.py", "setup.cfg", "requirements*.txt", "PKG-INFO", ".git")
_FILES = ("requirements.txt", "requirements?*.txt", "*[-_]requirements.txt", "requirements*/*.txt")
_INPUTS = ("requirements*.in", "requirements*/*.in")


def find_root(start: Path) -> Path | None:
    """The nearest folder, from `start` upwards, that describes a project."""
    for folder in (start, *start.parents):
        if folder.is_dir() and (
            any(any(folder.glob(mark)) for mark in _MARKS) or _installed_metadata(folder)
        ):
            return folder
    return None


def read_declarations(root: Path) -> Declarations:
    found = Declarations()
    if (path := root / "uv.toml").is_file():
        found.indexes = from_uv(read_toml(path), path)
    if (path := root / "pyproject.toml").is_file():
        pyproject.read(path, found)
    if (path := root / "setup.cfg").is_file():
        setuptools.read_cfg(path, found)
    paths = [path for pattern in (*_FILES, *_INPUTS) for path in sorted(root.glob(pattern)) if path.is_file()]
    files = [pip.read(path, found, path.relative_to(root).as_posix()) for path in dict.fromkeys(paths)]
    main = [line for file in files if file.name == "requirements.txt" for line in file.lines]
    if (path := root / "setup.py").is_file():
        setuptools.read_py(path, found, main)
    constraints = {line.file for file in files for line in file.lines if line.role == "constrains"}
    for file in files:
        file.is_base = file.name == "requirements.txt"
        file.is_side_file = file.name not in ("requirements.txt", "requirements.in")
        if (root / file.name).resolve() not in constraints or file.is_base:
            found.selections.append(file)
    for path in [*root.glob("PKG-INFO"), *_installed_metadata(root)]:
        setuptools.read_built(path, found)
    try:
        list(map(SpecifierSet, alternatives(found.python)))
    except InvalidSpecifier:
        found.caveats[""].append(
            f"{root} requires Python {found.python!r}, which is no range, so it is left out"
        )
        found.python = ""
    return found


def _installed_metadata(folder: Path) -> list[Path]:
    """An unpacked wheel has one; site-packages has many, and is no project."""
    found = list(folder.glob("*.dist-info/METADATA"))
    return found if len(found) == 1 else []
