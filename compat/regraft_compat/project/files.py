"""Read and replace a project's configuration files, within limits."""

import codecs
import os
import re
import shutil
import tomllib
from pathlib import Path
from typing import Any

from regraft_compat.errors import BadUsage, Unavailable

SIZE_LIMIT = 4 << 20
DEPTH_LIMIT = 50
# tomllib needs memory by the square of a dotted key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{DEPTH_LIMIT}}}""")
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8-sig"}


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            content = stream.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise BadUsage(f"cannot read {path}: {error.strerror}") from None
    if len(content) > SIZE_LIMIT:
        raise BadUsage(f"{path} is larger than {SIZE_LIMIT >> 20} MiB, the limit for a configuration file")
    return content


def encoding_of(content: bytes) -> str:
    """By the byte order mark, as pip does. PowerShell writes UTF-16."""
    return next((name for mark, name in _ENCODINGS.items() if content.startswith(mark)), "utf-8")


def read_text(path: Path, errors: str = "strict") -> str:
    content = read_bytes(path)
    try:
        return content.decode(encoding_of(content), errors)
    except UnicodeError as error:
        raise BadUsage(f"{path} is not UTF-8: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    too_deep = BadUsage(f"{path} is nested more than {DEPTH_LIMIT} deep, the limit for a configuration file")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadUsage(f"{path} is not valid TOML: {error}") from None
    level: list[Any] = [document]
    for _ in range(DEPTH_LIMIT):
        inner = (each for nest in level for each in (nest.values() if isinstance(nest, dict) else nest))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise too_deep
    return document


def replace_file(path: Path, content: bytes) -> None:
    """All at once, through a link, and keeping the file's mode."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None
