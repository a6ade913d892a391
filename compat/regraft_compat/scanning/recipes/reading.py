"""Read a recipe or a script, within limits."""

from pathlib import Path

LARGEST_FILE = 1 << 20  # bytes


class Refused(Exception):
    """Why a file is not read. The message goes after the file's name."""


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Refused(f"cannot be read: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise Refused(f"is larger than the limit of {LARGEST_FILE >> 20} MiB")
    return content


def read_text(path: Path) -> str:
    text = read_bytes(path).decode("utf-8-sig", "replace")  # flags and names are ASCII
    if "\0" in text:
        raise Refused("is not UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
