"""DPO's model calls."""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.errors import Unsupported
from regraft.engine.kernels.logprobs import Request
from regraft.trainers.dpo import SPEC
from regraft.trainers.shared import calls, joining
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
    call = calls.Call(
        Assumptions(SPEC, trainer, model), model, inputs, Request(extras=extras), refusal, scored
    )
    return call.run(joining.Foresight(joining.from_tables(functools.partial(_tables, trainer))))


def _tables(trainer: DPOTrainer, inputs: Inputs) -> list[object]:
    """The rows that TRL will make of a micro-batch, unless its loss truncates them."""
    if "chosen_input_ids" in inputs:
        tables = _concatenated_tables(inputs)
    else:
        tables = [inputs.get(name) for name in ("input_ids", "attention_mask", "completion_mask")]
    if isinstance(ids := tables[0], Tensor) and ids.shape[-1] > (trainer.args.max_length or math.inf):
        raise Unsupported("its rows are longer than max_length")
    return tables


def _concatenated_tables(inputs: Inputs) -> list[object]:
    """To 0.28.0 a micro-batch has the prompts and both completions apart, each with padding of its own."""

    def unpadded(part: str) -> list[np.ndarray]:
        ids, mask = torch.stack([inputs[f"{part}_input_ids"], inputs[f"{part}_attention_mask"]]).cpu().numpy()
        return [row[attended != 0] for row, attended in zip(ids, mask, strict=True)]

    pairs = list(zip(2 * unpadded("prompt"), unpadded("chosen") + unpadded("rejected"), strict=True))
    tables = np.zeros((3, len(pairs), max(len(prompt) + len(rest) for prompt, rest in pairs)), np.int64)
    for (prompt, rest), ids, mask, scored in zip(pairs, *tables, strict=True):
        end = len(prompt) + len(rest)
        ids[:end], mask[:end], scored[len(prompt) : end] = np.concatenate([prompt, rest]), 1, 1
    return list(torch.from_numpy(tables))
