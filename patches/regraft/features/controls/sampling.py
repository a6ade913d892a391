"""One step's fresh groups: TRL's own rollouts and rewards, with deferred prompts and refills.

A group can straddle ranks, so every rank holds all groups and makes the same choices.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from accelerate.utils import gather_object
from torch import Tensor

from regraft.controls.options import Controls
from regraft.features.controls import advantages, rows
from regraft.features.controls.prompts import DeferredPrompts, Example, FreshPrompts
from regraft.features.controls.rows import Rollout
from regraft.upstream.trainers import GRPOTrainer, Inputs

MOST_REFILLS = 5  # rounds in one step


@dataclass
class Rewarded:
    """What TRL's generation method knew and does not return."""

    signal: Tensor  # [groups of all ranks, generations]
    tokens: list[int] | None  # of this rank's rows, where TRL counts masked completions too


class Group(TypedDict):
    rows: list[Rollout]
    signal: Tensor  # [generations]


def is_uniform(group: Group) -> bool:
    return bool(advantages.is_uniform(group["signal"]))


def is_informative(group: Group) -> bool:
    """Rewards differ, and some row that they favour or disfavour is not masked out."""
    return not is_uniform(group) and any(r["advantages"] and rows.loss_mask(r).any() for r in group["rows"])


def own_share(trainer: GRPOTrainer, everyones: Any) -> Any:
    size, rank = len(everyones) // trainer.accelerator.num_processes, trainer.accelerator.process_index
    return everyones[rank * size : (rank + 1) * size]


def log(trainer: GRPOTrainer, name: str, value: float) -> None:
    trainer._metrics["train" if trainer.model.training else "eval"][f"controls/{name}"].append(float(value))


def roll_out(trainer: GRPOTrainer, examples: list[Example]) -> tuple[Inputs, Tensor]:
    """This rank's batch as TRL makes it, and the signal of all ranks' groups."""
    batch = trainer._generate_and_score_completions(examples)
    rewarded: Rewarded | None = vars(trainer).pop("_regraft_rewarded", None)
    if rewarded is None:
        raise RuntimeError(
            f"{type(trainer).__name__} replaces TRL's _generate_and_score_completions, where the GRPO "
            "controls act. Call super() there, or turn the controls off."
        )
    counted = rows.loss_mask(batch).sum(1)
    batch[rows.TOKENS] = counted if rewarded.tokens is None else torch.tensor(rewarded.tokens).to(counted)
    return batch, rewarded.signal


class Sampler:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.load_state({})

    def state(self) -> dict[str, object]:
        return {
            "batches": self.batches,
            "drawn": self._fresh.drawn if self._fresh else self._drawn,
            "returning": self._deferred.returning,
            "postponed": list(self._deferred.postponed),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.batches: int = state.get("batches", 0)
        self._drawn: int = state.get("drawn", 0)
        self._fresh: FreshPrompts | None = None
        self._deferred = DeferredPrompts(state.get("returning", ()), state.get("postponed", ()))

    def sample(self, trainer: GRPOTrainer, examples: list[Example]) -> list[Group]:
        """As many groups as `examples`, this rank's rows of the loader's batch, stands for."""
        self.batches += 1
        scheduled = gather_object(examples)[:: trainer.num_generations]
        if self._controls.defer_rerolling:
            prompts = self._deferred.schedule(scheduled, self.batches)
            log(trainer, "rerolled_prompts", sum(returns > 0 for _, returns in prompts))
        else:
            prompts = [(example, 0) for example in scheduled]
        groups = self._sample(trainer, prompts)
        log_sampled(trainer, torch.stack([group["signal"] for group in groups]))
        if self._controls.dynamic_sampling:
            self._refill(trainer, groups, [example for example, _ in prompts])
        return groups

    def _sample(self, trainer: GRPOTrainer, prompts: list[tuple[Example, int]]) -> list[Group]:
        size = trainer.num_generations
        repeated = [example for example, _ in prompts for _ in range(size)]
        # TRL and environments edit examples in place, and these may be needed again.
        batch, signal = roll_out(trainer, [copy.deepcopy(row) for row in own_share(trainer, repeated)])
        everyones = gather_object(rows.split(batch))
        groups = [Group(rows=everyones[i * size : (i + 1) * size], signal=s) for i, s in enumerate(signal)]
        if self._controls.defer_rerolling:
            for (example, returns), group in zip(prompts, groups, strict=True):
                if is_uniform(group):
                    self._deferred.defer(example, returns, self.batches)
        return groups

    def _refill(self, trainer: GRPOTrainer, groups: list[Group], tried: list[Example]) -> None:
        self._fresh = self._fresh or FreshPrompts(trainer.train_dataset, trainer.args.seed, self._drawn)
        gaps = [index for index, group in enumerate(groups) if is_uniform(group)]
        wanted, found = len(gaps), len(groups) - len(gaps)
        ranks = trainer.accelerator.num_processes
        unit = ranks // math.gcd(ranks, trainer.num_generations)  # groups that ranks can share evenly
        if getattr(trainer, "environments", None) and not hasattr(trainer, "_environment_pool"):
            unit = len(groups)  # this release has one environment for each row, and needs all of them used
        scheduled_metrics = copy.deepcopy(trainer._metrics["train"])
        for _ in range(MOST_REFILLS):
            if not gaps:
                break
            enough = len(gaps) * len(tried) / found if found else len(groups)  # at the rate seen so far
            count = min(math.ceil(enough / unit) * unit, len(groups))
            fresh = self._fresh.draw(count, tried)
            tried = tried + fresh
            for group in filter(is_informative, self._sample(trainer, [(example, 0) for example in fresh])):
                found += 1
                if gaps:
                    groups[gaps.pop(0)] = group
        # Rewards and lengths are logged for the scheduled prompts, so that they compare between runs.
        scheduled_metrics["num_tokens"] = trainer._metrics["train"]["num_tokens"]
        trainer._metrics["train"] = scheduled_metrics
        log(trainer, "refilled_groups", wanted - len(gaps))


def log_sampled(trainer: GRPOTrainer, signal: Tensor) -> None:
    log(trainer, "uniform_groups", int(advantages.is_uniform(signal).sum()))
    log(trainer, "distinct_rewards", advantages.distinct_values(signal))
