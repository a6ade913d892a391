"""`grpo_fp16`: float16 arithmetic in the trainer, its adapters and the sampler."""

import threading

import torch
from transformers import PreTrainedModel

from regraft.core import state
from regraft.engine.device import is_accelerator
from regraft.features.vllm.sync import EngineState
from regraft.upstream.trainers import GRPOTrainer

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_entered = threading.local()


def use_float16(trainer: GRPOTrainer) -> None:
    accelerator = trainer.accelerator
    if accelerator.mixed_precision != "fp16":
        raise ValueError(
            f"grpo_fp16 conflicts with accelerate's mixed_precision={accelerator.mixed_precision!r}. "
            "Set it to fp16, or leave it out."
        )
    if not is_accelerator(accelerator.device):  # where accelerate accepts fp16 and then does nothing
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    state.part(accelerator, EngineState).float16 = True
    cast(trainer.model, trains=True)
    if hasattr(trainer.model, "get_base_model"):
        # PEFT generates with the inner model, past the autocast that accelerate puts on the outer one.
        inner = trainer.model.get_base_model()
        inner.register_forward_pre_hook(_enter_autocast)
        inner.register_forward_hook(_leave_autocast, always_call=True)


def cast(model: torch.nn.Module, *, trains: bool) -> None:
    """Trained weights stay float32, as loss scaling needs; autocast computes with them in float16."""
    for weight in model.parameters():
        if weight.dtype in _FLOATS and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(torch.float32 if trains and weight.requires_grad else torch.float16)
    for module in model.modules():
        if isinstance(getattr(module, "compute_dtype", None), torch.dtype):  # bitsandbytes
            vars(module)["compute_dtype"] = torch.float16


def _enter_autocast(model: PreTrainedModel, _: object) -> None:
    _entered.autocast = torch.autocast(model.device.type, torch.float16)
    _entered.autocast.__enter__()


def _leave_autocast(*_: object) -> None:
    if autocast := vars(_entered).pop("autocast", None):
        autocast.__exit__(None, None, None)
