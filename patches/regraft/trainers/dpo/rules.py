"""DPO: packed scoring, with one prompt for the chosen and the rejected completion."""

from regraft.rewriting import Patch, Rule
from regraft.trainers.shared.rules import fused_call, liger_notices, model_call, reader

_TRAINER = "trl.trainer.dpo_trainer.DPOTrainer"
_CONCATENATED = f"{_TRAINER}.concatenated_forward"
_LOSS = f"{_TRAINER}._compute_loss"
_PRECOMPUTE = f"{_TRAINER}.compute_ref_log_probs"
_SPLIT_OFF = f"{_TRAINER}._compute_ref_log_probs"
_METRICS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs", "aux_loss")
# The method's own mask if it has made one by then, for it may have truncated the batch's.
_MASK = 'locals().get("completion_mask", inputs["completion_mask"])'


def _reference(name: str, target: str, version_range: str) -> Rule:
    hook = f"dpo.reference(self, $model, {_MASK}, **$inputs)"
    return model_call(name, target, version_range, "$model(**$inputs)", hook, hits=None)


def _fused_reference(name: str, target: str) -> Rule:
    return fused_call(name, target, "$model", "dpo.fused_reference(self, $model, $*inputs)")


SCORING = Patch(
    name="dpo",
    why="Drops padding, computes a pair's prompt once, and never builds the full logits.",
    trainers=("dpo",),
    rules=(
        model_call(
            "dpo-model-0.18",
            _CONCATENATED,
            "<0.29.0",
            "model(input_ids, **model_kwargs)",
            "dpo.concatenated(self, model, loss_mask, input_ids, **model_kwargs)",
        ),
        Rule(
            name="dpo-encoder-decoder-0.18",
            target=_CONCATENATED,
            version_range="<0.29.0",
            anchor="model(input_ids=prompt_input_ids, $*rest)",
            replacement="_regraft.dpo.encoder_decoder(model)(input_ids=prompt_input_ids, $*rest)",
            why="This call stays TRL's, which the user should know.",
        ),
        reader("dpo-log-probs-0.18", _CONCATENATED, "<0.29.0", "log_probs"),
        model_call(
            "dpo-policy-0.29",
            _LOSS,
            ">=0.29.0,<1.15.0",
            "model(**model_kwargs)",
            f"dpo.policy(self, model, {_MASK}, return_outputs, **model_kwargs)",
        ),
        _reference("dpo-reference-0.29", _LOSS, ">=0.29.0,<1.15.0"),
        reader("dpo-log-probs-0.29", _LOSS, ">=0.29.0,<1.15.0", "log_probs"),
        reader("dpo-entropy-0.29", _LOSS, ">=0.29.0,<1.14.0", "entropy"),
        _reference("dpo-precompute-0.29", _PRECOMPUTE, ">=0.29.0,<1.14.0"),
        reader("dpo-precomputed-0.29", _PRECOMPUTE, ">=0.29.0,<1.14.0", "log_probs"),
        reader("dpo-entropy-1.14", _LOSS, "==1.14.*", "both"),
        _reference("dpo-precompute-1.14", _SPLIT_OFF, "==1.14.*"),
        reader("dpo-precomputed-1.14", _SPLIT_OFF, "==1.14.*", "log_probs"),
        fused_call("dpo-policy", _LOSS, "model", "dpo.fused_policy(self, model, $*inputs)", *_METRICS),
        _fused_reference("dpo-reference", _LOSS),
        _fused_reference("dpo-precompute", _PRECOMPUTE),
        *liger_notices("dpo", _TRAINER),
    ),
)

PATCHES = (SCORING,)
