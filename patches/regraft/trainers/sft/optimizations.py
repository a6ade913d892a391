"""What SFT's optimizations assume."""

from regraft.trainers.shared.optimizations import deferring, scoring
from regraft.trainers.spec import Optimization
from regraft.upstream.releases import SFT_LOSS_IS_THE_MODELS

_CALLERS = ("compute_loss", "prediction_step")
_LOSS = (*_CALLERS, ".dft_loss", "_patch_chunked_ce_lm_head()")

HEAD, PACKING = scoring("sft", _LOSS)
SHARED_PASSES, SPARE_MEMORY = deferring("sft")

EVALUATION = Optimization(
    name="evaluating without logits",  # TRL's own step asks for the outputs, and then drops them
    patch="sft",
    methods=_LOSS,
    overrides=_CALLERS,
    version_range=SFT_LOSS_IS_THE_MODELS,
)
