"""Find a project's files, tell their kinds apart, and parse those that hold Python."""

import ast
import codecs
import io
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from regraft_compat import disk
from regraft_compat.scanning import notebooks
from regraft_compat.symbols import syntax

FileKind = Literal["python", "notebook", "recipe", "shell", "make", "prose"]
Tell = Callable[[str], None]

_LIMITS_MIB: dict[FileKind | None, int] = {"python": 16, "notebook": 256}  # a notebook holds its images
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages", "build", "dist")
_SUFFIXES: dict[FileKind, tuple[str, ...]] = {
    "python": (".py",),
    "notebook": (".ipynb",),
    "recipe": (".yaml", ".yml"),
    "shell": (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs"),
    "make": (".mk", ".make"),
    "prose": (".md",),
}
_MAY_BE_SCRIPTS = ("", ".job", ".sub", ".sl", ".slrm", ".srun", ".lsf", ".sge")  # their `#!` line tells
_NEWER_SYNTAX = {
    r"^\s*type\s+\w+\s*[=\[]|\b(def|class)\s+\w+\s*\[|^f-string": (3, 12),
    r"^\s*except\b[^(:]*,|(?<![\w\"'\\])t[\"']": (3, 14),
}


def kind_of(path: Path, named: bool = False) -> FileKind | None:
    """A file that the user `named` may be of a form that is not looked for in folders."""
    suffix = path.suffix.lower()
    if kind := next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None):
        return kind
    if path.stem.lower() in ("makefile", "gnumakefile"):
        return "make"
    if named and suffix == ".json":
        return "recipe"
    if (named or suffix in _MAY_BE_SCRIPTS) and path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            first = file.readline(200).removeprefix(codecs.BOM_UTF8)
        if re.match(rb"#!.*\b(ba|z|da)?sh\b", first):
            return "shell"
        if re.match(rb"#!.*\bpython", first):
            return "python"
    return "python" if named and suffix in ("", ".pyi", ".pyw") else None


def find_documents(
    paths: Sequence[Path], root: Path, exclude: Sequence[str], fail: Tell, skip: Tell
) -> dict[Path, FileKind]:
    def wanted(path: Path) -> bool:
        relative = Path(os.path.relpath(path, root)).as_posix()
        return not any(fnmatch(relative, pattern.rstrip("/")) for pattern in exclude)

    def is_source_folder(folder: Path) -> bool:
        generated = folder.name in _NOT_SOURCE and not (folder / "__init__.py").exists()
        environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
        if folder.name.startswith(".") or generated or environment or not wanted(folder):
            return False
        if folder.is_symlink() and not any(folder.resolve().is_relative_to(p.resolve()) for p in paths):
            skip(f"{folder} is a link to a folder, and is scanned only if it is named")
        return True

    found: dict[Path, FileKind] = {}
    for path in (path for path in paths if not path.is_dir()):
        if (kind := kind_of(path, named=True)) and kind != "prose":
            found[path] = kind
        else:
            fail(f"{path} is not Python, a notebook, a recipe, a shell script or a Makefile")
    for path in filter(Path.is_dir, paths):
        for parent, folders, names in os.walk(
            path, onerror=lambda e: fail(f"cannot read {e.filename}: {e.strerror}")
        ):
            folders[:] = sorted(name for name in folders if is_source_folder(Path(parent, name)))
            files = (Path(parent, name) for name in sorted(names))
            found |= {file: kind for file in files if (kind := kind_of(file)) and wanted(file)}
    return found


def module_name(path: Path) -> str:
    parts, folder = [path.stem] * (path.stem != "__init__"), path.absolute().parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        parts.insert(0, folder.name)
        folder = folder.parent
    return ".".join(parts)


def read_source(path: Path) -> bytes:
    return disk.read_bytes(path, _LIMITS_MIB.get(kind_of(path, named=True), 1))


def read_script(path: Path) -> str:
    content = read_source(path)
    text = content.decode(disk.encoding_of(content), "replace")  # flags and names are ASCII
    if "\0" in text:
        raise disk.Refused("is not UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cells_of(path: Path, fail: Tell, skip: Tell | None = None) -> list[tuple[int, str]]:
    """Each code cell with its number, from 1. A Python file is one cell, numbered 0."""
    try:
        is_notebook = path.suffix.lower() == ".ipynb"
        content = read_source(path)
        return notebooks.code_cells(content) if is_notebook else [(0, syntax.decode(content))]
    except disk.Refused as error:
        fail(f"{path} {error}")
    except notebooks.OtherLanguage as error:
        (skip or fail)(f"{path} is a notebook in {error}")
    except (*syntax.UNPARSABLE, TypeError, AttributeError) as error:
        fail(f"{path} cannot be parsed: {syntax.why_unparsable(error)}")
    return []


def comments_in(path: Path, pattern: re.Pattern[str]) -> Iterator[tuple[int, int, range, re.Match[str]]]:
    """Each comment that matches, with its cell, its line, and the lines of the statement that it is about."""
    kind, cells = kind_of(path, named=True), []
    with suppress(disk.Refused):  # the scan has reported that
        cells = (
            cells_of(path, lambda problem: None)
            if kind in ("python", "notebook")
            else [(0, read_script(path))]
        )
    for cell, text in (each for each in cells if pattern.search(each[1])):
        lines = [line.strip() for line in text.split("\n")]
        for number, comment in _python_comments(text) if kind == "python" else enumerate(lines, 1):
            if not (match := pattern.search(comment)):
                continue
            first = number
            while first < len(lines) and lines[first - 1].startswith("#"):
                first += 1
            last = first
            while last < len(lines) and lines[last - 1].endswith("\\"):  # no comment can stand among these
                last += 1
            while first > 1 and lines[first - 2].endswith("\\"):
                first -= 1
            yield cell, number, range(first, last + 1), match


def _python_comments(text: str) -> Iterator[tuple[int, str]]:
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                yield token.start[0], token.string


def parse_document(path: Path, fail: Tell, skip: Tell | None = None) -> Iterator[tuple[int, ast.Module]]:
    for number, text in cells_of(path, fail, skip):
        name = f"cell {number} of {path}" if number else str(path)
        try:
            yield number, notebooks.parse_cell(text) if number else syntax.parse(text)
        except syntax.UNPARSABLE as error:
            fail(f"{name} cannot be parsed: {syntax.why_unparsable(error)}{_about_python(error, text)}")


def _about_python(error: BaseException, text: str) -> str:
    """Files are parsed by the Python that runs regraft, which may be older than the project's."""
    if not isinstance(error, SyntaxError):
        return ""
    running = "Python {}.{}".format(*sys.version_info[:2])
    line = "".join(text.split("\n")[(error.lineno or 1) - 1 :][:1])
    for pattern, version in _NEWER_SYNTAX.items():
        if version > sys.version_info[:2] and any(re.search(pattern, each) for each in (line, error.msg)):
            needed = "Python {}.{}".format(*version)
            return f"; this looks like syntax of {needed}, and regraft runs on {running}: run it on {needed}"
    return f"; if that is syntax newer than {running}, run regraft on a newer Python"
