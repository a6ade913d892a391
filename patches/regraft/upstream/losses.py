"""The loss types whose code has been read. Of any other, nothing is assumed."""

from typing import Literal

from regraft.upstream import releases

# What each of GRPO's divides by. The batch's tokens are `num_items_in_batch`.
GRPO_DENOMINATORS: dict[str, Literal["rows", "batch's tokens", "own tokens"]] = {
    "grpo": "rows",
    "dr_grpo": "rows",
    "sapo": "rows",
    "luspo": "rows",
    "dapo": "batch's tokens",
    "cispo": "batch's tokens",
    "vespo": "batch's tokens",
    "bnpo": "own tokens",
}

# The rest are those that read nothing at padding.
DPO = frozenset(
    {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"}
    | {"aot", "aot_pair", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo"}
)
KTO = frozenset({"kto", "apo_zero_unpaired"})
SFT = frozenset({"nll", "chunked_nll", "dft"})
SFT_DFT = "trl.trainer.sft_trainer.dft_loss"  # which older releases pass as the `compute_loss_func`


def grpo() -> frozenset[str]:
    types = frozenset(GRPO_DENOMINATORS)
    return types if releases.has(releases.LUSPO_IGNORES_PADDING) else types - {"luspo"}


def unknown(chosen: str | list[str], known: frozenset[str]) -> str | None:
    """A loss that we have not read could use values at positions that are no longer computed."""
    others = sorted(set([chosen] if isinstance(chosen, str) else chosen) - known)
    return f"loss type {others[0]!r} is not known to ignore padding on this release" if others else None
