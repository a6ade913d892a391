"""Read archives without trusting them. Nothing is ever extracted to disk."""

import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterable
from typing import IO

from regraft_compat.errors import Unavailable

SOURCE_FILE_LIMIT = 16 << 20
_SOURCE_LIMIT = 256 << 20
_CONTENT_LIMITS = {"zip": 8 << 30, "tar": 1 << 30}  # a tar file must be inflated to be listed
_ENTRY_LIMIT = 200_000
_DESCRIPTIONS = ("METADATA", "PKG-INFO", "VERSION", "version.txt", "pyproject.toml", "setup.cfg")

DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, ValueError, RuntimeError)


def is_text(name: str) -> bool:
    return name.endswith((".py", ".pyi")) or name.rpartition("/")[2] in _DESCRIPTIONS


def is_listed(name: str) -> bool:
    """Compiled modules are listed but never read."""
    return is_text(name) or name.endswith((".so", ".pyd"))


class _Inspector:
    def __init__(self, archive: str, kind: str) -> None:
        self._archive, self._content_limit = archive, _CONTENT_LIMITS[kind]
        self._entries = self._content = self._source = 0

    def admit(self, name: str, size: int) -> None:
        if re.search(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)", name):
            raise Unavailable(f"refused {self._archive}: its entry {name!r} escapes the archive's folder")
        source = size if is_text(name) else 0
        self._entries += 1
        self._content += size
        self._source += source
        if source > SOURCE_FILE_LIMIT:
            self._refuse(f"the size of {name!r}", SOURCE_FILE_LIMIT)
        if self._source > _SOURCE_LIMIT:
            self._refuse("the size of its source", _SOURCE_LIMIT)
        if self._content > self._content_limit:
            self._refuse("its unpacked size", self._content_limit)
        if self._entries > _ENTRY_LIMIT:
            self._refuse("its number of entries", _ENTRY_LIMIT)

    def _refuse(self, what: str, limit: int) -> None:
        raise Unavailable(f"refused {self._archive}: {what} exceeds the limit of {limit:,}")


def zip_entries(archive: zipfile.ZipFile, name: str) -> list[zipfile.ZipInfo]:
    inspector = _Inspector(name, "zip")
    for entry in archive.infolist():
        inspector.admit(entry.filename, entry.file_size)
    return [entry for entry in archive.infolist() if is_listed(entry.filename)]


def unpack(stream: IO[bytes], name: str) -> dict[str, bytes]:
    """The listed files of a zip or tar archive."""
    try:
        return _unzip(stream, name) if name.endswith((".whl", ".zip")) else _untar(stream, name)
    except DAMAGE as error:
        raise Unavailable(f"{name} is corrupt: {error}") from None


def _unzip(stream: IO[bytes], name: str) -> dict[str, bytes]:
    with zipfile.ZipFile(stream) as archive:
        return {
            entry.filename: archive.open(entry).read(entry.file_size + 1) if is_text(entry.filename) else b""
            for entry in zip_entries(archive, name)
        }


def _untar(stream: IO[bytes], name: str) -> dict[str, bytes]:
    inspector, contents = _Inspector(name, "tar"), {}
    with tarfile.open(fileobj=stream) as archive:
        for entry in archive:
            inspector.admit(entry.name, entry.size)
            if entry.isfile() and is_text(entry.name) and (member := archive.extractfile(entry)):
                contents[entry.name.removeprefix("./")] = member.read()
    return contents


def as_zip(contents: dict[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return stream.getvalue()


def shallowest(names: Iterable[str]) -> str | None:
    return min(names, key=lambda name: (name.count("/"), name), default=None)


def import_paths(names: Collection[str], module: str, archive: str) -> dict[str, str]:
    """Each of the module's files by its path from the import root, which may be under `src/` or the like."""
    endings = (f"/{module}/__init__.py", f"/{module}.py")
    top = None
    for ending in endings:
        top = top or shallowest(name for name in names if f"/{name}".endswith(ending))
    at_root = any(name.startswith((f"{module}/", f"{module}.py")) for name in names)
    if top is None and not at_root:
        raise Unavailable(f"{archive} holds no module named {module}")
    root = "" if at_root else f"/{top}".removesuffix(endings[0]).removesuffix(endings[1])[1:] + "/"
    inside = (f"{root}{module}/", f"{root}{module}.py")
    return {name[len(root) :]: name for name in names if name.startswith(inside)}


def metadata_path(names: Iterable[str], package: str) -> str | None:
    own = re.sub(r"[-_.]+", "[-_.]+", package)
    pattern = re.compile(
        rf"(.*/)?{own}(-[^/]*)?\.(dist|egg)-info/(METADATA|PKG-INFO)|([^/]*/)?PKG-INFO", re.I
    )
    return shallowest(n for n in names if n.endswith(("METADATA", "PKG-INFO")) and pattern.fullmatch(n))
