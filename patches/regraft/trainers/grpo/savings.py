"""What GRPO's savings assume."""

from regraft.trainers.shared.savings import scoring
from regraft.trainers.spec import Saving, UserCode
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

HEAD, PACKING = scoring("grpo", _LOSS, _BATCH)

PADDING_IN_LOSS = Saving(
    name="dropping padding in TRL's loss",
    patch="grpo",
    methods=_LOSS,
    overrides=(*_LOG_PROBS, "get_high_entropy_mask", "get_off_policy_mask"),
    window=SCORES_PADDING,
)

PADDING = Saving(
    name="dropping padding outside TRL's loss",
    patch="grpo",
    methods=_LOSS,
    alone=(*_BATCH, *_READERS),
    overrides=(*_STEP, *_BATCH),
    window=SCORES_PADDING,
)

ENTROPY = Saving(
    name="leaving out entropy's gradient", patch="grpo", methods=_LOSS, overrides=_LOSS, window=FUSED_HEAD
)

IDLE_ROWS = Saving(name="skipping rows with no advantage", patch="grpo", methods=_LOSS, overrides=_LOSS)

SHARED_PASSES = Saving(
    name="sharing a pass between micro-batches",
    patch="grpo",
    methods=(*_STEP, *_ORDER, *_LOOP),
    alone=_BATCH,
    overrides=_STEP,
    voided_by=(*PACKING.voided_by, *_GRADIENTS),
)

REGROUPING = Saving(
    name="regrouping",
    patch="grpo-regroup",
    methods=(*_STEP, *_ORDER, *_LOOP),
    alone=_BATCH,
    overrides=_STEP,
    voided_by=SHARED_PASSES.voided_by,
)

ROLLOUTS = Saving(
    name="the faster decoder",
    patch="grpo-rollouts",
    methods=(),
    alone=(*_BATCH, "_generate_single_turn"),
    voided_by=(UserCode.AT_HEAD, UserCode.IN_LAYERS, UserCode.AROUND_GENERATE),
)

OTHERS = (PADDING_IN_LOSS, PADDING, ENTROPY, IDLE_ROWS, SHARED_PASSES, REGROUPING, ROLLOUTS)
