"""A run's figures, from this rank's counts alone: they need no device and no other rank."""

from regraft.features.summary.ledger import Totals

TIERS = ("packed", "rows", "stock")


def calls(totals: Totals, patch: str) -> int:
    return sum(totals.of(patch)[tier] for tier in TIERS)


def metrics(totals: Totals, patch: str) -> dict[str, float]:
    """Only those that these counts define."""
    counts, found = totals.of(patch), {}
    if made := calls(totals, patch):
        padded = counts["padded tokens"]
        found["tokens_saved"] = 1 - counts["computed tokens"] / padded if padded else 0.0
        found["fast_path"] = counts["packed"] / made
    if totals.decoding_seconds > 0:
        found["decoded_tokens_per_second"] = totals.decoded_tokens / totals.decoding_seconds
    return found
