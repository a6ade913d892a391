"""The functions that rewritten methods call: `_regraft.grpo.f` is `regraft.hooks.grpo.f`.

Modules load on first use, so applying a patch costs no import that its calls do not need.
"""

import importlib.util
import sys
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # pickle and inspect ask every loaded module for names that it does not have.
    if not name.isidentifier() or not importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def reset() -> None:
    """Undo what training left in place: the probes' findings and the wrapped attention backends."""
    if probe := sys.modules.get("regraft.scoring.probe"):
        probe.forget()
