"""The functions that rewritten methods call: `_regraft.grpo.f` is `regraft.hooks.grpo.f`.

Modules load on first use, so applying a patch costs no import that its calls do not need.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name.startswith("__"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
