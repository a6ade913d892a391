"""The version ranges that a project declares, wherever it declares them."""

import codecs
import configparser
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from regraft_compat.errors import BadUsage
from regraft_compat.sources.catalog import parse_requirement, requirement_on
from regraft_compat.sources.files import read_metadata
from regraft_compat.symbols import syntax

_MARKS = ("pyproject.toml", "regraft.toml", "setup.py", "setup.cfg", "requirements*.txt", "PKG-INFO", ".git")


def find_root(start: Path) -> Path | None:
    """The nearest folder, from `start` upwards, that describes a project."""
    for folder in (start, *start.parents):
        if folder.is_dir() and (
            any(any(folder.glob(mark)) for mark in _MARKS) or _installed_metadata(folder)
        ):
            return folder
    return None


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        content = path.read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
        return content.decode("utf-16" if wide else "utf-8-sig", errors)
    except OSError as error:
        raise BadUsage(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadUsage(f"{path} is not UTF-8: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadUsage(f"{path} is not valid TOML: {error}") from None


def declared_windows(root: Path) -> dict[str, str]:
    """By package. The first place that gives a package a range decides."""
    windows: dict[str, str] = {}
    for lines in requirement_groups(root):
        for name in {canonicalize_name(r.name) for r in filter(None, map(parse_requirement, lines))}:
            windows[name] = windows.get(name) or requirement_on(lines, name, optional=True) or ""
    return windows


def requirement_groups(root: Path) -> Iterator[list[str]]:
    """Lists of requirements that are installed together; the base list comes first."""
    if (path := root / "pyproject.toml").is_file():
        document = read_toml(path)
        project = document.get("project", {})
        optional = [
            *project.get("optional-dependencies", {}).values(),
            *document.get("dependency-groups", {}).values(),
        ]
        for group in (project.get("dependencies", []), *optional):
            lines = [line for line in group if isinstance(line, str)]
            if invalid := [line for line in lines if parse_requirement(line) is None]:
                raise BadUsage(f"{path}: {invalid[0].partition('@')[0]!r} is not a valid requirement")
            yield lines
        poetry = document.get("tool", {}).get("poetry", {})
        for table in (poetry, *poetry.get("group", {}).values()):
            yield [name + _from_poetry(given) for name, given in table.get("dependencies", {}).items()]
    for path in [*root.glob("PKG-INFO"), *_installed_metadata(root)]:
        yield read_metadata(path.read_bytes())[1]
    for path in [*root.glob("requirements.txt"), *sorted(root.glob("requirements*/*.txt"))]:
        yield _from_requirements_file(path, set())
    if (path := root / "setup.cfg").is_file():
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(read_text(path, "replace"))
        except configparser.Error:
            raise BadUsage(f"{path} is not a valid configuration file") from None
        yield [line.strip() for line in parser.get("options", "install_requires", fallback="").splitlines()]
    if (path := root / "setup.py").is_file():
        try:
            texts = syntax.strings_in(syntax.parse(syntax.decode(path.read_bytes())))
        except syntax.UNPARSABLE:  # a scan names it; its requirements are still there to see
            texts = re.findall(r"""["']([^"'\n]+)["']""", read_text(path, "replace"))
        yield from ([text] for text in texts)
    for path in sorted(root.glob("requirements?*.txt")):
        yield _from_requirements_file(path, set())


def _installed_metadata(folder: Path) -> list[Path]:
    """An unpacked wheel has one; site-packages has many, and is no project."""
    found = list(folder.glob("*.dist-info/METADATA"))
    return found if len(found) == 1 else []


def _from_requirements_file(path: Path, seen: set[Path]) -> list[str]:
    lines = []
    text = read_text(path, "replace")  # only a comment can be other than ASCII
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = re.sub(r"(^|\s)(#|--hash).*", "", line).strip()
        if included := re.fullmatch(r"(?:-[rc]|--requirement|--constraint)[ =]*(\S+)", line):
            other = (path.parent / included[1]).resolve()
            if other not in seen and other.is_file():
                lines += _from_requirements_file(other, seen | {other})
        else:
            lines.append(line)
    return lines


def _from_poetry(constraint: object) -> str:
    text = constraint.get("version", "") if isinstance(constraint, dict) else constraint
    if not isinstance(text, str) or text in ("", "*"):
        return ""
    if text[0] not in "^~" or text.startswith("~="):
        return f"=={text}" if text[0].isdigit() else re.sub(r"(?<=[\w*]) +(?=[<>!])", ",", text)
    try:
        parts = Version(text[1:]).release
    except InvalidVersion:
        return ""
    first_nonzero = next((place for place, part in enumerate(parts) if part), len(parts) - 1)
    fixed = first_nonzero if text[0] == "^" else min(1, len(parts) - 1)
    return f">={text[1:]},<" + ".".join(map(str, [*parts[:fixed], parts[fixed] + 1]))
