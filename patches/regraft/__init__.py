"""Faster trainers for TRL, with the same run.

from regraft import GRPOConfig, GRPOTrainer  # likewise RLOO, DPO, KTO, SFT, Reward and Distillation

Any other name of TRL's is TRL's own, unchanged.
"""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from regraft import importing, patching
from regraft.core.authors import harmless
from regraft.core.notices import RegraftError
from regraft.features.stock import hooks as stock
from regraft.patching import patch, report, unpatch
from regraft.trainers import TRAINERS
from regraft.upstream import releases

if TYPE_CHECKING:  # a type checker cannot read TRAINERS; a test keeps the two in step
    from trl import DistillationConfig as DistillationConfig
    from trl import DistillationTrainer as DistillationTrainer
    from trl import DPOConfig as DPOConfig
    from trl import DPOTrainer as DPOTrainer
    from trl import GRPOTrainer as GRPOTrainer
    from trl import KTOConfig as KTOConfig
    from trl import KTOTrainer as KTOTrainer
    from trl import RewardConfig as RewardConfig
    from trl import RewardTrainer as RewardTrainer
    from trl import RLOOConfig as RLOOConfig
    from trl import RLOOTrainer as RLOOTrainer
    from trl import SFTConfig as SFTConfig
    from trl import SFTTrainer as SFTTrainer

    from regraft.controls.config import GRPOConfig as GRPOConfig

_CLASSES = {name: spec for spec in TRAINERS.values() for name in (spec.config_class, spec.trainer_class)}

__all__ = ["RegraftError", "harmless", "patch", "report", "unpatch"]
__all__ += sorted(_CLASSES)

importing.repair_on_import()


def __getattr__(name: str) -> Any:
    spec = _CLASSES.get(name)
    if spec is None:
        return _stock(name)
    if "trl" in patching.installed_versions() and not releases.has(spec.version_range):
        return _stock(name)
    patching.apply(declared for declared in patching.PATCHES if spec.name in declared.trainers)
    home = "regraft.controls.config" if name == "GRPOConfig" else "trl"
    return getattr(importlib.import_module(home), name)


def _stock(name: str) -> Any:
    """Python asks here for one of our own modules before it imports that, which must not import TRL."""
    is_ours = not name.isidentifier() or name.startswith("_") or find_spec(f"{__name__}.{name}")
    if is_ours or not find_spec("trl") or not hasattr(trl := importlib.import_module("trl"), name):
        raise AttributeError(f"module 'regraft' has no attribute {name!r}")
    found = getattr(trl, name)
    if isinstance(found, type) and name.endswith("Trainer"):
        stock.announce(found)
    return found
