"""Facts about files, computed once for each distinct content and shared by all releases."""

import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from regraft_compat.sources.cache import Cache, code_digest, digest
from regraft_compat.sources.files import Files
from regraft_compat.symbols import syntax
from regraft_compat.symbols.choices import Choices, read_choices
from regraft_compat.symbols.extraction import extract
from regraft_compat.symbols.facts import ModuleFacts
from regraft_compat.symbols.selfcalls import SelfCall, read_attribute_methods, read_self_calls

_KEPT_IN_MEMORY = 250
_DEFINITION = re.compile(rb"\n(?:(?:class|def|async def) +(\w+)|(\w+) *(?::[^=\n]+)?=)")
_REQUIRES = re.compile(rb"\n@requires\b(?:.*\n[ \t@)])*.*\n(?:class|def) (\w+)")


class FactStore:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._reader = digest(code_digest(Path(__file__).parent), str(sys.version_info[:2]))
        self._recent: OrderedDict[tuple[str, str], Any] = OrderedDict()
        self._tables: dict[str, dict[str, str]] = {}
        self._changed: set[str] = set()
        self._lock, self._survey_lock = threading.Lock(), threading.Lock()
        self._stripes = [threading.Lock() for _ in range(64)]  # two threads never parse the same file

    def facts(self, files: Files, path: str) -> ModuleFacts:
        stub = path.endswith(".pyi")
        return self._remember("facts", f"{files.key(path)} {stub}", lambda: extract(files.read(path), stub))

    def self_calls(self, files: Files, path: str) -> dict[str, list[SelfCall]]:
        return self._remember("calls", files.key(path), lambda: read_self_calls(self.text(files, path)))

    def attribute_methods(self, files: Files, path: str) -> dict[str, dict[str, list[str]]]:
        return self._remember(
            "methods", files.key(path), lambda: read_attribute_methods(self.text(files, path))
        )

    def choices(self, files: Files, path: str) -> Choices:
        return self._remember("choices", files.key(path), lambda: read_choices(self.text(files, path)))

    def text(self, files: Files, path: str) -> str:
        return syntax.decode(files.read(path))

    def exporters(self, files: Files, paths: Iterable[str], name: str) -> list[str]:
        """Those of the files that `define_import_structure` would take the name from."""
        return self._survey("exports", _exported_names, files, list(paths), name)

    def definers(self, files: Files, paths: Iterable[str], name: str) -> list[str]:
        """Those of the files that seem to define the name, by their text alone."""
        return self._survey("definitions", _defined_names, files, list(paths), name)

    def _remember(self, kind: str, key: str, compute: Callable[[], Any]) -> Any:
        with self._lock:
            if (kind, key) in self._recent:
                self._recent.move_to_end((kind, key))
                return self._recent[kind, key]
        with self._stripes[hash(key) % len(self._stripes)]:
            value = self._cache.remember(kind, f"{self._reader} {key}", compute)
        with self._lock:
            self._recent[kind, key] = value
            if len(self._recent) > _KEPT_IN_MEMORY:
                self._recent.popitem(last=False)
        return value

    def _survey(
        self, kind: str, read: Callable[[bytes], Iterable[bytes]], files: Files, paths: list[str], name: str
    ) -> list[str]:
        """Thousands of files may be involved, so each package has one table for all its releases."""
        if not paths:
            return []
        table_name = f"{self._reader} {kind} {paths[0].partition('/')[0]}"
        keys = {path: files.key(path) for path in paths}
        with self._lock:
            if table_name not in self._tables:
                self._tables[table_name] = self._cache.load("surveys", table_name) or {}
            table = self._tables[table_name]
        if unread := [path for path in paths if keys[path] not in table]:
            with self._survey_lock if len(unread) > 50 else threading.Lock():
                for path, content in files.read_many(path for path in unread if keys[path] not in table):
                    names = b" ".join(read(b"\n" + content.removeprefix(b"\xef\xbb\xbf")))
                    table[keys[path]] = sys.intern(f" {names.decode()} ")
                    self._changed.add(table_name)
        return [path for path in paths if f" {name} " in table[keys[path]]]

    def save(self) -> None:
        while self._changed:
            name = self._changed.pop()
            self._cache.store("surveys", name, (self._cache.load("surveys", name) or {}) | self._tables[name])


def _exported_names(content: bytes) -> list[bytes]:
    names = _REQUIRES.findall(content) if b"\n@requires" in content else []
    if (start := content.rfind(b"\n__all__")) >= 0:
        listed = re.sub(rb"#.*", b"", content[start:].partition(b"=")[2]).partition(b"]")[0]
        names += re.findall(rb"""["'](\w+)["']""", listed)
    return names


def _defined_names(content: bytes) -> list[bytes]:
    return [defined or assigned for defined, assigned in _DEFINITION.findall(content)]
