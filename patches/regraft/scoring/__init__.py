"""Per-token log-probabilities from a causal language model, without padding or full logits.

Knows nothing of TRL. `scorer.score` is the way in; `probe` decides how each model is run.
"""
