"""Per-token log-probs of a batch. `scorer.score` goes from batch to layout, forward, LM head and scores."""
