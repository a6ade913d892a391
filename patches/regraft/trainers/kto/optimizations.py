"""What KTO's optimizations assume."""

from regraft.trainers.shared.optimizations import deferring, scoring
from regraft.trainers.spec import Optimization

_LOSS = ("compute_loss", "prediction_step", "compute_reference_log_probs", "compute_ref_log_probs")

HEAD, PACKING = scoring("kto", _LOSS)
SHARED_PASSES, SPARE_MEMORY = deferring("kto")

PREFIX_REUSE = Optimization(
    name="reusing the prompts' KV cache for the KL rows",  # which also puts their pass last
    patch="kto",
    methods=_LOSS,
    overrides=("_compute_kl_logps",),
    voided_by=PACKING.voided_by,
)
