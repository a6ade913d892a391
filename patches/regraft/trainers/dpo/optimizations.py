"""What DPO's optimizations assume. TRL hands on only sums over completions, so packing bears any override."""

from regraft.trainers.shared.optimizations import deferring, scoring

HEAD, PACKING = scoring("dpo", ("compute_loss", "prediction_step", "compute_ref_log_probs"))
SHARED_PASSES, SPARE_MEMORY = deferring("dpo")
