"""What SFT's savings assume."""

from regraft.trainers.shared.savings import scoring
from regraft.trainers.spec import Saving
from regraft.upstream.releases import SFT_LOSS_IS_THE_MODELS

_CALLERS = ("compute_loss", "prediction_step")
_LOSS = (*_CALLERS, ".dft_loss", "_patch_chunked_ce_lm_head()")

HEAD, PACKING = scoring("sft", _LOSS)

EVALUATION = Saving(
    name="evaluating without logits",  # TRL's own step asks for the outputs, and then drops them
    patch="sft",
    methods=_LOSS,
    overrides=_CALLERS,
    window=SFT_LOSS_IS_THE_MODELS,
)
