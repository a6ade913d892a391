"""Where a model is switched over for a reference pass."""

import importlib
from typing import Any

from regraft.core import notices, outcomes
from regraft.engine import structure
from regraft.features.reference import adapters, checkpointing
from regraft.trainers import TRAINERS

without_adapters = adapters.remembered


def without_checkpointing(model: Any, options: Any) -> checkpointing.Block | None:
    for name, spec in TRAINERS.items():
        is_in_use = outcomes.is_applied(name) or outcomes.is_refused(name)  # no other's source is read
        if is_in_use and (doubted := spec.untrained(spec.checkpointing)):
            notices.fallback(adapters.PATCH, f"checkpointing is switched the slow way, because {doubted}")
            return None
    trls_own = importlib.import_module("trl.models.utils").disable_gradient_checkpointing
    return checkpointing.remembered(model, lambda: trls_own(model, options), options)


def has_nothing_compiled(model: Any) -> bool:
    """accelerate looks for compiled parts whenever TRL unwraps an adapted model."""
    if not hasattr(type(model), "get_base_model"):
        return False
    known = structure.tree(model)
    return known.derived(
        "uncompiled", lambda: not any(hasattr(m, "_orig_mod") for m in known.modules.values())
    )
