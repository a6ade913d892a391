"""What the repairs call. This loads while TRL is being imported, so it imports nothing heavy."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from regraft.core import notices
from regraft.core.changes import overriding_all
from regraft.features.repairs import sampling
from regraft.upstream import releases
from regraft.upstream.trainers import GRPOTrainer

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

_SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def available(answer: bool | tuple[bool, str | None]) -> bool:
    return answer[0] if isinstance(answer, tuple) else answer


def warnings_issued(model: object) -> dict[str, bool]:
    return getattr(model, "warnings_issued", {})


def vision_model_types() -> Mapping[str, str]:
    from transformers.models.auto import modeling_auto

    return modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def without_checkpointing(model: "nn.Module") -> AbstractContextManager[None]:
    """Only the flags change: `gradient_checkpointing_enable()` would forget the user's options."""
    checkpointed = [m for m in model.modules() if m.training and vars(m).get("gradient_checkpointing")]
    if checkpointed:
        notices.warn(
            sampling.CONTEXT.name,
            f"TRL {releases.installed()} leaves gradient checkpointing on while it generates, so layers can "
            "drop their KV cache and sample each token without its context. regraft turns checkpointing off "
            "for generation, as TRL 0.22.0 does, so the completions may differ from stock's",
        )
    return overriding_all([(module, "gradient_checkpointing", False) for module in checkpointed])


def with_trainers_settings(trainer: GRPOTrainer, model: "PreTrainedModel") -> AbstractContextManager[None]:
    """The model's generation config is as before afterwards, so checkpoints keep its settings."""
    asked, saved = trainer.generation_config, model.generation_config
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # The merge is transformers' own, since its rules differ by release. It would log what is prevented here.
    log = logging.getLogger("transformers.generation.utils")
    with overriding_all([(base, "generation_config", saved), (log, "disabled", True)]):
        merged = base._prepare_generation_config(asked)[0]
    names = (*_SAMPLING_SETTINGS, *(getattr(trainer.args, "generation_kwargs", None) or ()))
    replaced = {
        name: getattr(asked, name)
        for name in names
        if getattr(asked, name, None) != getattr(merged, name, None) == getattr(saved, name, None)
    }
    if replaced:
        theirs = ", ".join(f"{name}={getattr(saved, name)!r}" for name in replaced)
        ours = ", ".join(f"{name}={value!r}" for name, value in replaced.items())
        notices.warn(
            sampling.SETTINGS.name,
            f"TRL {releases.installed()} would sample with {theirs} from the model's generation config. "
            f"regraft uses the trainer's {ours}, as TRL 0.26.2 does, so the completions differ from stock's",
        )
    return overriding_all([(saved, name, value) for name, value in replaced.items()])
