"""Read and replace a project's configuration files, within limits."""

import re
import tomllib
from pathlib import Path
from typing import Any

from regraft_compat import disk
from regraft_compat.errors import BadUsage, Unavailable

SIZE_LIMIT_MIB = 4
DEPTH_LIMIT = 50
# tomllib needs memory by the square of a dotted key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{DEPTH_LIMIT}}}""")


def read_bytes(path: Path) -> bytes:
    try:
        return disk.read_bytes(path, SIZE_LIMIT_MIB)
    except disk.Refused as error:
        raise BadUsage(f"{path} {error}") from None


def read_text(path: Path, errors: str = "strict") -> str:
    content = read_bytes(path)
    try:
        return content.decode(disk.encoding_of(content), errors)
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
    try:
        disk.write_atomically(path, content)
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None
