"""What the shared code needs to know of a trainer that samples groups and rewards them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from regraft.trainers.online.optimizations import OnlineOptimizations
from regraft.trainers.spec import Optimization, TrainerSpec


@dataclass(frozen=True, kw_only=True)
class Loss:
    """How one trainer's loss is set up at this moment."""

    refusal: str | None = None  # why it needs stock's log-probs
    split_matters: str | None = None  # why the update depends on which rows share a micro-batch
    follows_advantages: bool = True  # every term that has a gradient is times the row's advantage
    clips_on_policy: bool = False  # a ratio of 1 lies outside its bounds
    rewards_entropy: bool = False
    float32_head: bool = False


@dataclass(frozen=True, kw_only=True)
class OnlineSpec(TrainerSpec):
    online: OnlineOptimizations
    loss_of: Callable[[Any], Loss] = field(repr=False)  # takes the trainer
    after_sampling: str  # an anchor: the first statement at which the padded completions and images exist
    samples: bool = True
    has_rewards: bool = True

    @property
    def optimizations(self) -> tuple[Optimization, ...]:
        return *super().optimizations, *self.online
