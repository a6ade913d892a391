"""DPO's model calls."""

from torch import Tensor, nn

from regraft.engine.kernels.logprobs import Request
from regraft.trainers.dpo import SPEC
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import losses
from regraft.upstream.trainers import DPOTrainer, Inputs


def concatenated(
    trainer: DPOTrainer, model: nn.Module, scored: Tensor, /, *args: object, **kwargs: object
) -> object:
    """To 0.28.0 one method serves the policy and the reference."""
    refusal = None
    if trainer.padding_free:
        refusal = "padding_free is on; turn it off to let regraft pack"
    elif scored[:, 0].any():  # TRL's roll then scores the first token at the row's far end
        refusal = "truncation left a row with no prompt"
    return _run(trainer, model, calls.named(args, kwargs), scored, _metrics(trainer), refusal)


def encoder_decoder(model: nn.Module) -> nn.Module:
    calls.stock("dpo", "the model is an encoder-decoder")
    return model


def policy(
    trainer: DPOTrainer, model: nn.Module, scored: Tensor, return_outputs: bool, /, **inputs: object
) -> object:
    refusal = "return_outputs asks for the logits themselves" if return_outputs else None
    return _run(trainer, model, inputs, scored, _metrics(trainer, "entropy", "top_token"), refusal)


def reference(trainer: DPOTrainer, model: nn.Module, scored: Tensor, /, **inputs: object) -> object:
    return _run(trainer, model, inputs, scored)


def fused_policy(trainer: DPOTrainer, model: nn.Module, /, **inputs: object) -> object:
    return _run(trainer, model, inputs, None, _metrics(trainer, "entropy", "is_top1"))


def fused_reference(trainer: DPOTrainer, model: nn.Module, /, **inputs: object) -> object:
    return _run(trainer, model, inputs, None)


def _metrics(trainer: DPOTrainer, *more: str) -> frozenset[str]:
    return frozenset({"mean_logits", *more, *(["log_sum_sq_probs"] if trainer.use_weighting else [])})


def _run(
    trainer: DPOTrainer,
    model: nn.Module,
    inputs: Inputs,
    scored: Tensor | None,
    extras: frozenset[str] = frozenset(),
    refusal: str | None = None,
) -> object:
    refusal = refusal or losses.unknown(trainer.args.loss_type, losses.DPO)
    return calls.Call(
        Assumptions(SPEC, trainer, model), model, inputs, Request(extras=extras), refusal, scored
    ).run()
