"""The one bounded reader and the one atomic writer."""

import codecs
import os
import shutil
import uuid
from pathlib import Path

_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8-sig"}


class Refused(Exception):
    """Why a file is not read. The message goes after the file's name."""


def read_bytes(path: Path, most_mib: int) -> bytes:
    try:
        if path.is_fifo():  # opening it would wait for a writer
            raise Refused("is a pipe, not a file")
        with path.open("rb") as stream:
            content = stream.read((most_mib << 20) + 1)
    except OSError as error:
        raise Refused(f"cannot be read: {error.strerror}") from None
    if len(content) > most_mib << 20:
        raise Refused(f"is larger than the limit of {most_mib} MiB")
    return content


def encoding_of(content: bytes) -> str:
    """By the byte order mark, as pip does. PowerShell writes UTF-16."""
    return next((name for mark, name in _ENCODINGS.items() if content.startswith(mark)), "utf-8")


def write_atomically(path: Path, content: bytes, scratch: Path | None = None) -> None:
    """Through a link, keeping the file's mode. The partial file lies in `scratch`, or else beside it."""
    if path.exists() and not path.is_file():  # as /dev/stdout, which must not be replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    partial = (scratch or target.parent) / f".{target.name}.{uuid.uuid4().hex[:8]}"
    for folder in {target.parent, partial.parent}:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_bytes(content)
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
