"""The ranges that a file installs for itself: by `pip install` in a notebook, or in a script's metadata."""

import codecs
import re
import tomllib
from collections.abc import Iterable, Iterator

from regraft_compat.scanning.recipes.shell import Command
from regraft_compat.versions import ranges_in

_METADATA = re.compile(rb"(?m)^# /// script[ \t\r]*\n((?:#(?! ///).*\n)*+)# ///[ \t\r]*$")  # PEP 723


def by_commands(commands: Iterable[Command]) -> dict[str, str]:
    return ranges_in(word for command in commands for word in _installed(command.words))


def by_metadata(script: bytes) -> dict[str, str]:
    if not (block := _METADATA.search(script.removeprefix(codecs.BOM_UTF8))):
        return {}
    try:
        table = tomllib.loads(re.sub("(?m)^# ?", "", block[1].decode()))
        return ranges_in(table.get("dependencies", ()))
    except (ValueError, TypeError, RecursionError):  # no tool could run it by that block
        return {}


def _installed(words: list[str]) -> Iterator[str]:
    verb = next((place for place, word in enumerate(words) if word in ("install", "add")), 0)
    if any(re.fullmatch(r"(.*/)?(pip[\d.]*|uv|conda|mamba)", word) for word in words[:verb]):
        yield from words[verb + 1 :]
