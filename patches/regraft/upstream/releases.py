"""What differs between TRL's releases, beyond the rules' anchors and the views' attributes.

Each fact is the version range of the releases of which it is true.
"""

from functools import cache
from importlib import metadata
from typing import TypeVar

from regraft.core import caps
from regraft.upstream import views

Value = TypeVar("Value")

# Scoring
FUSED_HEAD = ">=1.15.0"  # TRL has its own, so its trainers see no logits, and entropy always has a gradient
SCORES_PADDING = "<1.15.0"  # that head gives zeros there
FUSED_HEAD_ON_CPU = ">=1.16.0"
LIGER_SWITCHES = {"use_liger_loss": "<0.25.0", "use_liger_kernel": ">=0.25.0,<1.15.0"}  # of the Liger loss

# SFT's loss
SFT_LOSS_IS_THE_MODELS = "<1.15.0"  # later, the trainer works it out from log-probs
SFT_ENTROPY_OF_ALL_TOKENS = "<1.3.0"  # later, only of those before a label

# GRPO's loss
LOSS_RUNS_REFERENCE = "<0.19.0"  # later, the batch holds its log-probs
LOSS_NEEDS_OLD_LOGPS_KEY = "<0.20.0"  # even if the value is None
BATCH_COUNTS_TOKENS = ">=0.22.0"  # in `num_items_in_batch`
TRIMS_MICRO_BATCHES = ">=1.20.0"  # each to its own longest completion, in RLOO too
LUSPO_IGNORES_PADDING = ">=1.10.0"

# Images in the trainers that sample
BATCH_HOLDS_RAW_IMAGES = ">=1.21.0"  # and each pass runs the processor. Before, the batch holds its tensors

# GRPO's sampler
KEEPS_VLLM_LOGPS = ">=0.23.0"  # and can truncate their ratio
UNTEMPERED_VLLM_LOGPS = "==0.23.*"
SLEEP_DISCARDS_WEIGHTS = ">=0.25.0"  # before, vLLM sleeps at level 1, which keeps them
ROLLOUT_FUNC_WITHOUT_VLLM = ">=0.29.1"

# Of vLLM. Sleep clears only the engine's half of the cache: a repeated image becomes a hash that nobody holds
VLLM_SLEEP_SPLITS_CACHE = ">=0.17.0,<0.22.0"


@cache
def installed() -> str:
    """From the metadata, since 0.22.0 calls its own version "unknown"."""
    return metadata.version("trl")


def has(fact: str) -> bool:
    return caps.within(installed(), fact)


def read(owner: object, view: type, name: str, otherwise: Value) -> Value:
    """An attribute that only some releases have. Unlike a default of `getattr`, it hides no rename."""
    return getattr(owner, name) if has(views.version_range(view, name)) else otherwise


def liger_switch(args: object) -> str | None:
    """The option that sends the loss down TRL's chunked path, if it is on."""
    on = (
        name
        for name, version_range in LIGER_SWITCHES.items()
        if has(version_range) and getattr(args, name, False)
    )
    return next(on, None)
