"""Where a code host shows a finding."""

import os
from functools import lru_cache
from pathlib import Path

from regraft_compat.scanning.files import read_source
from regraft_compat.scanning.values import Location


def in_repository(where: Location) -> tuple[str, int]:
    """The path from the repository's top, and the line of the file as it is stored."""
    path, here = Path(where.file).absolute(), Path.cwd()
    top = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    line = where.line
    if where.cell:
        starts = _cell_starts(path)
        line = starts[where.cell - 1] + where.line if where.cell <= len(starts) else 1
    return Path(os.path.relpath(path, top)).as_posix(), max(line, 1)


@lru_cache(1)
def _cell_starts(notebook: Path) -> list[int]:
    """Jupyter stores each line of a cell on a line of its own. Other layouts give no starts."""
    lines = [line.strip() for line in read_source(notebook).splitlines()]
    sources = {number: line for number, line in enumerate(lines, 1) if line.startswith(b'"source":')}
    return list(sources) if all(line.startswith(b'"source": [') for line in sources.values()) else []
