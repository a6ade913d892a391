"""Move the cap and the floor of a package, in every file that declares them."""

import os
import re
from collections.abc import Callable

from regraft.core.caps import within
from regraft_compat.project.config import Config
from regraft_compat.project.editing import BOUND, CannotEdit, edited
from regraft_compat.project.files import read_bytes, replace_file
from regraft_compat.project.ranges import declared_ranges
from regraft_compat.project.requirements import read_declarations
from regraft_compat.versions import bottom, ceiling, floor


def move(
    config: Config, name: str, current: str, cap: str | None, lowest: str | None, warn: Callable[[str], None]
) -> list[str]:
    """All or nothing. The result names the files that changed."""
    specifier, lines = config.packages[name].supported, config.declarations.lines(name)

    def change(bounds: str) -> str:
        own = ceiling(bounds)
        # A first cap goes on each open range. A range that ends below the current cap keeps its end.
        if cap and (own and within(current, own) if ceiling(specifier) else not own):
            bounds = _with_cap(bounds, cap)
        start = bottom(bounds)
        # A range that starts above both the old floor and the new one keeps its start.
        if lowest and within(lowest, ceiling(bounds)):
            moves = start in (None, bottom(specifier)) or not within(str(start), f">={lowest}")
            return _with_floor(bounds, lowest) if moves else bounds
        return bounds

    after = edited(lines, change)
    before, written = {path: read_bytes(path) for path in after}, []
    left = [f"{line.file} is not edited: {line.fixed}" for line in lines if line.fixed]
    try:
        for path, content in after.items():
            replace_file(path, content)
            written.append(path)
        now = declared_ranges(read_declarations(config.root)).get(name, "")
        if missing := [version for version in (cap, lowest) if version and not within(version, now)]:
            raise CannotEdit("; ".join([f"{name}{now} would still exclude {missing[0]}", *left]))
    except BaseException:
        for path in written:
            replace_file(path, before[path])
        raise
    for note in left:
        warn(note)
    for lock in ("uv.lock", "poetry.lock", "pdm.lock"):
        if (config.root / lock).is_file():
            warn(f"{lock} was made from the old range; lock again")
    return [os.path.relpath(path, config.root) for path in after]


def _with_cap(bounds: str, version: str) -> str:
    def widen(bound: re.Match[str]) -> str:
        operator, space, old = bound.groups()
        if operator.startswith((">", "!")) or within(version, operator + old.partition("+")[0]):
            return bound[0]
        return f"<={space}{version}" if operator.startswith("<") else f"{floor(bound[0])},<={space}{version}"

    if ceiling(bounds):
        return re.sub(BOUND, widen, bounds)
    return f"{bounds},<={version}".lstrip(",")


def _with_floor(bounds: str, version: str) -> str:
    def move(bound: re.Match[str]) -> str:
        operator, space, _ = bound.groups()
        if operator.startswith(("<", "!")):
            return bound[0]
        return f">={space}{version}" + ("" if operator.startswith(">") else f",{ceiling(bound[0])}")

    return re.sub(BOUND, move, bounds) if bottom(bounds) else f">={version},{bounds}".rstrip(",")
