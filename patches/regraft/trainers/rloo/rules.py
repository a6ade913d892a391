"""RLOO: packed scoring, regrouping and faster rollouts, as for GRPO."""

from regraft.trainers.online.rules import LOG_PROBS, Rules
from regraft.trainers.shared.rules import reader

_TRAINER = "trl.trainer.rloo_trainer.RLOOTrainer"
_ALL = ">=1.0.0"
_rules = Rules("rloo", _TRAINER)

SCORING = _rules.scoring(
    _rules.logits("-1.0", LOG_PROBS, ">=1.0.0,<1.15.0", "model(**$inputs)", "compute_entropy, **$inputs"),
    reader("rloo-log-probs-1.0", f"{_TRAINER}.{LOG_PROBS}", ">=1.0.0,<1.15.0", "log_probs"),
    reader("rloo-entropy-1.0", f"{_TRAINER}.{LOG_PROBS}", ">=1.0.0,<1.14.0", "entropy"),
    reader("rloo-entropy-1.14", f"{_TRAINER}.{LOG_PROBS}", "==1.14.*", "both"),
    _rules.fused(),
    _rules.rows_per_pass("", LOG_PROBS, _ALL),
    _rules.for_loss("", LOG_PROBS, _ALL),
)

PATCHES = (
    SCORING,
    _rules.regrouping(_ALL),
    _rules.rollouts(_rules.generation("", "_generate_single_turn", _ALL)),
    _rules.reward_models(_rules.reward_call("", "_calculate_rewards", _ALL)),
)
