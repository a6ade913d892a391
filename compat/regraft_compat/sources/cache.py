"""A folder of checksummed entries that any number of runs may share.

An entry appears whole or not at all. One that is damaged reads as missing, and one that cannot be
written is simply not kept.
"""

import contextlib
import hashlib
import json
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from regraft_compat.disk import write_atomically

_FORMAT = "v1"
_ABANDONED_AFTER_S = 3600

Value = TypeVar("Value")


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else part.encode("utf-8", "backslashreplace"))
        hashed.update(b"\0")
    return hashed.hexdigest()[:32]


def code_digest(*folders: Path) -> str:
    """Changes whenever the code in these folders does, so that what it computed is not reused."""
    return digest(*(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))


class Cache:
    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        self.folder = (folder or platformdirs.user_cache_path("regraft")) / _FORMAT
        self._warn = warn
        with contextlib.suppress(OSError):
            for partial in (self.folder / "partial").iterdir():  # left by a run that was killed
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
                    partial.unlink()

    def path(self, kind: str, key: str) -> Path:
        return self.folder / kind / digest(key)

    def read(self, kind: str, key: str) -> bytes | None:
        try:
            return zlib.decompress(self.path(kind, key).read_bytes())
        except (OSError, zlib.error):
            return None

    def write(self, kind: str, key: str, content: bytes) -> None:
        self.write_file(self.path(kind, key), zlib.compress(content, 1))

    def load(self, kind: str, key: str) -> Any:
        content = self.read(kind, key)
        return None if content is None else json.loads(content)

    def store(self, kind: str, key: str, value: Any) -> None:
        self.write(kind, key, json.dumps(value, separators=(",", ":")).encode())

    def remember(self, kind: str, key: str, compute: Callable[[], Value]) -> Value:
        value = self.load(kind, key)
        if value is None:
            self.store(kind, key, value := compute())
        return value

    def write_file(self, path: Path, content: bytes) -> bool:
        try:
            write_atomically(path, content, self.folder / "partial")
        except OSError as error:
            self._warn(f"cannot write to the cache at {self.folder.parent}: {error.strerror}")
            return False
        return True
