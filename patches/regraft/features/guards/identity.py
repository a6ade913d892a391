"""What makes a base model the same model: its architecture and a sample of its weights, never its path."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

_ARCHITECTURE = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "n_embd", "n_layer", "n_head", "d_model", "num_layers"),
)
_MOST_TENSORS, VALUES = 48, 4
# An adapter brings its own copy of such a module, so the base's may be random, as a new reward head is.
_REPLACED_WHOLE = ("modules_to_save", "original_module")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SMALLEST = 1e-7  # float16 cannot tell apart values closer than this


@dataclass(frozen=True)
class Identity:
    name: str  # only for messages
    architecture: dict[str, object]
    weights: dict[str, list[float]]  # empty where they are sharded, quantised or not on disk

    @property
    def rounding(self) -> float:
        """That of the coarsest float type through which the values can have passed."""
        values = torch.tensor([value for sample in self.weights.values() for value in sample]).float()
        exact = (kind for kind in _FLOATS if values.to(kind).float().equal(values))
        return max((torch.finfo(kind).eps for kind in exact), default=0.0)

    def difference(self, other: "Identity") -> str | None:
        """The first thing in which they differ. A cast to another float type is no difference."""
        for key in sorted(self.architecture.keys() & other.architecture.keys()):
            if self.architecture[key] != other.architecture[key]:
                return f"{key} is {self.architecture[key]!r} there and {other.architecture[key]!r} here"
        rounding = max(self.rounding, other.rounding)
        for name in sorted(self.weights.keys() & other.weights.keys()):
            if _differ(self.weights[name], other.weights[name], rounding):
                return f"the values of {name} differ"
        return None

    def found_in(self, stored: Iterable[tuple[str, torch.Tensor]]) -> "Identity":
        """With only the weights whose values are among these tensors. Loading may have renamed them."""
        samples, rounding = [_sample(tensor) for _, tensor in stored], self.rounding
        found = {
            name: values
            for name, values in self.weights.items()
            if any(len(values) == len(sample) and not _differ(values, sample, rounding) for sample in samples)
        }
        return replace(self, weights=found)


def of_model(model: PreTrainedModel) -> Identity:
    """For an adapted model, that of its base."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    configs = getattr(model, "peft_config", {}).values()
    # PiSSA and its kin start by moving part of each adapted weight into the adapter.
    is_split = any(getattr(c, "init_lora_weights", True) not in (True, False, "gaussian") for c in configs)
    trains_biases = any(getattr(config, "bias", "none") != "none" for config in configs)
    adapters = tuple(
        f"{prefix}.{part}."
        for prefix, module in base.named_modules()
        for part in (*getattr(module, "adapter_layer_names", ()), *_REPLACED_WHOLE)
        if part in module._modules
    )
    weights = (
        (name.replace(".base_layer", ""), weight)
        for name, weight in base.named_parameters()
        if not name.startswith(adapters) and _is_whole(weight)
        if not (is_split and ".base_layer" in name) and not (trains_biases and "bias" in name)
    )
    return identify(
        str(base.config.name_or_path), base.config.to_dict(), () if _awaits_weights() else weights
    )


def identify(
    name: str, config: Mapping[str, Any], weights: Iterable[tuple[str, torch.Tensor]] = ()
) -> Identity:
    settings = {**config, **(config.get("text_config") or {})}
    named = [pair for pair in weights if pair[1].dtype in _FLOATS]
    # By hash: every nth tensor could be the same few kinds in all layers, and miss those that were tuned.
    chosen = sorted(named, key=lambda pair: zlib.crc32(pair[0].encode()))[:_MOST_TENSORS]
    architecture = {key: settings[key] for key in _ARCHITECTURE if settings.get(key) is not None}
    # As a marker will hold it, so that a tuple of per-layer sizes equals the list that is read back.
    as_stored = json.loads(json.dumps(architecture, default=lambda value: value.tolist()))
    return Identity(name, as_stored, {key: _sample(weight) for key, weight in chosen})


def _sample(weight: torch.Tensor) -> list[float]:
    """The first values, which stay in place when a vocabulary grows."""
    return weight.detach().flatten()[:VALUES].float().tolist()


def _differ(ones: list[float], others: list[float], rounding: float) -> bool:
    pairs = zip(ones, others, strict=False)
    return any(abs(one - other) > rounding * abs(one) + _SMALLEST for one, other in pairs)


def _awaits_weights() -> bool:
    """With this FSDP setting one rank of a machine reads the files, and the others hold empty memory."""
    switches = ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING")
    is_on = all(os.environ.get(name, "").lower() in ("1", "true") for name in switches)
    return is_on and os.environ.get("LOCAL_RANK", "0") != "0"


def _is_whole(weight: torch.Tensor) -> bool:
    is_packed_or_sharded = any(hasattr(weight, mark) for mark in ("quant_state", "ds_id", "placements"))
    return not weight.is_meta and weight.numel() > 0 and not is_packed_or_sharded
