"""Faster GRPO, DPO and KTO for TRL, with the same run.

from regraft import GRPOConfig, GRPOTrainer  # likewise DPO and KTO
"""

import importlib
from typing import TYPE_CHECKING, Any

from regraft import importing, patching
from regraft.notices import RegraftError
from regraft.patching import patch, report, unpatch
from regraft.rules import PATCHES

if TYPE_CHECKING:
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RegraftError",
    "patch",
    "report",
    "unpatch",
]

importing.repair_on_import()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'regraft' has no attribute {name!r}")
    trainer = name.removesuffix("Trainer").removesuffix("Config").lower()
    patching.apply(declared for declared in PATCHES if trainer in declared.trainers)
    return getattr(
        importlib.import_module("regraft.controls.config" if name == "GRPOConfig" else "trl"), name
    )
