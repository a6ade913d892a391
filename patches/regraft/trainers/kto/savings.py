"""What KTO's savings assume."""

from regraft.trainers.shared.savings import scoring
from regraft.trainers.spec import Saving

_LOSS = ("compute_loss", "prediction_step", "compute_reference_log_probs", "compute_ref_log_probs")

HEAD, PACKING = scoring("kto", _LOSS)

LENDING = Saving(
    name="lending prompts to the KL rows",  # which also puts their pass last
    patch="kto",
    methods=_LOSS,
    overrides=("_compute_kl_logps",),
    voided_by=PACKING.voided_by,
)
