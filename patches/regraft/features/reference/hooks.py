"""Where a model is switched over for a reference pass."""

import importlib
from typing import Any

from regraft.core import notices
from regraft.engine import structure
from regraft.features.reference import adapters, checkpointing
from regraft.trainers import grpo

without_adapters = adapters.remembered


def without_checkpointing(model: Any, options: Any) -> checkpointing.Block | None:
    saving = grpo.SPEC.online.checkpointing  # all trainers share TRL's one function
    if doubted := grpo.SPEC.untrained(saving):
        notices.fallback(adapters.PATCH, f"{saving.name} is off, because {doubted}")
        return None
    trls_own = importlib.import_module("trl.models.utils").disable_gradient_checkpointing
    return checkpointing.remembered(model, lambda: trls_own(model, options), options)


def has_nothing_compiled(model: Any) -> bool:
    """accelerate looks for compiled parts whenever TRL unwraps an adapted model."""
    if not hasattr(type(model), "get_base_model"):
        return False
    known = structure.of(model)
    return known.derived(
        "uncompiled", lambda: not any(hasattr(m, "_orig_mod") for m in known.modules.values())
    )
