"""The CPU back end. A CPU is bound by arithmetic and starts an operation for almost nothing."""

import torch

from regraft.engine.cpu import attention, decoding, dropout, lm_head
from regraft.engine.device import Kernels


def kernels(device: torch.device) -> Kernels:
    """The table for a CPU that does not act as a GPU."""
    return Kernels(
        is_launch_bound=False,
        has_embedding_bag=True,
        rms_norm=decoding.rms_norm,
        dropout=dropout.in_turn,
        looped_attention=attention.Looped,
        blocked_lm_head=lm_head.statistics,
        decode_linears=decoding.linear_overrides,
        sample_live_rows=decoding.sampling_only,
    )
