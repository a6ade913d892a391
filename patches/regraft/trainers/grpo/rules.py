"""GRPO: packed scoring, regrouping and faster rollouts."""

from regraft.rewriting import Rule
from regraft.trainers.online.rules import LOG_PROBS, Rules
from regraft.trainers.shared.rules import liger_notices, reader

_TRAINER = "trl.trainer.grpo_trainer.GRPOTrainer"
_FIRST, _SPLIT_OFF = "_get_per_token_logps", "_full_logits_logps"
_CALL = "model(**$inputs)", "compute_entropy, **$inputs"
_rules = Rules("grpo", _TRAINER)

SCORING = _rules.scoring(
    _rules.logits("-0.18", _FIRST, "<0.20.0", "model($*inputs)", "False, $*inputs"),
    reader("grpo-log-probs-0.18", f"{_TRAINER}.{_FIRST}", "<0.20.0", "log_probs"),
    _rules.rows_per_pass("-0.18", _FIRST, "<0.20.0"),
    _rules.for_loss("-0.18", _FIRST, "<0.20.0"),
    _rules.logits("-0.20", LOG_PROBS, ">=0.20.0,<1.14.0", *_CALL),
    reader("grpo-log-probs-0.20", f"{_TRAINER}.{LOG_PROBS}", ">=0.20.0,<1.14.0", "log_probs"),
    reader("grpo-entropy-0.20", f"{_TRAINER}.{LOG_PROBS}", ">=0.20.0,<1.14.0", "entropy"),
    _rules.rows_per_pass("-0.20", LOG_PROBS, ">=0.20.0,<1.17.0,!=1.14.*"),
    _rules.for_loss("", LOG_PROBS, ">=0.20.0"),
    _rules.logits("-1.14", _SPLIT_OFF, "==1.14.*", *_CALL),
    reader("grpo-log-probs-1.14", f"{_TRAINER}.{_SPLIT_OFF}", "==1.14.*", "log_probs"),
    reader("grpo-entropy-1.14", f"{_TRAINER}.{_SPLIT_OFF}", "==1.14.*", "both"),
    _rules.rows_per_pass("-1.14", _SPLIT_OFF, "==1.14.*"),
    _rules.fused(),
    _rules.rows_per_pass("", LOG_PROBS, ">=1.17.0", support="sampling_mask"),
    *liger_notices("grpo", _TRAINER),
)

ROLLOUTS = _rules.rollouts(
    _rules.generation("-0.18", "_generate_and_score_completions", "<0.24.0"),
    _rules.generation("", "_generate_single_turn", ">=0.24.0"),
    Rule(
        name="grpo-episode",
        target=f"{_TRAINER}._generate_and_score_completions",
        version_range=">=0.26.0",
        anchor="self._generate($*_)",
        replacement="_regraft.online.episode(self, lambda: $MATCH)",
        why="Tool turns keep their KV cache, which must be freed before the episode is scored.",
    ),
)

REWARD_MODELS = _rules.reward_models(
    _rules.reward_call("-0.18", "_generate_and_score_completions", "<0.19.0"),
    _rules.reward_call("", "_calculate_rewards", ">=0.19.0"),
)

PATCHES = (SCORING, _rules.regrouping(">=0.18.2"), ROLLOUTS, REWARD_MODELS)
