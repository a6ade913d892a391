"""A release and its files, wherever they come from."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from functools import cached_property

from packaging.version import Version

from regraft_compat.sources.cache import digest


class Files(ABC):
    """Paths start at the import root, as in `trl/trainer/utils.py`."""

    paths: KeysView[str]
    requires: list[str]  # the release's own requirements

    @abstractmethod
    def key(self, path: str) -> str:
        """Equal for equal content, and known without fetching it."""

    @abstractmethod
    def checksum(self, path: str) -> int:
        """CRC-32, which a zip file's directory states."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    def requires_python(self) -> str:
        return ""

    def read_many(self, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        return ((path, self.read(path)) for path in paths)

    @cached_property
    def folders(self) -> frozenset[str]:
        found = {path.rpartition("/")[0] for path in self.paths}
        return frozenset(name[:end] for name in found for end, char in enumerate(f"{name}/") if char == "/")

    @cached_property
    def compiled(self) -> frozenset[str]:
        """Extension modules, without their suffixes."""
        return frozenset(path.partition(".")[0] for path in self.paths if path.endswith((".so", ".pyd")))


class LoadedFiles(Files):
    def __init__(self, contents: Mapping[str, bytes], requires: list[str]) -> None:
        self.paths, self.requires, self._contents = contents.keys(), requires, contents

    def key(self, path: str) -> str:
        return digest(self._contents[path])

    def checksum(self, path: str) -> int:
        return zlib.crc32(self._contents[path])

    def read(self, path: str) -> bytes:
        return self._contents[path]


@dataclass(frozen=True)
class Release:
    package: str
    version: str
    id: str  # changes if the content does
    open: Callable[[], Files] = field(compare=False, repr=False)
    uploaded: str = ""
    yanked: bool = False

    @cached_property
    def order(self) -> Version:
        return Version(self.version)

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


def required_python(metadata: bytes) -> str:
    return str(BytesHeaderParser().parsebytes(metadata.partition(b"\n\n")[0]).get("Requires-Python", ""))


def read_metadata(content: bytes) -> tuple[str | None, list[str]]:
    """The version and the requirements in a METADATA or PKG-INFO file."""
    headers = BytesHeaderParser().parsebytes(content.partition(b"\n\n")[0])
    return headers["Version"], [str(line) for line in headers.get_all("Requires-Dist", [])]
