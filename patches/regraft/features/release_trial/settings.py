"""What the release trial copies from the user's run. Equal settings share one stored verdict."""

import dataclasses
import importlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import transformers
from torch import nn

from regraft.engine.model import info
from regraft.trainers import TrainerSpec
from regraft.upstream import peft
from regraft.upstream.configs import OnlineArgs

# The trial has its own batches, lengths, rewards, data and generator, and it reports nowhere. These are whole
# names, so that an option of a new release is copied whatever it is called.
_LEFT_OUT = {
    *("generation_batch_size", "steps_per_generation", "num_generations", "num_generations_eval"),
    *("precompute_ref_batch_size", "max_length", "max_prompt_length", "max_completion_length"),
    *("reward_weights", "dataset_text_field", "dataset_kwargs", "dataset_num_proc", "assistant_only_loss"),
    *("eos_token", "pad_token", "chat_template_path", "chat_template_kwargs", "generation_kwargs"),
    *("model_init_kwargs", "ref_model_init_kwargs", "trust_remote_code", "activation_offloading"),
    *("use_vllm", "use_transformers_paged", "use_transformers_continuous_batching"),
    *("transformers_continuous_batching_config", "ds3_gather_for_generation", "num_completions_to_print"),
    *("log_completions", "log_multimodal", "log_unique_prompts", "log_completions_hub_repo"),
}
_ELSEWHERE = ("vllm_", "teacher_model_")  # these say how to start or load another model
_OF_TRANSFORMERS = {"average_tokens_across_devices", "label_smoothing_factor", "use_liger_kernel"}
# A choice such as a loss type, and no path or address that the trial could write to.
_WORD = re.compile(r"[\w.-]{1,40}")


@dataclass(frozen=True)
class Settings:
    trainer: str  # a name in TRAINERS
    options: dict[str, object] = field(default_factory=dict)  # of its config, where they are not the default
    adapter: str | None = "LORA"  # PEFT's name for the method
    has_experts: bool = False
    has_images: bool = False
    untried: str = ""  # what else the run has that the trial cannot, and that may change the loss


def of(
    spec: TrainerSpec,
    args: object,
    model: nn.Module | None = None,
    has_tools: bool = False,
    has_images: bool = False,
    has_several_teachers: bool = False,
) -> Settings:
    methods = [getattr(config.peft_type, "value", config.peft_type) for config in peft.configs(model)]
    known = info.of(model) if model else None
    untried = ["vLLM"] * bool(spec.samples and cast(OnlineArgs, args).use_vllm) + ["tools"] * has_tools
    untried += ["several teachers"] * has_several_teachers
    options = dict(_changed(spec, args))
    untried += [name for name, value in options.items() if not _is_plain(value)]
    return Settings(
        spec.name,
        {name: value for name, value in options.items() if name not in untried},
        methods[0] if methods else None,
        has_experts=bool(known and known.has_experts),
        has_images=has_images,
        untried=" or ".join(untried),
    )


def is_copied(name: str) -> bool:
    """Of a field of TRL's config. One that a new release adds is copied."""
    inherited = {each.name for each in dataclasses.fields(transformers.TrainingArguments)}
    return name in _OF_TRANSFORMERS or not (name in inherited | _LEFT_OUT or name.startswith(_ELSEWHERE))


def _changed(spec: TrainerSpec, args: object) -> Iterator[tuple[str, object]]:
    """The options to copy that do not have their defaults."""
    for each in dataclasses.fields(getattr(importlib.import_module("trl"), spec.config_class)):
        if each.init and is_copied(each.name) and hasattr(args, each.name):
            value = getattr(args, each.name)
            value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            default = each.default_factory() if callable(each.default_factory) else each.default
            if value != default:
                yield each.name, list(value) if isinstance(value, tuple) else value


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return value is None or isinstance(value, bool | int | float)
