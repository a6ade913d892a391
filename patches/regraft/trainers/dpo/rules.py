"""DPO: packed scoring, with one prompt for the chosen and the rejected completion."""

from regraft.rewriting import Patch, Rule
from regraft.trainers.shared.rules import fused_call, liger_notices, model_call, reader

_TRAINER = "trl.trainer.dpo_trainer.DPOTrainer"
_CONCATENATED = f"{_TRAINER}.concatenated_forward"
_LOSS = f"{_TRAINER}._compute_loss"
_PRECOMPUTE = f"{_TRAINER}.compute_ref_log_probs"
_SPLIT_OFF = f"{_TRAINER}._compute_ref_log_probs"
_METRICS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs", "aux_loss")
# At first the method truncates the mask itself; from 1.1.0 it names it only after the model call.
_LOCAL, _IN_BATCH = "completion_mask", 'inputs["completion_mask"]'


def _policy(name: str, version_range: str, mask: str) -> Rule:
    hook = f"dpo.policy(self, model, {mask}, return_outputs, **model_kwargs)"
    return model_call(name, _LOSS, version_range, "model(**model_kwargs)", hook)


def _reference(name: str, target: str, version_range: str, hits: int, mask: str = _IN_BATCH) -> Rule:
    hook = f"dpo.reference(self, $model, {mask}, **$inputs)"
    return model_call(name, target, version_range, "$model(**$inputs)", hook, hits)


def _fused_reference(name: str, target: str, hits: int) -> Rule:
    return fused_call(name, target, "$model", "dpo.fused_reference(self, $model, $*inputs)", hits=hits)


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
        _policy("dpo-policy-0.29", ">=0.29.0,<1.1.0", _LOCAL),
        _policy("dpo-policy-1.1", ">=1.1.0,<1.15.0", _IN_BATCH),
        _reference("dpo-reference-0.29", _LOSS, ">=0.29.0,<1.1.0", hits=2, mask=_LOCAL),
        _reference("dpo-reference-1.1", _LOSS, ">=1.1.0,<1.15.0", hits=2),
        reader("dpo-log-probs-0.29", _LOSS, ">=0.29.0,<1.14.0", "log_probs", hits=2),
        reader("dpo-entropy-0.29", _LOSS, ">=0.29.0,<1.14.0", "entropy"),
        _reference("dpo-precompute-0.29", _PRECOMPUTE, ">=0.29.0,<1.1.0", hits=2, mask=_LOCAL),
        _reference("dpo-precompute-1.1", _PRECOMPUTE, "==1.1.*", hits=2),
        _reference("dpo-precompute-1.2", _PRECOMPUTE, ">=1.2.0,<1.9.0", hits=3),
        _reference("dpo-precompute-1.9", _PRECOMPUTE, ">=1.9.0,<1.14.0", hits=2),
        reader("dpo-precomputed-0.29", _PRECOMPUTE, ">=0.29.0,<1.14.0", "log_probs"),
        reader("dpo-log-probs-1.14", _LOSS, "==1.14.*", "log_probs"),
        reader("dpo-entropy-1.14", _LOSS, "==1.14.*", "both"),
        _reference("dpo-precompute-1.14", _SPLIT_OFF, "==1.14.*", hits=1),
        reader("dpo-precomputed-1.14", _SPLIT_OFF, "==1.14.*", "log_probs"),
        fused_call("dpo-policy", _LOSS, "model", "dpo.fused_policy(self, model, $*inputs)", *_METRICS),
        _fused_reference("dpo-reference", _LOSS, hits=2),
        _fused_reference("dpo-precompute", _PRECOMPUTE, hits=1),
        *liger_notices("dpo", _TRAINER),
    ),
)

PATCHES = (SCORING,)
