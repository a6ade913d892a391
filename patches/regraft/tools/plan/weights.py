"""A model as transformers and PEFT would build it, on the meta device, and the bytes of its weights."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from regraft.tools.plan.settings import DTYPE_BYTES, Settings

_BLOCK = 64  # 4-bit weights that share a scale


@dataclass(frozen=True)
class Weights:
    count: int  # without adapters
    base_bytes: float
    unquantised_expert_bytes: int  # of a quantised model
    adapter_bytes: int  # with the copies of `lora_modules_to_save`
    trained: int
    trained_bytes: int
    largest_trained_bytes: int
    adapted: int  # the weights that have an adapter
    trains_head: bool
    adapts_head: bool


def load_config(model: str, revision: str | None = None) -> Any:
    """Raises ValueError. Code that comes with a model is never run."""
    try:
        config = transformers.AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
    except Exception as error:  # the Hub's client and each config's validation have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"cannot read the config of {model!r}: {cause}\nName a Hub model, or a folder with the "
            "config.json of an architecture that transformers itself has"
        ) from error
    if config.is_encoder_decoder:
        raise ValueError(f"{model!r} is an encoder-decoder, which runs TRL's own code and is not estimated")
    return config


def as_stored(config: Any, settings: Settings) -> Settings:
    """With what the model's own config decides: `dtype=auto`, and a quantisation that it was saved in."""
    stored = config.to_dict()
    if settings.dtype == "auto":
        dtype = str(stored.get("dtype") or stored.get("torch_dtype"))
        settings = settings.but(dtype=dtype if dtype in DTYPE_BYTES else "float32")
    if not (saved := stored.get("quantization_config")):
        return settings
    if (method := saved.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise ValueError(
            f"this model is stored in {method!r}, whose size once loaded depends on the kernels installed, "
            "so it is not estimated. Name the unquantised model, with or without load_in_4bit=true"
        )
    return settings.but(
        load_in_4bit=bool(saved.get("load_in_4bit")),
        load_in_8bit=bool(saved.get("load_in_8bit")),
        use_bnb_nested_quant=bool(saved.get("bnb_4bit_use_double_quant")),
    )


def build(config: Any, settings: Settings, scores_rows: bool) -> Any:
    """With `scores_rows`, a reward model. Raises ValueError for one that is no causal language model."""
    config = type(config).from_dict(config.to_dict() | ({"num_labels": 1} if scores_rows else {}))
    text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if scores_rows:
        auto = transformers.AutoModelForSequenceClassification
    elif getattr(config, "vision_config", None) is not None and not text_only:
        auto = transformers.AutoModelForImageTextToText
    else:
        auto = transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"transformers has no {auto.__name__} for a {config.model_type} model") from error
    model.to(getattr(torch, settings.dtype))
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    kept += (model._keep_in_fp32_modules or ()) if settings.dtype == "float16" else ()
    for name, weight in model.named_parameters():
        if any(part in name for part in kept):
            weight.data = weight.data.float()
    return model


def weigh(model: Any, settings: Settings, scores_rows: bool) -> Weights:
    """The model gets its adapters."""
    base = list(model.parameters())
    base_bytes: float = sum(weight.nbytes for weight in base)
    experts = 0
    if settings.is_quantised:
        base_bytes += sum(_quantised_bytes(weight, settings) - weight.nbytes for weight in _quantised(model))
        experts = sum(w.nbytes for name, w in model.named_parameters() if w.ndim == 3 and "expert" in name)
    if settings.use_peft:
        _add_adapter(model, settings, scores_rows)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    halved = settings.is_quantised and settings.bf16  # TRL casts such a model's adapters
    sizes = [2 * weight.numel() if halved else weight.nbytes for weight in trained]
    adapted = [module.get_base_layer() for module in model.modules() if hasattr(module, "lora_A")]
    head = model.get_output_embeddings()
    return Weights(
        count=sum(weight.numel() for weight in base),
        base_bytes=base_bytes,
        unquantised_expert_bytes=experts,
        adapter_bytes=sum(sizes) if settings.use_peft else 0,
        trained=sum(weight.numel() for weight in trained),
        trained_bytes=sum(sizes),
        largest_trained_bytes=max(sizes),
        adapted=sum(layer.weight.numel() for layer in adapted if hasattr(layer, "weight")),
        trains_head=head is not None and (not settings.use_peft or hasattr(head, "modules_to_save")),
        adapts_head=hasattr(head, "lora_A"),
    )


def _quantised(model: Any) -> list[nn.Parameter]:
    """bitsandbytes replaces linear layers, apart from the head. Fused experts are no such layers."""
    skipped = (model.config.to_dict().get("quantization_config") or {}).get("llm_int8_skip_modules")
    head = model.get_output_embeddings() or getattr(model, "score", None)
    return [
        module.weight
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, transformers.Conv1D)
        and module is not head
        and not any(f".{part}." in f".{name}." for part in skipped or ())
    ]


def _quantised_bytes(weight: nn.Parameter, settings: Settings) -> float:
    if not settings.load_in_4bit:
        return weight.numel() + 4 * len(weight)
    scale = 1 + 4 / 256 if settings.use_bnb_nested_quant else 4
    return weight.numel() * (0.5 + scale / _BLOCK)


def _add_adapter(model: Any, settings: Settings, scores_rows: bool) -> None:
    from peft import LoraConfig, get_peft_model

    more = {"target_parameters": settings.lora_target_parameters} if settings.lora_target_parameters else {}
    try:
        config = LoraConfig(
            task_type="SEQ_CLS" if scores_rows else "CAUSAL_LM",
            r=settings.lora_r,
            target_modules=settings.lora_target_modules,
            modules_to_save=settings.lora_modules_to_save,
            use_dora=settings.use_dora,
            **more,
        )
        with torch.device("meta"):
            get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"PEFT cannot add this adapter: {cause}\nSet lora_target_modules to all-linear or to names"
        ) from error
