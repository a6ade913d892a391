"""GRPO: packed scoring, regrouping and faster rollouts."""

from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers.shared.rules import fused_call, liger_notices, model_call, reader

_TRAINER = "trl.trainer.grpo_trainer.GRPOTrainer"
_FIRST = f"{_TRAINER}._get_per_token_logps"
_LOG_PROBS = f"{_TRAINER}._get_per_token_logps_and_entropies"
_SPLIT_OFF = f"{_TRAINER}._full_logits_logps"


def _scoring(name: str, target: str, window: str, anchor: str, arguments: str) -> Rule:
    return model_call(name, target, window, anchor, f"grpo.logits(self, model, logits_to_keep, {arguments})")


def _rows_per_pass(name: str, target: str, window: str, support: str = "None") -> Rule:
    return Rule(
        name=name,
        target=target,
        window=window,
        anchor="batch_size or input_ids.size(0)",
        replacement="_regraft.grpo.rows_per_pass("
        f"self, model, input_ids, attention_mask, logits_to_keep, $MATCH, {support})",
        why="Small micro-batches would compute a group's prompt again for the old policy and the reference.",
    )


def _for_loss(name: str, window: str, method: str) -> Rule:
    return Rule(
        name=name,
        target=f"{_TRAINER}._compute_loss",
        window=window,
        anchor=f"self.{method}(model, $*_)",
        replacement="_regraft.grpo.for_loss(self, inputs, lambda: $MATCH)",
        why="The scorer needs the micro-batch to find rows with no advantage and prompts that recur.",
    )


def _generation(name: str, method: str, window: str) -> Rule:
    return Rule(
        name=name,
        target=f"{_TRAINER}.{method}",
        window=window,
        anchor="unwrapped_model.generate($*arguments)",
        replacement="_regraft.grpo.generate(self, unwrapped_model, $*arguments)",
        why="Prefill each prompt once, and stop computing rows that have finished.",
    )


SCORING = Patch(
    name="grpo",
    why="Drops padding, computes a group's prompt once, and never builds the full logits.",
    trainers=("grpo",),
    rules=(
        _scoring("grpo-model-0.18", _FIRST, "<0.20.0", "model($*inputs)", "False, $*inputs"),
        reader("grpo-log-probs-0.18", _FIRST, "<0.20.0", "log_probs"),
        _rows_per_pass("grpo-rows-0.18", _FIRST, "<0.20.0"),
        _for_loss("grpo-loss-0.18", "<0.20.0", "_get_per_token_logps"),
        _scoring(
            "grpo-model-0.20",
            _LOG_PROBS,
            ">=0.20.0,<1.14.0",
            "model(**$inputs)",
            "compute_entropy, **$inputs",
        ),
        reader("grpo-log-probs-0.20", _LOG_PROBS, ">=0.20.0,<1.14.0", "log_probs"),
        reader("grpo-entropy-0.20", _LOG_PROBS, ">=0.20.0,<1.8.0", "entropy"),
        reader("grpo-entropy-1.8", _LOG_PROBS, ">=1.8.0,<1.14.0", "entropy", hits=2),
        _rows_per_pass("grpo-rows-0.20", _LOG_PROBS, ">=0.20.0,<1.17.0,!=1.14.*"),
        _for_loss("grpo-loss", ">=0.20.0", "_get_per_token_logps_and_entropies"),
        _scoring("grpo-model-1.14", _SPLIT_OFF, "==1.14.*", "model(**$inputs)", "compute_entropy, **$inputs"),
        reader("grpo-log-probs-1.14", _SPLIT_OFF, "==1.14.*", "log_probs"),
        reader("grpo-entropy-1.14", _SPLIT_OFF, "==1.14.*", "both"),
        _rows_per_pass("grpo-rows-1.14", _SPLIT_OFF, "==1.14.*"),
        fused_call(
            "grpo-model",
            _LOG_PROBS,
            "model",
            "grpo.fused(self, model, compute_entropy, $*inputs)",
            "entropy",
            "aux_loss",
        ),
        _rows_per_pass("grpo-rows", _LOG_PROBS, ">=1.17.0", support="sampling_mask"),
        *liger_notices("grpo", _TRAINER),
    ),
)

REGROUP = Patch(
    name="grpo-regroup",
    why="Brings a group's rows into the same micro-batch where that leaves the update unchanged.",
    trainers=("grpo",),
    rules=(
        Rule(
            name="grpo-regroup",
            target=f"{_TRAINER}._prepare_inputs",
            window=">=0.18.2",
            anchor="split_tensor_dict($batch, self.args.steps_per_generation)",
            replacement="split_tensor_dict("
            "_regraft.grpo.regroup(self, $batch), self.args.steps_per_generation)",
            why="TRL's shuffle scatters each group over the micro-batches.",
        ),
        Rule(
            name="grpo-ungroup",
            target=f"{_TRAINER}._prepare_inputs",
            window=">=0.18.2",
            anchor=ENTRY,
            replacement="_regraft.grpo.before_micro_batch(self)",
            why="After an interruption, or once the user's code could tell, the rows go back to TRL's order.",
        ),
        Rule(
            name="grpo-restate",
            target=f"{_TRAINER}.compute_loss",
            window=">=0.18.2",
            anchor="self._compute_loss(model, inputs)",
            replacement="_regraft.grpo.logged_as_stock(self, inputs, lambda inputs: $MATCH)",
            why="Off policy, the logged clip ratios depend on which rows share a micro-batch.",
        ),
    ),
)

ROLLOUTS = Patch(
    name="grpo-rollouts",
    why="Samples the same completions with less work.",
    trainers=("grpo",),
    rules=(
        _generation("grpo-generate-0.18", "_generate_and_score_completions", "<0.24.0"),
        _generation("grpo-generate", "_generate_single_turn", ">=0.24.0"),
    ),
)

PATCHES = (SCORING, REGROUP, ROLLOUTS)
