"""Faster GRPO, DPO and KTO for TRL, with the same run.

from regraft import GRPOConfig, GRPOTrainer  # likewise DPO and KTO
"""

import importlib
from typing import TYPE_CHECKING, Any

from regraft import importing, patching
from regraft.core.authors import harmless
from regraft.core.notices import RegraftError
from regraft.patching import patch, report, unpatch
from regraft.trainers import TRAINERS

if TYPE_CHECKING:  # a type checker cannot read TRAINERS; a test keeps the two in step
    from trl import DPOConfig as DPOConfig
    from trl import DPOTrainer as DPOTrainer
    from trl import GRPOTrainer as GRPOTrainer
    from trl import KTOConfig as KTOConfig
    from trl import KTOTrainer as KTOTrainer

    from regraft.features.controls.config import GRPOConfig as GRPOConfig

_CLASSES = {name: spec for spec in TRAINERS.values() for name in (spec.config_class, spec.trainer_class)}

__all__ = ["RegraftError", "harmless", "patch", "report", "unpatch"]
__all__ += sorted(_CLASSES)

importing.repair_on_import()


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module 'regraft' has no attribute {name!r}")
    patching.apply(declared for declared in patching.PATCHES if _CLASSES[name].name in declared.trainers)
    home = "regraft.features.controls.config" if name == "GRPOConfig" else "trl"
    return getattr(importlib.import_module(home), name)
