"""Where TRL's GRPO trainer meets the controls. With all of them off, each hook hands back what it got."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from regraft.controls import config, options
from regraft.core.threads import thread as thread
from regraft.features.controls import loss, precision, reference, storage, support
from regraft.features.controls.config import as_stock
from regraft.features.controls.config import with_controls as with_controls
from regraft.features.controls.controller import Controller
from regraft.features.controls.prompts import Example
from regraft.features.controls.sampling import Rewarded
from regraft.upstream.configs import Args, GRPOArgs
from regraft.upstream.trainers import GRPOTrainer, Inputs, Trainer


def controller_of(trainer: Trainer) -> Controller | None:
    """It lives on the trainer, so that it outlasts `unpatch()` and the prefetch thread's copy has it too."""
    return vars(trainer).get("_regraft_controls")


def prepare(args: GRPOArgs) -> None:
    """Fields may have been assigned since the config was made."""
    if not options.chosen(args):
        return
    if isinstance(args, config.GRPOConfig):
        options.validate(args)
        config.require_patches(args)
        support.delegate_to_trl(args)
    elif foreign := options.assigned(args):
        options.refuse([f"{name} is a field of regraft.GRPOConfig, not of TRL's config" for name in foreign])


def attach(trainer: GRPOTrainer) -> None:
    if not isinstance(trainer.args, config.GRPOConfig):
        return
    support.warn_if_on_policy(trainer)
    if not options.chosen(trainer.args).keys() - config.TRL_FIELDS:
        return
    support.check(trainer)
    if trainer.args.grpo_fp16:
        precision.use_float16(trainer)
    controller = vars(trainer)["_regraft_controls"] = Controller(trainer)
    trainer.add_callback(controller)


def attach_reference(trainer: GRPOTrainer) -> None:
    if (controller := controller_of(trainer)) is None:
        return
    if controller.controls.grpo_fp16 and trainer.ref_model is not None:
        precision.cast(trainer.ref_model, trains=False)
    if controller.controls.ref_model_ema_alpha:
        controller.average = reference.MovingAverage(
            trainer.model, trainer.ref_model, controller.controls.ref_model_ema_alpha
        )


def next_batch(trainer: GRPOTrainer, examples: list[Example]) -> Inputs:
    if controller := controller_of(trainer):
        return controller.next_batch(examples)
    return trainer._generate_and_score_completions(examples)


def keeps_old_logps(trainer: GRPOTrainer) -> bool:
    controller = controller_of(trainer)
    return bool(controller and controller.keeps_old_logps and trainer.model.training)


def advantages(
    trainer: GRPOTrainer,
    stock: Tensor,
    rewards: Tensor,
    by_function: Tensor,
    completions: list[list[int]] | None = None,
    tool_masks: list[list[int]] | None = None,
) -> Tensor:
    """`completions` is given on releases whose token count includes truncated ones."""
    if (controller := controller_of(trainer)) is None:
        return stock
    final, signal = controller.final_advantages(trainer, stock, rewards, by_function)
    tokens = [*map(sum, tool_masks)] if tool_masks else [*map(len, completions)] if completions else None
    vars(trainer)["_regraft_rewarded"] = Rewarded(signal, tokens)
    return final


def with_sampler_logps(trainer: GRPOTrainer, batch: Inputs, logps: Tensor | None) -> Inputs:
    return {**batch, loss.SAMPLER: logps} if controller_of(trainer) and logps is not None else batch


def reference_logps(trainer: GRPOTrainer, batch: Inputs, scored: Tensor, logps: Tensor) -> Tensor:
    controller = controller_of(trainer)
    return loss.without_masked_kl(batch, scored, logps) if controller and controller.changes_masks else scored


def policy_term(
    trainer: GRPOTrainer, batch: Inputs, per_token_loss: Tensor, logps: Tensor, old_logps: Tensor
) -> Tensor:
    controller = controller_of(trainer)
    return controller.policy_term(batch, per_token_loss, logps, old_logps) if controller else per_token_loss


def whole_loss(trainer: GRPOTrainer, batch: Inputs, per_token_loss: Tensor) -> Tensor:
    if loss.WEIGHT not in batch:
        return per_token_loss
    return loss.without_skipped_rows(trainer.loss_type, batch, per_token_loss)


def as_reference(trainer: GRPOTrainer) -> AbstractContextManager[None] | None:
    controller = controller_of(trainer)
    return controller.as_reference() if controller else None


def before_micro_batch(trainer: GRPOTrainer) -> None:
    if (controller := controller_of(trainer)) and controller.prefetcher:
        controller.prefetcher.launch_if_due()


def look_ahead(trainer: Trainer, epoch_iterator: Iterator[object]) -> Iterator[object]:
    controller = controller_of(trainer)
    prefetcher = controller and controller.prefetcher
    return prefetcher.lookahead.feed(epoch_iterator) if prefetcher else epoch_iterator


def supervised(
    trainer: Trainer, training_loop: Callable[..., object], checkpoint: str | None
) -> Callable[..., object]:
    """The loop, with the controls' state restored before it and their thread stopped after it."""
    if checkpoint:
        storage.warn_of_changes(Path(checkpoint), options.chosen(trainer.args))
    controller = controller_of(trainer)
    return controller.training(checkpoint)(training_loop) if controller else training_loop


def save_state(trainer: Trainer, folder: str) -> None:
    if controller := controller_of(trainer):
        controller.save(Path(folder))


def save_config(args: Args, path: str) -> None:
    torch.save(as_stock(args), path)
    if isinstance(args, config.GRPOConfig):
        storage.save_settings(Path(path).parent, options.chosen(args))
