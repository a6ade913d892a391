"""Find the parts of a model under its wrappers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from regraft.core.changes import Override
from regraft.upstream import peft

_REPACKS = "support_avx512bf16_for_cpu"


def language_model(model: nn.Module) -> Any:
    """The transformers model inside DDP, FSDP, DeepSpeed and PEFT wrappers, or None."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def holder_of(language_model: nn.Module, name: str) -> Any:
    """The part that has this attribute, or None. A model with a head may only pass its calls on to it."""
    return next((part for part in (*language_model.children(), language_model) if hasattr(part, name)), None)


def without_ddp(model: nn.Module) -> nn.Module:
    """For a pass that other ranks may not make: DDP's own forward can broadcast buffers."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def wrappers(model: nn.Module) -> set[str]:
    """Class names from the outermost wrapper down to the language model, base classes included."""
    names = set()
    for module in model.modules():
        names |= {cls.__name__ for cls in type(module).__mro__}
        if isinstance(module, PreTrainedModel):
            break
    return names


def is_sharded(model: nn.Module) -> bool:
    """Whether a pass in this gradient mode talks to other ranks, so that all must make the same passes."""
    return ("DeepSpeedEngine" in wrappers(model) and torch.is_grad_enabled()) or gathers_weights(model)


def gathers_weights(model: nn.Module) -> bool:
    """Whether a module's weights are whole only during its own call. Under ZeRO 1 and 2 they always are."""
    if wrappers(model) & {"FSDPModule", "FullyShardedDataParallel"}:
        return True
    return any(hasattr(w, "ds_id") or type(w).__name__ == "DTensor" for w in model.parameters())


def recomputed_from_outside(module: nn.Module) -> bool:
    """Whether torch's own wrapper, rather than transformers, checkpoints a part of this module."""
    return any(type(part).__name__ == "CheckpointWrapper" for part in module.modules())


def evaluating(model: nn.Module) -> list[Override]:
    """Evaluation mode, with nothing that outlasts it.

    On some CPUs bitsandbytes would repack its weights for good, for a kernel that has no gradient.
    """
    modules = list(model.modules())
    repacking = (module for module in modules if _REPACKS in vars(module))
    return [(module, "training", False) for module in modules] + [(m, _REPACKS, False) for m in repacking]


def forward_name(module: object) -> str:
    """Accelerate's device hooks take over `forward`, and load the weights before they call this."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def adapter_state(model: nn.Module) -> str:
    """Differs between PEFT's policy and its reference, which are the same object."""
    layer = next(_adapted(model), None)
    return "" if layer is None else repr([getattr(layer, name) for name in peft.SWITCHES])


def adapter_snapshot(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    return [(layer, name, getattr(layer, name)) for layer in _adapted(model) for name in peft.SWITCHES]


def _adapted(model: nn.Module) -> Iterator[nn.Module]:
    if "PeftModel" in wrappers(model) or getattr(language_model(model), "_hf_peft_config_loaded", False):
        yield from peft.adapted(model.modules())
