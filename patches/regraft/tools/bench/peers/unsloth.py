"""A case's model as Unsloth loads it. Unsloth takes a folder, not a model."""

import importlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from regraft.trials import Case
from regraft.trials.data import make_tokenizer
from regraft.trials.models import small_config

_ADAPTED = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def arguments(case: Case, folder: Path) -> dict[str, Any]:
    """For the trainer. Its own generation, without vLLM or quantisation, as for the other contenders."""
    if not case.lora:
        raise LookupError("Unsloth is timed with LoRA only")
    loader = importlib.import_module("unsloth").FastLanguageModel
    write_hollow_checkpoint(case, folder)
    longest = case.prompt[1] + case.options.get("max_completion_length", case.completion[1]) + 8
    model, tokenizer = loader.from_pretrained(
        str(folder), max_seq_length=longest, dtype=getattr(torch, case.dtype), load_in_4bit=False
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=case.spread) if weight.ndim > 1 else weight.fill_(1)
    checkpointing = "unsloth" if case.options.get("gradient_checkpointing") else False
    model = loader.get_peft_model(
        model, r=case.lora_options["r"], target_modules=_ADAPTED, use_gradient_checkpointing=checkpointing
    )
    return {"model": model, "processing_class": tokenizer, "peft_config": None}


def write_hollow_checkpoint(case: Case, folder: Path) -> None:
    """The weights are a hole in a sparse file, so they read as zeros and never reach the disk."""
    config = small_config(case.model_type, case, dict(case.traits))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    make_tokenizer(case.vocabulary).save_pretrained(folder)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, weight in model.named_parameters():
        span = [size, size := size + 2 * weight.numel()]
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
