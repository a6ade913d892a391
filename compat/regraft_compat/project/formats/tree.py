"""Typed access to a TOML document."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from regraft_compat.errors import BadUsage
from regraft_compat.project.declarations import Keys

_NAMES: dict[type, str] = {dict: "a table", list: "a list", str: "a string"}


@dataclass(frozen=True)
class Tree:
    file: Path
    document: dict[str, Any]

    def get(self, kind: type, *keys: str | int) -> Any:
        """An empty value of this kind if a key is missing."""
        value: Any = self.document
        for depth, key in enumerate(keys):
            if isinstance(key, str) and not isinstance(value, dict):
                self.fail(keys[:depth], "must be a table")
            if isinstance(key, str) and key not in value:
                return kind()
            value = value[key]
        if not isinstance(value, kind):
            self.fail(keys, f"must be {_NAMES[kind]}")
        return value

    def each(self, *keys: str | int) -> list[Keys]:
        """The keys of each item of a list, or of the one value that stands in a list's place."""
        value = self.get(object, *keys)
        if isinstance(value, list):
            return [(*keys, place) for place in range(len(value))]
        return [] if type(value) is object else [keys]

    def fail(self, keys: Keys, problem: str) -> NoReturn:
        raise BadUsage(f"{self.file}: {'.'.join(map(str, keys))} {problem}")
