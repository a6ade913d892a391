"""The factors that controls put on TRL's per-token loss. Its formula and its reduction stay TRL's."""

import math

import torch
from torch import Tensor

from regraft.features.controls import rows
from regraft.upstream import losses
from regraft.upstream.trainers import Inputs

WEIGHT = "regraft_weight"  # per row: 0 if skipped, else all rows over kept rows
SAMPLER = "sampling_per_token_logps"


def skip_rows(batch: Inputs, kept: Tensor, kept_share: float) -> None:
    """Mask the other rows. `kept_share` is over the generation batch of all ranks."""
    batch["completion_mask"] = batch["completion_mask"] * kept[:, None]
    batch["advantages"] = batch["advantages"] * kept
    batch[rows.TOKENS] = batch[rows.TOKENS] * kept
    batch[WEIGHT] = kept / (kept_share or 1.0)
    if batch.get("old_per_token_logps") is not None:  # so that no ratio in a masked row can overflow
        batch["old_per_token_logps"] = batch["old_per_token_logps"] * kept[:, None]


def without_masked_kl(batch: Inputs, reference_logps: Tensor, logps: Tensor) -> Tensor:
    """Tokens that were masked or padded after the reference scored them could overflow the KL, to NaN."""
    return reference_logps.where(batch["completion_mask"].bool(), logps.detach().to(reference_logps.dtype))


def without_skipped_rows(loss_type: str, batch: Inputs, per_token_loss: Tensor) -> Tensor:
    """Take skipped rows out of those denominators that count them although they are masked."""
    denominator = losses.GRPO_DENOMINATORS.get(loss_type)
    if denominator == "rows":
        return per_token_loss * batch[WEIGHT][:, None]
    if denominator == "own tokens":  # a mean of micro-batch means, each of which now counts by its kept rows
        return per_token_loss * batch[WEIGHT].mean()
    return per_token_loss


def truncated_ratio(batch: Inputs, old_logps: Tensor, threshold: float) -> Tensor:
    """Trainer over sampler probability, [rows, tokens]. One where the sampler gave no log-prob."""
    if batch.get(SAMPLER) is None:
        raise ValueError(
            "tis_threshold needs the sampler's log-probs, and the rollout returned none. "
            "Return them from rollout_func as logprobs, or turn tis_threshold off."
        )
    gap = (old_logps.detach() - batch[SAMPLER]).nan_to_num(0.0) * rows.loss_mask(batch)
    return gap.exp().clamp(max=threshold)


def off_policy_mask(batch: Inputs, logps: Tensor, old_logps: Tensor, threshold: float) -> Tensor:
    """[rows, 1]: false where the advantage is negative and the policy has moved away from the sampler."""
    mask = rows.loss_mask(batch)
    drift = (batch.get(SAMPLER, old_logps) - logps).detach().nan_to_num(0.0)
    mean_drift = (drift * mask).sum(1) / mask.sum(1).clamp(min=1)
    return torch.logical_or(batch["advantages"] >= 0, mean_drift <= threshold)[:, None]


def drop_empty_means(metrics: dict[str, list[float]]) -> None:
    """A micro-batch of skipped rows has no tokens, and older releases log its means as 0/0."""
    for name in [name for name in metrics if name == "kl" or name.startswith("clip_ratio")]:
        metrics[name] = [value for value in metrics[name] if not math.isnan(value)]
        if not metrics[name]:
            del metrics[name]
