"""The cells of a notebook: their Python, and the shell commands among it."""

import ast
import json
import re

from regraft_compat.symbols import syntax

_CELL_TYPES = ("code", "markdown", "raw")
_HOLDS_PYTHON = re.compile(r"\s*%%(time|timeit|capture|prun|python3?|(write)?file .*\.py)(\s|$)")
_HOLDS_SHELL = re.compile(r"\s*%%(bash|sh|shell|script +(ba)?sh|writefile .*\.sh)(\s|$)")
_ALIASES = "pip|conda|cd|ls|cat|cp|mv|rm|mkdir"  # IPython takes these without a %
_MAGIC = re.compile(rf"(\s*)(?:%time +(?P<code>.*)|(?:[\w, ]+= *)?[!%]|\?|[\w.]+\?+\s*$|(?:{_ALIASES}) )")
_MARKED_SHELL = "%%marked-shell "
_SHELL_LINE = re.compile(r"\s*(?:!+|%(?=pip|uv|conda|mamba|run)|(?=pip ))(.*)")


class OtherLanguage(Exception):
    """The notebook's kernel is not Python."""


def code_cells(content: bytes) -> list[tuple[int, str]]:
    try:
        notebook = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if "cells" not in notebook or any(cell.get("cell_type") not in _CELL_TYPES for cell in notebook["cells"]):
        raise ValueError("it is not a notebook of format 4")
    metadata = notebook.get("metadata") or {}
    stated = (metadata.get("kernelspec") or {}).get("language")
    language = stated or (metadata.get("language_info") or {}).get("name") or "python"
    if not re.search("python|pyspark|^py", language.lower()):
        raise OtherLanguage(language)
    cells = enumerate(notebook["cells"], 1)
    return [(number, _text(cell)) for number, cell in cells if cell["cell_type"] == "code"]


def _text(cell: dict) -> str:
    """A cell that its editor marks as another language starts with a magic, on the same line."""
    text, metadata = re.sub(r"\r\n?", "\n", "".join(cell.get("source", ""))), cell.get("metadata") or {}
    language = (metadata.get("vscode") or {}).get("languageId") or metadata.get("language") or "python"
    if language == "python" or text.lstrip().startswith(("%", "!")):
        return text
    return (_MARKED_SHELL if language in ("shellscript", "bash", "sh", "zsh") else "%%other ") + text


def parse_cell(text: str) -> ast.Module:
    """IPython's own syntax is blanked out, only on the lines where Python's parser stops."""
    is_other = text.lstrip().startswith("%%") and not _HOLDS_PYTHON.match(text)
    lines = [] if is_other else text.split("\n")
    while True:
        try:
            return syntax.parse("\n".join(lines), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        except SyntaxError as error:
            if not _blank_magic(lines, (error.lineno or 1) - 1):
                raise


def _blank_magic(lines: list[str], blamed: int) -> bool:
    # The tokenizer may blame a later line, as for an apostrophe or a bracket in a shell command.
    for place in [blamed, *range(len(lines))]:
        line = lines[place] if place < len(lines) else ""
        if magic := _MAGIC.match(line):
            lines[place] = magic[1] + (magic["code"] or "pass")
            while line.endswith("\\") and place + 1 < len(lines):
                place += 1
                line, lines[place] = lines[place], ""
            return True
    return False


def as_shell(text: str) -> str:
    """The cell with all but its shell commands blanked out."""
    if text.startswith(_MARKED_SHELL):
        return text.removeprefix(_MARKED_SHELL)
    if _HOLDS_SHELL.match(text):
        return text.replace("%%", "#", 1)
    lines: list[str] = []
    for line in text.split("\n"):
        if lines and lines[-1].rstrip().endswith("\\"):
            lines.append(line)
        else:
            command = _SHELL_LINE.match(line)
            lines.append(re.sub("^run ", "python ", command[1]) if command else "")
    return "\n".join(lines)
