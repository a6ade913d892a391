"""RLOO: packed scoring, regrouping and faster rollouts, as for GRPO."""

from regraft.rewriting import ENTRY, Rule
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
    Rule(
        name="rloo-sampled",
        target=f"{_TRAINER}._generate_and_score_completions",
        version_range=_ALL,
        anchor=ENTRY,
        replacement="_regraft.rloo.note_sampling(self)",
        why="The batch is on policy until the next optimizer step.",
    ),
    Rule(
        name="rloo-old-log-probs",
        target=f"{_TRAINER}._compute_loss",
        version_range=_ALL,
        anchor='inputs["old_logps"]',
        replacement="_regraft.rloo.old_log_probs(self, $MATCH, logps)",
        why="Two packed passes round differently, and the ratio is of whole completions.",
    ),
)

PATCHES = (
    SCORING,
    _rules.regrouping(_ALL),
    _rules.rollouts(_rules.generation("", "_generate_single_turn", _ALL)),
    _rules.reward_models(_rules.reward_call("", "_calculate_rewards", _ALL)),
)
