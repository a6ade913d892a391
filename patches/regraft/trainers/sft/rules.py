"""SFT: packed scoring of the labelled tokens, with each shared beginning computed once."""

from regraft.rewriting import Patch, Rule
from regraft.trainers.shared.rules import fused_call, reader

_MODULE = "trl.trainer.sft_trainer"
_LOSS = f"{_MODULE}.SFTTrainer.compute_loss"
_FIRST = ">=1.0.0,<1.15.0"
_READ = ("label_mask", "entropy", "is_top1", "aux_loss")

SCORING = Patch(
    name="sft",
    why="Drops padding, computes a shared beginning once, and projects only labelled tokens.",
    trainers=("sft",),
    rules=(
        Rule(
            name="sft-model-1.0",
            target=_LOSS,
            version_range=_FIRST,
            anchor="super().compute_loss(model, inputs, $*rest)",
            replacement="_regraft.sft.inherited_loss("
            "self, super().compute_loss, model, inputs, return_outputs, prediction_loss_only, $*rest)",
            why="transformers' own method makes the call, so it is given a proxy for the model.",
        ),
        reader("sft-entropy-1.0", _LOSS, _FIRST, "entropy"),
        reader("sft-dft-1.0", f"{_MODULE}.dft_loss", _FIRST, "labelled_log_probs"),
        fused_call("sft-model", _LOSS, "model", "sft.fused(self, model, $*inputs)", *_READ),
    ),
)

PATCHES = (SCORING,)
