"""Parts of a zip file, for reading one whose bytes arrive a range at a time."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple

_TAIL = 1 << 16


class Entry(NamedTuple):
    start: int
    end: int
    method: int
    size: int
    crc: int


def inflate(record: memoryview, entry: Entry) -> bytes:
    name_length, extra_length = struct.unpack_from("<HH", record, 26)
    data = record[30 + name_length + extra_length :]
    if entry.method == zipfile.ZIP_DEFLATED:
        content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, entry.size + 1)
    elif entry.method == zipfile.ZIP_STORED:
        content = bytes(data[: entry.size])
    else:
        raise ValueError(f"compression method {entry.method} is not supported")
    if len(content) != entry.size or zlib.crc32(content) != entry.crc:
        raise ValueError("a file has another size or checksum than the archive states")
    return content


class Seekable(io.RawIOBase):
    """Enough of a file for `zipfile` to read the directory at an archive's end."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._held, self._held_from = b"", size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("the archive is too short")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        if self._position < self._held_from:
            start = max(0, min(self._position, self._size - _TAIL))
            self._held, self._held_from = self._fetch(start, self._held_from) + self._held, start
        offset = self._position - self._held_from
        content = self._held[offset:] if size < 0 else self._held[offset : offset + size]
        self._position += len(content)
        return content
