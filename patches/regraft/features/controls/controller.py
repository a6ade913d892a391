"""The controls of one trainer, and the order in which they act on a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor
from transformers import TrainerCallback

from regraft.controls import options
from regraft.controls.config import TRL_FIELDS
from regraft.features.controls import advantages, loss, reference, rows, sampling, storage, support
from regraft.features.controls.prefetch import Prefetcher
from regraft.features.controls.prompts import Example
from regraft.features.controls.replay import ReplayBuffer
from regraft.upstream import releases
from regraft.upstream.trainers import GRPOTrainer, Inputs


class Controller(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self.controls = controls = options.Controls(**options.chosen(trainer.args))
        self.keeps_old_logps = bool(controls.replay_buffer_size or controls.async_grpo_prefetch)
        self._mixes_batches = self.keeps_old_logps or controls.dynamic_sampling or controls.defer_rerolling
        self.changes_masks = self._mixes_batches or controls.skip_zero_advantage
        self._reference_moves = bool(controls.ref_model_ema_alpha) or (
            trainer.args.sync_ref_model and not hasattr(trainer.model, "peft_config")
        )
        # Each threshold is None also where TRL applies it.
        is_trls = "off_policy_mask_threshold" in TRL_FIELDS
        self._mask_threshold = None if is_trls else controls.off_policy_mask_threshold
        self._tis_threshold = None if support.trl_truncates(trainer.args) else controls.tis_threshold
        self._sampler = sampling.Sampler(controls)
        self._replay = ReplayBuffer(controls.replay_buffer_size or 0)
        self._batch_seen = self._loss_seen = False
        self.average: reference.MovingAverage | None = None
        self.prefetcher: Prefetcher | None = None

    def final_advantages(
        self, trainer: GRPOTrainer, stock: Tensor, rewards: Tensor, by_function: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The advantages of all ranks' rows, and their groups' signal."""
        size = trainer.num_generations
        if not trainer.model.training:
            size = getattr(trainer, "num_generations_eval", size)
        if not self.controls.decoupled_rewards:
            return self._clipped(stock), rewards.view(-1, size).cpu()
        signal = advantages.decoupled_signal(by_function.unflatten(0, (-1, size)), trainer.reward_weights)
        return self._clipped(advantages.over_batch(signal).flatten().to(stock)), signal

    def next_batch(self, examples: list[Example]) -> Inputs:
        trainer, self._batch_seen = self._trainer, True
        if trainer.model.training and self._mixes_batches:
            batch, signal = self._mixed_batch(examples)
        else:
            if self.prefetcher:
                self.prefetcher.settle()  # evaluation needs the sampler, the environments and the rewards
            batch, signal = sampling.roll_out(trainer, examples)
            sampling.log_sampled(trainer, signal)
        varied = ~advantages.is_uniform(signal)
        if self.controls.skip_zero_advantage:
            kept = sampling.own_share(trainer, varied.repeat_interleave(signal.size(1)))
            loss.skip_rows(batch, kept.to(batch["advantages"].device), varied.float().mean().item())
        tokens = trainer.accelerator.gather(batch.pop(rows.TOKENS))
        if releases.has(releases.BATCH_COUNTS_TOKENS):
            batch["num_items_in_batch"] = tokens.sum().clamp(min=1)
        teaches = trainer.accelerator.gather((batch["advantages"] != 0) * rows.loss_mask(batch).sum(1))
        sampling.log(trainer, "trainable_groups", int((varied & teaches.cpu().view_as(signal).any(1)).sum()))
        return batch

    def policy_term(self, batch: Inputs, per_token_loss: Tensor, logps: Tensor, old_logps: Tensor) -> Tensor:
        self._loss_seen = True
        if self._mask_threshold is not None:
            kept = loss.off_policy_mask(batch, logps, old_logps, self._mask_threshold)
            per_token_loss = per_token_loss * kept
        # Without vLLM or a custom rollout, evaluation samples from the trainer itself.
        if self._tis_threshold and (self._trainer.model.training or loss.SAMPLER in batch):
            per_token_loss = per_token_loss * loss.truncated_ratio(batch, old_logps, self._tis_threshold)
        return per_token_loss

    def as_reference(self) -> AbstractContextManager[None] | None:
        """A context in which an adapted policy is the moving reference."""
        return self.average.swapped_in() if self.average and self.average.is_in_policy else None

    @contextmanager
    def training(self, checkpoint: str | None) -> Iterator[None]:
        state = storage.load_state(Path(checkpoint)) if checkpoint and self._has_state else {}
        storage.drop_unfit_rollouts(state, self._rollout_settings)
        self._sampler.load_state(state.get("sampler", {}))
        self._replay = ReplayBuffer(self.controls.replay_buffer_size or 0, state.get("replay", ()))
        if self.average and state.get("averages"):
            self.average.load(state["averages"])
        if not self.controls.async_grpo_prefetch:
            yield
            return
        self.prefetcher = Prefetcher(
            self._trainer, self._sampler, not self._reference_moves, state.get("prefetched")
        )
        failed = True
        try:
            yield
            failed = False
        finally:
            prefetcher, self.prefetcher = self.prefetcher, None
            prefetcher.close(failed=failed)

    def save(self, folder: Path) -> None:
        prefetched = self.prefetcher.settle() if self.prefetcher else None
        if self._has_state and self._trainer.args.should_save and not self._trainer.args.save_only_model:
            state = {
                "sampler": self._sampler.state(),
                "replay": list(self._replay.groups),
                "prefetched": prefetched,
                "rollout_settings": self._rollout_settings,
            }
            storage.save_state(folder, {**state, "averages": self.average.averages if self.average else None})

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self.average:
            self.average.start()

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        needs_loss = (
            self._mask_threshold is not None or self._tis_threshold or self.controls.skip_zero_advantage
        )
        if not self._batch_seen or (needs_loss and not self._loss_seen):
            method = "_compute_loss" if self._batch_seen else "_prepare_inputs"
            raise RuntimeError(
                f"{type(self._trainer).__name__} does not run TRL's {method}, where the GRPO controls act. "
                "Call super() there, or turn the controls off."
            )

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.average:
            self.average.step()
        if self.controls.skip_zero_advantage:
            loss.drop_empty_means(self._trainer._metrics["train"])

    def on_prediction_step(self, *_: object, **__: object) -> None:
        if self.controls.skip_zero_advantage:
            loss.drop_empty_means(self._trainer._metrics["eval"])

    @property
    def _has_state(self) -> bool:
        return self._mixes_batches or self.average is not None

    @property
    def _rollout_settings(self) -> dict[str, object]:
        """What decides the entries of a stored row, and the rows of a group."""
        trainer = self._trainer
        is_scored_later = self.controls.async_grpo_prefetch and self._reference_moves
        takes_images = hasattr(trainer.processing_class, "image_processor")
        return {
            "num_generations": trainer.num_generations,
            "use_vllm": trainer.use_vllm,
            "reference log-probs": trainer.beta != 0 and not is_scored_later,
            # None, as in the checkpoints that were saved before this setting existed.
            "raw images": (takes_images and releases.has(releases.BATCH_HOLDS_RAW_IMAGES)) or None,
        }

    def _clipped(self, values: Tensor) -> Tensor:
        limit = self.controls.advantage_clip
        return values if limit is None else values.clamp(-limit, limit)

    def _mixed_batch(self, examples: list[Example]) -> tuple[Inputs, Tensor]:
        trainer = self._trainer
        groups = (
            self.prefetcher.take(examples) if self.prefetcher else self._sampler.sample(trainer, examples)
        )
        replayed = 0
        if self.controls.replay_buffer_size:
            replayed = self._replay.exchange(groups, f"{trainer.args.seed}/{self._sampler.batches}")
            sampling.log(trainer, "replayed_rows", replayed * trainer.num_generations)
        own_rows = sampling.own_share(trainer, [row for group in groups for row in group["rows"]])
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        multiple_of = getattr(trainer, "pad_to_multiple_of", None) or 1
        batch = rows.join(own_rows, tokenizer.pad_token_id, multiple_of, trainer.accelerator.device)
        signal = torch.stack([group["signal"] for group in groups])
        if self._scales_over_batch:  # which is now another batch
            scaled = self._clipped(advantages.over_batch(signal).flatten())
            batch["advantages"] = sampling.own_share(trainer, scaled).to(batch["advantages"])
        if replayed or self.prefetcher:
            self._rescore_reference(batch)
        if self._tis_threshold and self.keeps_old_logps:
            # The truncated ratio takes over the correction for age from the clipped one.
            batch.setdefault(loss.SAMPLER, batch["old_per_token_logps"])
            batch["old_per_token_logps"] = reference.score(trainer, trainer.model, batch)
        if releases.has(releases.LOSS_NEEDS_OLD_LOGPS_KEY):
            batch.setdefault("old_per_token_logps", None)
        return batch, signal

    @property
    def _scales_over_batch(self) -> bool:
        args = self._trainer.args
        aggregation = getattr(args, "multi_objective_aggregation", None)
        return (
            self.controls.decoupled_rewards
            or args.scale_rewards == "batch"
            or aggregation == "normalize_then_sum"
        )

    def _rescore_reference(self, batch: Inputs) -> None:
        trainer = self._trainer
        if not self._reference_moves or trainer.beta == 0 or releases.has(releases.LOSS_RUNS_REFERENCE):
            return
        with self.as_reference() or nullcontext():
            model = trainer.model if trainer.ref_model is None else trainer.ref_model
            batch["ref_per_token_logps"] = reference.score(trainer, model, batch)
