"""Write files atomically, and find those that ship with regraft."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def shipped_matrix() -> Path:
    """The folder of regraft's own pins, locks and training results, in a wheel or in a checkout."""
    package = Path(__file__).parents[1]
    return package / "matrix" if (package / "matrix").is_dir() else package.parents[1] / "matrix"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a reader, or a crash, sees either all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
