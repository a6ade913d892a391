"""Hold the installed TRL to the views, as the matrix holds each release."""

import pkgutil
from functools import cache

from regraft.upstream import releases, sources, views


@cache
def missing(target: str) -> tuple[str, ...]:
    """What the views give this class on this release, and it lacks. `target` is its whole dotted name."""
    try:
        cls = pkgutil.resolve_name(target)
    except Exception:  # importing upstream code can raise anything, and installing a rule will say what
        return ()
    declared = ((name.rpartition("."), version_range) for name, version_range in views.attributes())
    wanted = (
        name
        for (owner, _, name), version_range in declared
        if owner == f"trl.{cls.__name__}" and releases.has(version_range)
    )
    fields = getattr(cls, "__dataclass_fields__", ())
    absent = (name for name in wanted if not (hasattr(cls, name) or name in fields))
    return tuple(f"{cls.__name__}.{name}" for name in absent if name not in sources.assigned(target))
