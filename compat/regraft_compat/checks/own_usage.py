"""What regraft's own source uses. Scanning it would be most of a warm check, so it is kept."""

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path

import regraft
from regraft_compat.project.config import Config
from regraft_compat.scanning.inventory import Usage
from regraft_compat.sources.cache import Cache, code_digest

_PACKAGES = (Path(regraft.__file__).parent, Path(__file__).parents[1])


class _Records(pickle.Unpickler):
    """A cache may be shared, so an entry can build the harness's own records and call nothing else."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("builtins", "range"):
            return range
        found = getattr(sys.modules.get(module), name, None)
        if isinstance(found, type) and found.__module__.startswith("regraft_compat.") and is_dataclass(found):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not a record")


def kept_if_own(config: Config, cache: Cache, scan: Callable[[Config], Usage]) -> Usage:
    if config.scan != [_PACKAGES[0]]:
        return scan(config)
    modules = [package.module for package in config.packages.values()]
    key = f"{code_digest(*_PACKAGES)} {sys.version_info[:2]} {_PACKAGES} {modules} {config.exclude}"
    try:
        return _Records(io.BytesIO(cache.read("usage", key) or b"")).load()
    except (pickle.UnpicklingError, EOFError):
        usage = scan(config)
    if not usage.unread:
        cache.write("usage", key, pickle.dumps(usage))
    return usage
