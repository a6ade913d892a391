"""Edit a project's files, keeping their comments, layout, line endings and encoding."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import tomlkit
from packaging.specifiers import SpecifierSet

from regraft_compat.disk import encoding_of
from regraft_compat.project.declarations import Keys, Line
from regraft_compat.project.files import read_bytes, replace_file
from regraft_compat.project.formats import poetry
from regraft_compat.versions import alternatives, public_range

BOUND = r"([<>=!~]=?=?)([ \t]*)([\w.*+!]+)"
_BOUNDS = rf"{BOUND}(?:[ \t]*,[ \t]*{BOUND})*"

# From one range as it is written to the range that takes its place.
Change = Callable[[str], str]


class CannotEdit(Exception):
    pass


@contextmanager
def edit_toml(path: Path) -> Iterator[tomlkit.TOMLDocument]:
    before = read_bytes(path) if path.exists() else b""
    document = tomlkit.parse(before.decode(encoding_of(before)))
    yield document
    text = document.as_string()
    if b"\r\n" in before and b"\n" not in before.replace(b"\r\n", b""):
        text = re.sub(r"\r?\n", "\r\n", text)
    replace_file(path, text.encode(encoding_of(before)))


def edited(lines: Sequence[Line], change: Change) -> dict[Path, bytes]:
    """The new content of each file in which one of these lines changes. Nothing is written."""
    changing = [line for line in lines if any(change(part) != part for part in alternatives(line.specifier))]
    if not (editable := [line for line in changing if not line.fixed and not line.url]):
        fixed = (f"{line.file} cannot be edited: {line.fixed or 'it names a URL'}" for line in changing)
        raise CannotEdit(next(fixed, "no requirement in the project's files has that bound"))
    contents = {}
    for file in dict.fromkeys(line.file for line in editable):
        before = read_bytes(file)
        encoding = "utf-16-be" if before.startswith(b"\xfe\xff") else encoding_of(before)
        text = before.decode(encoding, "surrogateescape")
        # One line may be read twice: as a requirement, and through `-c`. An edit moves what is to its right.
        own = {(line.spot, line.column, line.specifier): line for line in editable if line.file == file}
        for line in sorted(own.values(), key=lambda line: -line.column):
            if isinstance(line.spot, range):
                text = _in_rows(text, line, line.spot, change)
            else:
                text = _in_toml(text, line, line.spot, change)
        contents[file] = text.encode(encoding, "surrogateescape")
    return contents


def _in_toml(text: str, line: Line, keys: Keys, change: Change) -> str:
    document = tomlkit.parse(text)
    holder: Any = reduce(getitem, keys[:-1], document)  # type: ignore[arg-type]
    old = holder.get(keys[-1], tomlkit.string("")) if keys[-1] == "version" else holder[keys[-1]]
    new = _in_poetry(str(old), change) if line.poetry else _in_requirement(str(old), line, change)
    holder[keys[-1]] = tomlkit.string(new, literal=old.as_string()[0] == "'")
    return document.as_string()


def _in_poetry(constraint: str, change: Change) -> str:
    def edit(part: re.Match[str]) -> str:
        ranges = alternatives(poetry.range_of(part[0]))
        specifiers = [",".join(sorted(each.split(","), reverse=True)) for each in ranges]  # the floor first
        if re.fullmatch(_BOUNDS, part[0]) and not re.match(r"[=~](?!=)", part[0]):
            return change(part[0])
        return part[0] if [*map(change, specifiers)] == specifiers else " || ".join(map(change, specifiers))

    return re.sub(r"[^|\s](?:[^|]*[^|\s])?", edit, constraint or "*")


def _in_rows(text: str, line: Line, spot: range, change: Change) -> str:
    rows = re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", text)
    start, end = (sum(map(len, rows[:row])) for row in (spot.start, spot.stop))
    start += len(text[start:end].encode(errors="replace")[: line.column].decode(errors="ignore"))
    return text[:start] + _in_requirement(text[start:end], line, change) + text[end:]


def _in_requirement(text: str, line: Line, change: Change) -> str:
    name = "[-_.]+".join(line.name.split("-"))
    bounds = rf"(?:[\s\\(]*(?P<bounds>{_BOUNDS})|(?P<none>)(?=\s*(?:$|[;#\"'\\-])))"
    pattern = re.compile(rf"(?<![\w./-]){name}(?![\w.-])(?:[ \t]*\[[^]\n]*\])?+{bounds}", re.I | re.M)
    found = [
        match
        for match in pattern.finditer(text)
        if _same(match["bounds"] or "", line.specifier)
        and "#" not in text[: match.start()].rpartition("\n")[2]
    ]
    if not found:
        raise CannotEdit(
            f"the requirement on {line.name} in {line.file} is split in a way that cannot be edited"
        )
    start, end = found[0].span("bounds" if found[0]["bounds"] else "none")
    return text[:start] + change(text[start:end]) + text[end:]


def _same(bounds: str, specifier: str) -> bool:
    try:
        return public_range(SpecifierSet(bounds)) == specifier
    except ValueError:
        return False
