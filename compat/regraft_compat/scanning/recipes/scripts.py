"""The commands in each kind of file that has any."""

import re
from collections.abc import Iterator
from pathlib import Path

from regraft_compat.disk import Refused
from regraft_compat.scanning import notebooks
from regraft_compat.scanning.files import FileKind, Tell, cells_of, read_script
from regraft_compat.scanning.recipes import make
from regraft_compat.scanning.recipes.shell import Command, Shell, with_marks

_EXAMPLE = re.compile(
    r"^[ \t#$>]*+((?:\w+=\S* +)*+(?:python[\d.]*|accelerate|torchrun|deepspeed|trl|uv) (?:.*\\\n)*.*)",
    re.MULTILINE,
)


def commands_in(path: Path, kind: FileKind, skip: Tell) -> Iterator[tuple[int, Command]]:
    """Each with its cell's number, or 0."""
    shell = Shell()
    try:
        if kind == "notebook":
            for cell, text in cells_of(path, lambda problem: None):
                # Unquoted, `trl>=1` would be a redirection; what the author meant is plain.
                script = re.sub(
                    r"(?<= )[\w.\[\]-]+(?:[<>=!~]=?[\w.*+,]+)+", _quoted, notebooks.as_shell(text)
                )
                yield from ((cell, command) for command in shell.commands(with_marks(script)))
        elif kind == "make":
            for line, text in make.shell_lines(with_marks(read_script(path))):
                yield from ((0, command) for command in shell.commands(text, line))
        else:
            yield from ((0, command) for command in shell.commands(with_marks(read_script(path))))
    except RecursionError:
        raise Refused("is nested too deeply") from None
    if shell.unparsed:
        skip(f"{path}:{shell.unparsed[0]} cannot be parsed as shell, so flags may have been missed")


def examples_in(path: Path) -> Iterator[Command]:
    """The commands that a page, a comment or a docstring shows with a recipe."""
    try:
        for example in _EXAMPLE.findall(read_script(path)):
            if re.search(r"\.(ya?ml|json)\b", example):
                yield from Shell().commands(with_marks(re.sub(r"\n[ \t]*#", "\n", example)))
    except (Refused, RecursionError):
        return  # they only help to match recipes with scripts


def _quoted(requirement: re.Match[str]) -> str:
    return f"'{requirement[0]}'" if re.search(r"[<>]=?\d", requirement[0]) else requirement[0]
