"""What the release trial copies from the user's run. Equal settings share one stored verdict."""

import dataclasses
import importlib
import re
from dataclasses import dataclass, field

import transformers
from torch import nn

from regraft.engine.model import info
from regraft.trainers import TrainerSpec
from regraft.upstream import peft

# The trial has its own batches, lengths, rewards, data and generator, and it reports nowhere.
_LEFT_OUT = re.compile(
    "batch_size|per_generation|num_generations|_length$|^reward_weights|^dataset_|assistant_only|_token$"
    "|vllm|transformers_|^log_|_print$|offloading|^ds3_|trust_remote|_path$"
)
_OF_TRANSFORMERS = {"average_tokens_across_devices", "label_smoothing_factor", "use_liger_kernel"}
_WORD = re.compile(r"\w{1,40}")  # a choice such as a loss type, and no path or address that it could write to


@dataclass(frozen=True)
class Settings:
    trainer: str  # a name in TRAINERS
    options: dict[str, object] = field(default_factory=dict)  # of its config, where they are not the default
    adapter: str | None = "LORA"  # PEFT's name for the method
    has_experts: bool = False
    has_images: bool = False
    untried: str = ""  # what else the run has that the trial cannot, and that takes other lines of the loss


def of(
    spec: TrainerSpec,
    args: object,
    model: nn.Module | None = None,
    has_tools: bool = False,
    has_images: bool = False,
) -> Settings:
    methods = [getattr(config.peft_type, "value", config.peft_type) for config in peft.configs(model)]
    known = info.of(model) if model else None
    untried = ["vLLM"] * bool(getattr(args, "use_vllm", False)) + ["tools"] * has_tools
    return Settings(
        spec.name,
        _options(spec, args),
        methods[0] if methods else None,
        has_experts=bool(known and known.has_experts),
        has_images=has_images,
        untried=" or ".join(untried),
    )


def is_copied(name: str) -> bool:
    """Of a field of TRL's config. One that a new release adds is copied."""
    inherited = {each.name for each in dataclasses.fields(transformers.TrainingArguments)}
    return name in _OF_TRANSFORMERS or not (name in inherited or _LEFT_OUT.search(name))


def _options(spec: TrainerSpec, args: object) -> dict[str, object]:
    fields = dataclasses.fields(getattr(importlib.import_module("trl"), spec.config_class))
    values = ((each, getattr(args, each.name, each.default)) for each in fields if is_copied(each.name))
    return {
        each.name: list(value) if isinstance(value, tuple) else value
        for each, value in values
        if each.init and _is_plain(value) and value != each.default
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return value is None or isinstance(value, bool | int | float)
