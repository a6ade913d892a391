"""Parts of a zip file whose bytes arrive a range at a time."""

import io
import struct
import zipfile
from collections.abc import Callable
from typing import IO, NamedTuple


class Entry(NamedTuple):
    start: int
    end: int
    method: int
    size: int
    crc: int


def inflate(record: memoryview, entry: Entry) -> bytes:
    """One file, from its record alone: opening the archive would fetch its whole directory again."""
    data = record[30 + sum(struct.unpack_from("<HH", record, 26)) :]  # after the name and the extra field
    info = zipfile.ZipInfo()
    info.compress_type, info.compress_size, info.file_size, info.CRC = entry.method, len(data), *entry[3:]
    return zipfile.ZipExtFile(io.BytesIO(data), "r", info).read(entry.size + 1)


def ranged_file(fetch: Callable[[int, int], bytes], size: int) -> IO[bytes]:
    """fsspec is slow to import, and a warm run lists no archive."""
    from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]

    class Ranged(AbstractBufferedFile):
        _fetch_range = staticmethod(lambda start, end: fetch(start, min(end, size)))

    return Ranged(None, "", block_size=1 << 16, size=size)
