"""DPO's model calls."""

from typing import Any

from torch import Tensor, nn

from regraft.engine.head.softmax import Request
from regraft.trainers.dpo import SPEC
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import losses
from regraft.upstream.trainers import DPOTrainer


def concatenated(trainer: DPOTrainer, model: nn.Module, scored: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """To 0.28.0 one method serves the policy and the reference."""
    refusal = None
    if trainer.padding_free:
        refusal = "padding_free is on; turn it off to let regraft pack"
    elif scored[:, 0].any():  # TRL's roll then scores the first token at the row's far end
        refusal = "truncation left a row with no prompt"
    return _call(trainer, model, calls.named(args, kwargs), _metrics(trainer), refusal).logits(scored)


def encoder_decoder(model: nn.Module) -> nn.Module:
    calls.stock("dpo", "the model is an encoder-decoder")
    return model


def policy(
    trainer: DPOTrainer, model: nn.Module, scored: Tensor, return_outputs: bool, /, **inputs: Any
) -> Any:
    refusal = "return_outputs asks for the logits themselves" if return_outputs else None
    return _call(trainer, model, inputs, _metrics(trainer, "entropy", "top_token"), refusal).logits(scored)


def reference(trainer: DPOTrainer, model: nn.Module, scored: Tensor, /, **inputs: Any) -> Any:
    return _call(trainer, model, inputs).logits(scored)


def fused_policy(trainer: DPOTrainer, model: nn.Module, /, **inputs: Any) -> Any:
    return _call(trainer, model, inputs, _metrics(trainer, "entropy", "is_top1")).fused()


def fused_reference(trainer: DPOTrainer, model: nn.Module, /, **inputs: Any) -> Any:
    return _call(trainer, model, inputs).fused()


def _metrics(trainer: DPOTrainer, *more: str) -> frozenset[str]:
    return frozenset({"mean_logits", *more, *(["log_sum_sq_probs"] if trainer.use_weighting else [])})


def _call(
    trainer: DPOTrainer,
    model: nn.Module,
    inputs: dict[str, Any],
    extras: frozenset[str] = frozenset(),
    refusal: str | None = None,
) -> calls.Call:
    refusal = refusal or losses.unknown(trainer.args.loss_type, losses.DPO)
    return calls.Call(Assumptions(SPEC, trainer, model), model, inputs, Request(extras=extras), refusal)
