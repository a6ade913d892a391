"""Read a release on the index: whole when it is small, by range requests when it is large."""

import hashlib
import io
import re
import struct
import threading
import zipfile
from collections.abc import Iterable, Iterator
from itertools import pairwise

from regraft_compat.errors import Unavailable
from regraft_compat.sources import unpacking
from regraft_compat.sources.cache import Cache
from regraft_compat.sources.files import Files, read_metadata, required_python
from regraft_compat.sources.http import Http, Refused, Reply, Transient
from regraft_compat.sources.index import Archive
from regraft_compat.sources.zips import Entry, inflate, ranged_file

SMALL = 4 << 20
_DOWNLOAD_LIMIT = 96 << 20
_GAP, _SPAN = 1 << 16, 4 << 20  # neighbouring files are fetched together within these
_NO_RANGES = (400, 403, 405, 416, 501)  # how servers and proxies turn a range down
_large_download = threading.Lock()


class RemoteFiles(Files):
    def __init__(self, archive: Archive, package: str, module: str, http: Http, cache: Cache) -> None:
        self._archive, self._http, self._cache = archive, http, cache
        self._origin = "/".join(archive.url.split("/")[:3])
        identity = f"{archive.url} {archive.hash} {archive.size}"
        self._copy = cache.path("archives", identity)
        self._unsaved: bytes | None = None  # the archive, if the cache could not take it
        self._size = archive.size
        self._lock = threading.RLock()
        self._failure: str | None = None  # so that each later question does not wait for it again
        listing = cache.remember("listings", f"{identity} {module}", lambda: self._list(package, module))
        self._package, self._identity = package, identity
        self._entries: dict[str, list[int]] = listing["entries"]
        self.paths, self.requires, self._size = self._entries.keys(), listing["requires"], listing["size"]

    def requires_python(self) -> str:
        """Not every index states it, and only `cap` asks, so it is no part of the listing."""
        return self._archive.requires_python or self._cache.remember(
            "pythons", self._identity, lambda: required_python(self._directory(self._package)[1])
        )

    def key(self, path: str) -> str:
        entry = Entry(*self._entries[path])
        return f"{self._origin} {path} {entry.size} {entry.crc}"

    def checksum(self, path: str) -> int:
        return Entry(*self._entries[path]).crc

    def read(self, path: str) -> bytes:
        content = self._cache.read("files", self.key(path))
        if content is None:
            content = self._read_entries([Entry(*self._entries[path])])[0]
            if not self._copy.exists():
                self._cache.write("files", self.key(path), content)
        return content

    def read_many(self, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        batches: list[dict[str, Entry]] = []
        start = end = -_SPAN
        for path in sorted(paths, key=self._entries.__getitem__):
            entry = Entry(*self._entries[path])
            if entry.start - end > _GAP or entry.end - start > _SPAN:
                batches.append({})
                start = entry.start
            batches[-1][path], end = entry, entry.end
        for batch in batches:
            yield from zip(batch, self._read_entries(list(batch.values())), strict=True)

    def _list(self, package: str, module: str) -> dict:
        found, metadata = self._directory(package)
        paths = unpacking.import_paths(found, module, self._archive.filename)
        return {
            "entries": {path: found[name] for path, name in paths.items()},
            "requires": read_metadata(metadata)[1],
            "size": self._size,
        }

    def _directory(self, package: str) -> tuple[dict[str, Entry], bytes]:
        """The archive's entries, and its metadata."""
        name = self._archive.filename
        if self._size is None and name.endswith(".whl"):
            self._slice(0, 1)  # the reply tells the size
        if self._copy.exists() and not zipfile.is_zipfile(self._copy):
            self._discard()
        if not self._has_copy() and (not name.endswith(".whl") or (self._size or 0) <= SMALL):
            self._download()
        try:
            with zipfile.ZipFile(ranged_file(self._slice, self._length())) as archive:
                starts = sorted([info.header_offset for info in archive.infolist()] + [archive.start_dir])
                ends = dict(pairwise(starts))
                found = {
                    e.filename: Entry(
                        e.header_offset, ends[e.header_offset], e.compress_type, e.file_size, e.CRC
                    )
                    for e in unpacking.zip_entries(archive, name)
                }
        except (*unpacking.DAMAGE, KeyError) as error:
            self._discard()
            raise Unavailable(f"{name} is corrupt: {error}") from None
        metadata = unpacking.metadata_path(found, package)
        return found, self._read_entries([found[metadata]])[0] if metadata else b""

    def _read_entries(self, entries: list[Entry]) -> list[bytes]:
        if self._failure is None:
            try:
                return self._inflate_entries(entries, retry=True)
            except Unavailable as error:
                self._failure = str(error)
        raise Unavailable(self._failure)

    def _inflate_entries(self, entries: list[Entry], retry: bool) -> list[bytes]:
        start = entries[0].start
        span = memoryview(self._slice(start, entries[-1].end))
        try:
            return [inflate(span[entry.start - start : entry.end - start], entry) for entry in entries]
        except (*unpacking.DAMAGE, struct.error) as error:
            self._discard()
            if retry:
                return self._inflate_entries(entries, retry=False)
            raise Unavailable(f"{self._archive.filename} is corrupt: {error}") from None

    def _has_copy(self) -> bool:
        return self._unsaved is not None or self._copy.exists()

    def _length(self) -> int:
        if self._unsaved is not None:
            return len(self._unsaved)
        return self._copy.stat().st_size if self._copy.exists() else self._size or 0

    def _discard(self) -> None:
        self._unsaved = None
        if self._copy.exists():
            self._copy.unlink(missing_ok=True)

    def _slice(self, start: int, end: int) -> bytes:
        if not self._has_copy():
            if self._archive.filename.endswith(".whl") and (self._size is None or self._size > SMALL):
                if (content := self._fetch_range(start, end)) is not None:
                    return content
            else:
                self._download()
        if self._unsaved is not None:
            return self._unsaved[start:end]
        try:
            with self._copy.open("rb") as stream:
                stream.seek(start)
                return stream.read(end - start)
        except OSError as error:
            raise Unavailable(f"cannot read the cached {self._archive.filename}: {error.strerror}") from None

    def _fetch_range(self, start: int, end: int) -> bytes | None:
        """None if the server sent the whole archive instead."""

        def verify(reply: Reply) -> None:
            if reply.status != 206:
                return self._verify(reply)
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
            if not sent or int(sent[1]) != start or len(reply.body) != end - start:
                raise Transient("the server sent another range than was asked for")
            if self._size not in (None, int(sent[2])):
                raise Transient(f"its size is {sent[2]} bytes, but the index states {self._size}")
            self._size = int(sent[2])

        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            reply = self._http.get(self._archive.url, _DOWNLOAD_LIMIT, headers, verify)
        except Refused as refusal:
            if refusal.status not in _NO_RANGES:
                raise
            self._download()
            return None
        if reply.status == 206:
            return reply.body
        self._keep(reply.body)
        return None

    def _download(self) -> None:
        limit = min(self._archive.size or _DOWNLOAD_LIMIT, _DOWNLOAD_LIMIT)
        with _large_download if limit > SMALL < (self._size or 0) else self._lock:
            if not self._has_copy():
                headers = {"Accept-Encoding": "identity"}
                self._keep(self._http.get(self._archive.url, limit, headers, self._verify).body)

    def _verify(self, reply: Reply) -> None:
        if self._archive.size not in (None, len(reply.body)):
            raise Transient(f"its size is {len(reply.body)} bytes, but the index states {self._archive.size}")
        algorithm, _, expected = self._archive.hash.partition("=")
        if algorithm and hashlib.new(algorithm, reply.body).hexdigest() != expected.lower():
            raise Transient(f"its {algorithm} hash is not the one that the index states", attempts=2)

    def _keep(self, content: bytes) -> None:
        self._size = len(content)
        if not self._archive.filename.endswith(".whl"):
            content = unpacking.as_zip(unpacking.unpack(io.BytesIO(content), self._archive.filename))
        if not self._cache.write_file(self._copy, content):
            self._unsaved = content
