"""What DPO's optimizations assume. TRL hands on only sums over completions, so no override can void them."""

from regraft.trainers.shared.optimizations import scoring

HEAD, PACKING = scoring("dpo", ("compute_loss", "prediction_step", "compute_ref_log_probs"))
