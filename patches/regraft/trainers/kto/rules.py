"""KTO: packed scoring, in which the mismatched (KL) rows share their prompts with the batch's own."""

from regraft.rewriting import Patch, Rule
from regraft.trainers.shared.rules import fused_call, liger_notices, model_call, reader

# From 0.26.0 to 1.7.1 this class is a shim, and its methods are found in its base class.
_TRAINER = "trl.trainer.kto_trainer.KTOTrainer"
_FORWARD = f"{_TRAINER}.forward"
_LOSS = f"{_TRAINER}._compute_loss"
_KL = f"{_TRAINER}._compute_kl_logps"
_FIRST_PRECOMPUTE = f"{_TRAINER}.compute_reference_log_probs"
_PRECOMPUTE = f"{_TRAINER}.compute_ref_log_probs"
_SPLIT_OFF = f"{_TRAINER}._compute_ref_log_probs"
_METRICS = ("entropy", "mean_logits", "aux_loss")


def _plain(name: str, target: str, version_range: str, model: str, rows: str, inputs: str) -> Rule:
    hook = f"kto.plain(self, {model}, {rows}, {inputs})"
    return model_call(name, target, version_range, f"{model}({inputs})", hook, hits=None)


def _precompute(name: str, target: str, version_range: str, rows: str = "inputs") -> Rule:
    return _plain(name, target, version_range, "$model", rows, "$ids, attention_mask=$mask")


def _policy(name: str, target: str, version_range: str, inputs: str, return_outputs: str) -> Rule:
    hook = f"kto.policy(self, model, batch, {return_outputs}, {inputs})"
    return model_call(name, target, version_range, f"model({inputs})", hook)


def _fused_plain(name: str, target: str, rows: str) -> Rule:
    return fused_call(name, target, "$model", f"kto.fused_plain(self, $model, {rows}, $*inputs)")


def _kl_last(era: str, target: str, version_range: str) -> tuple[Rule, Rule]:
    why = "The pass with gradients must compute the prompts, so the KL rows come after it and reuse their KV."
    call = "$kl = self._compute_kl_logps(model, batch)"
    return (
        Rule(
            name=f"kto-kl-in{era}",
            target=target,
            version_range=version_range,
            anchor="completion_logps = $_",
            after=call,
            replacement="$MATCH\nif _regraft.kto.kl_is_due(self):\n"
            "    $kl = self._compute_kl_logps(_regraft.kto.after_policy(model), batch)",
            why=why,
        ),
        Rule(
            name=f"kto-kl-out{era}",
            target=target,
            version_range=version_range,
            anchor=call,
            replacement="if not _regraft.kto.kl_goes_last(self):\n    $MATCH",
            why=why,
        ),
    )


SCORING = Patch(
    name="kto",
    why="Drops padding, computes a prompt once for its own and its KL row, and never builds the full logits.",
    trainers=("kto",),
    rules=(
        _policy("kto-model-0.18", _FORWARD, "<1.6.0", 'batch["completion_input_ids"], $*rest', "False"),
        *_kl_last("-0.18", _FORWARD, "<1.6.0"),
        reader("kto-log-probs-0.18", f"{_TRAINER}.get_batch_logps", "<1.6.0", "labelled_log_probs"),
        _plain("kto-kl-0.18", _KL, "<1.15.0", "model", "batch", "**KL_model_kwargs"),
        _precompute("kto-precompute-0.18", _FIRST_PRECOMPUTE, "<1.6.0", rows="padded_batch"),
        _policy("kto-policy-1.6", _LOSS, ">=1.6.0,<1.15.0", "**model_kwargs", "return_outputs"),
        _plain("kto-reference-1.6", _LOSS, ">=1.6.0,<1.15.0", "$model", "batch", "**ref_model_kwargs"),
        *_kl_last("", _LOSS, ">=1.6.0"),
        reader("kto-log-probs-1.6", _LOSS, ">=1.6.0,<1.15.0", "log_probs"),
        reader("kto-kl-log-probs-1.6", _KL, ">=1.6.0,<1.15.0", "log_probs"),
        reader("kto-entropy-1.8", _LOSS, ">=1.8.0,<1.14.0", "entropy"),
        _precompute("kto-precompute-1.6", _PRECOMPUTE, ">=1.6.0,<1.14.0"),
        reader("kto-precomputed-1.6", _PRECOMPUTE, ">=1.6.0,<1.14.0", "log_probs"),
        reader("kto-entropy-1.14", _LOSS, "==1.14.*", "both"),
        _precompute("kto-precompute-1.14", _SPLIT_OFF, "==1.14.*"),
        reader("kto-precomputed-1.14", _SPLIT_OFF, "==1.14.*", "log_probs"),
        fused_call("kto-policy", _LOSS, "model", "kto.fused_policy(self, model, batch, $*inputs)", *_METRICS),
        _fused_plain("kto-reference", _LOSS, "batch"),
        _fused_plain("kto-kl", _KL, "batch"),
        _fused_plain("kto-precompute", _PRECOMPUTE, "inputs"),
        *liger_notices("kto", _TRAINER),
    ),
)

PATCHES = (SCORING,)
