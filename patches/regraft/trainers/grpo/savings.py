"""What GRPO's savings assume."""

from regraft.trainers.shared.savings import scoring
from regraft.trainers.spec import Saving, UserCode

_LOG_PROBS = ("_get_per_token_logps", "_get_per_token_logps_and_entropies")
_LOSS = ("compute_loss", "_compute_loss", *_LOG_PROBS)
_STEP = ("training_step", "_prepare_inputs", *_LOSS)
_BATCH = ("_generate_and_score_completions",)  # makes the batch, and reads the old policy's log-probs
_GRADIENTS = (UserCode.ON_GRADIENTS, UserCode.BETWEEN_MICRO_BATCHES)

HEAD, PACKING = scoring("grpo", _LOSS, _BATCH)

PADDING_IN_LOSS = Saving(
    name="leaving out the log-probs at padding in TRL's loss",
    patch="grpo",
    methods=_LOSS,
    overrides=(*_LOG_PROBS, "get_high_entropy_mask", "get_off_policy_mask"),
)

PADDING = Saving(
    name="leaving out the log-probs at padding outside TRL's loss",
    patch="grpo",
    methods=_LOSS,
    alone=_BATCH,
    overrides=(*_STEP, *_BATCH),
)

ENTROPY = Saving(name="leaving out entropy's gradient", patch="grpo", methods=_LOSS, overrides=_LOSS)

IDLE_ROWS = Saving(name="skipping rows with no advantage", patch="grpo", methods=_LOSS, overrides=_LOSS)

SHARED_PASSES = Saving(
    name="sharing a pass between micro-batches",
    patch="grpo",
    methods=_STEP,
    alone=_BATCH,
    overrides=_STEP,
    voided_by=(*PACKING.voided_by, *_GRADIENTS),
)

REGROUPING = Saving(
    name="regrouping",
    patch="grpo-regroup",
    methods=_STEP,
    alone=_BATCH,
    overrides=_STEP,
    voided_by=SHARED_PASSES.voided_by,
)

ROLLOUTS = Saving(
    name="the faster decoder",
    patch="grpo-rollouts",
    methods=(),
    alone=(*_BATCH, "_generate_single_turn"),
    voided_by=(*PACKING.voided_by, UserCode.AROUND_GENERATE),
)

SAVINGS = (HEAD, PACKING, PADDING_IN_LOSS, PADDING, ENTROPY, IDLE_ROWS, SHARED_PASSES, REGROUPING, ROLLOUTS)
