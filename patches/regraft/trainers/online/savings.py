"""What the savings of GRPO and RLOO assume."""

from typing import NamedTuple

from regraft.trainers.shared.savings import scoring
from regraft.trainers.spec import Saving, UserCode
from regraft.upstream.bodies import HOOKS
from regraft.upstream.releases import FUSED_HEAD, SCORES_PADDING

_LOG_PROBS = ("_get_per_token_logps", "_get_per_token_logps_and_entropies")
_LOSS = ("compute_loss", "_compute_loss", *_LOG_PROBS)
_STEP = ("training_step", "compute_loss_context_manager", "_prepare_inputs", *_LOSS)
_BATCH = ("_generate_and_score_completions",)  # makes the batch, and reads the old policy's log-probs
_READERS = tuple(f"{name}()" for name in _LOG_PROBS)  # a new caller might read padding
# What decides which micro-batches share a step. Most are transformers', until TRL overrides them.
_ORDER = ("_get_train_sampler", "get_train_dataloader", "get_batch_samples", "_get_num_items_in_batch")
_LOOP = ("_inner_training_loop", "_run_epoch", "_prepare_input", "compute_loss_context_manager")
_GRADIENTS = (UserCode.ON_GRADIENTS, UserCode.BETWEEN_MICRO_BATCHES)


class Savings(NamedTuple):
    padding_in_loss: Saving
    padding: Saving
    entropy: Saving
    idle_rows: Saving
    shared_passes: Saving
    regrouping: Saving
    rollouts: Saving
    reward_models: Saving


def of(patch: str) -> tuple[Saving, Saving, Savings]:
    """The tiled head, packing and the rest, for the trainer of this name."""
    head, packing = scoring(patch, _LOSS, _BATCH)
    others = Savings(
        padding_in_loss=Saving(
            name="dropping padding in TRL's loss",
            patch=patch,
            methods=_LOSS,
            overrides=(*_LOG_PROBS, "get_high_entropy_mask", "get_off_policy_mask"),
            window=SCORES_PADDING,
        ),
        padding=Saving(
            name="dropping padding outside TRL's loss",
            patch=patch,
            methods=_LOSS,
            alone=(*_BATCH, *_READERS),
            overrides=(*_STEP, *_BATCH),
            window=SCORES_PADDING,
        ),
        entropy=Saving(
            name="leaving out entropy's gradient",
            patch=patch,
            methods=_LOSS,
            overrides=_LOSS,
            window=FUSED_HEAD,
        ),
        idle_rows=Saving(name="skipping rows with no advantage", patch=patch, methods=_LOSS, overrides=_LOSS),
        shared_passes=Saving(
            name="sharing a pass between micro-batches",
            patch=patch,
            methods=(*_STEP, *_ORDER, *_LOOP),
            alone=(*_BATCH, HOOKS),
            overrides=_STEP,
            voided_by=(*packing.voided_by, *_GRADIENTS),
        ),
        regrouping=Saving(
            name="regrouping",
            patch=f"{patch}-regroup",
            methods=(*_STEP, *_ORDER, *_LOOP),
            alone=(*_BATCH, HOOKS),
            overrides=_STEP,
            voided_by=(*packing.voided_by, *_GRADIENTS),
        ),
        rollouts=Saving(
            name="the faster decoder",
            patch=f"{patch}-rollouts",
            methods=(),
            alone=(*_BATCH, "_generate_single_turn", HOOKS),
            voided_by=(UserCode.AT_HEAD, UserCode.IN_LAYERS, UserCode.AROUND_GENERATE),
        ),
        reward_models=Saving(
            name="packing for a reward model",
            patch=f"{patch}-reward-models",
            methods=(),
            alone=(*_BATCH, "_calculate_rewards", HOOKS),
            voided_by=(UserCode.AT_HEAD, UserCode.IN_LAYERS),
            of_reward_models=True,
        ),
    )
    return head, packing, others
