"""Whether a training result was made by the regraft code that is here now."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import regraft
from regraft.upstream.bodies import digests
from regraft_compat.sources.cache import digest
from regraft_compat.symbols import syntax

KEY = "regraft"  # in a result


def is_stale(result: Mapping[str, Any]) -> bool:
    """One without a digest is older than digests are."""
    return KEY not in result or result[KEY] != training_code()


@cache
def training_code(package: Path = Path(regraft.__file__).parent) -> str:
    """A digest of the code that a patched run uses. Comments, formatting and the tools do not count."""
    parts = []
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        if not name.startswith("tools/"):
            parts += [name, digests.digest([syntax.parse(syntax.decode((package / name).read_bytes()))])]
    return digest(*parts)[:16]
