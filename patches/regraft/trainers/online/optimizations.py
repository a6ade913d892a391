"""What the optimizations of a trainer that samples assume."""

from typing import NamedTuple

from regraft.trainers.shared.optimizations import (
    AROUND_LOSS,
    LOOP,
    ORDER,
    SEES_MICRO_BATCHES,
    TRLS_HEAD,
    deferring,
    scoring,
)
from regraft.trainers.spec import Optimization, UserCode
from regraft.upstream.releases import FUSED_HEAD, SCORES_PADDING
from regraft.upstream.sources import HOOKS

_LOG_PROBS = ("_get_per_token_logps", "_get_per_token_logps_and_entropies")
_LOSS = ("compute_loss", "_compute_loss", *_LOG_PROBS)
_STEP = (*AROUND_LOSS, *_LOSS)
_BATCH = ("_generate_and_score_completions",)  # makes the batch, and reads the old policy's log-probs
_READERS = tuple(f"{name}()" for name in _LOG_PROBS)  # a new caller might read padding


class OnlineOptimizations(NamedTuple):
    padding_in_loss: Optimization
    padding: Optimization
    entropy: Optimization
    zero_advantage_rows: Optimization
    regrouping: Optimization
    rollouts: Optimization
    reward_models: Optimization


def of(patch: str) -> tuple[Optimization, Optimization, Optimization, Optimization, OnlineOptimizations]:
    """The tiled head, packing, shared passes, spare memory and the rest, for the trainer of this name."""
    head, packing = scoring(patch, _LOSS, _BATCH)
    others = OnlineOptimizations(
        padding_in_loss=Optimization(
            name="dropping padding in TRL's loss",
            patch=patch,
            methods=_LOSS,
            overrides=(*_LOG_PROBS, "get_high_entropy_mask", "get_off_policy_mask"),
            version_range=SCORES_PADDING,
        ),
        padding=Optimization(
            name="dropping padding outside TRL's loss",
            patch=patch,
            methods=_LOSS,
            alone=(*_BATCH, *_READERS),
            overrides=(*_STEP, *_BATCH),
            version_range=SCORES_PADDING,
        ),
        entropy=Optimization(
            name="leaving out entropy's gradient",
            patch=patch,
            methods=_LOSS,
            overrides=_LOSS,
            version_range=FUSED_HEAD,
        ),
        zero_advantage_rows=Optimization(
            name="skipping rows with no advantage",
            patch=patch,
            methods=_LOSS,
            overrides=_LOSS,
            events=("rows without a backward pass",),
        ),
        regrouping=Optimization(
            name="regrouping",
            patch=f"{patch}-regroup",
            methods=(*_STEP, *ORDER, *LOOP, TRLS_HEAD),  # which must score each row by itself
            alone=(*_BATCH, HOOKS),
            overrides=_STEP,
            voided_by=SEES_MICRO_BATCHES,
            events=("regrouped",),
        ),
        rollouts=Optimization(
            name="the faster decoder",
            patch=f"{patch}-rollouts",
            methods=(),
            alone=(*_BATCH, "_generate_single_turn", HOOKS),
            voided_by=(UserCode.AT_HEAD, UserCode.IN_LAYERS, UserCode.AROUND_GENERATE),
            events=("packed",),
        ),
        reward_models=Optimization(
            name="packing for a reward model",
            patch=f"{patch}-reward-models",
            methods=(),
            alone=(*_BATCH, "_calculate_rewards", HOOKS),
            voided_by=(UserCode.AT_HEAD, UserCode.IN_LAYERS),
            events=("packed",),
            of_reward_models=True,
        ),
    )
    return head, packing, *deferring(patch, _LOSS, _BATCH), others
