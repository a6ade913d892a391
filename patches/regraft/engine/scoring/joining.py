"""Score two batches with the same prompts in one pass, if that pays and fits. Only one has gradients."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from regraft.engine.head.softmax import Request
from regraft.engine.scoring import costs, scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.plan import Plan


@dataclass(frozen=True)
class Ahead:
    """The scores of a batch that has not been asked for yet."""

    batch: Batch
    scores: Scores

    def answers(self, batch: Batch, request: Request) -> bool:
        mine, theirs = self.batch.spelling, batch.spelling
        if mine and theirs:
            same_media = mine.source is theirs.source and mine.kind == theirs.kind
        else:
            same_media = not (mine or batch.media)
        return (
            same_media
            and not (torch.is_grad_enabled() or batch.aux_loss)
            and request.extras <= self.scores.values.keys()
            and np.array_equal(batch.letters, self.batch.letters)
            and all(map(np.array_equal, batch.on_host, self.batch.on_host))
        )


def score(
    model: nn.Module, plan: Plan, batch: Batch, later: Batch, request: Request
) -> tuple[Scores, Ahead] | None:
    """None if they should have a pass each. `later` has no media: its rows show those of `batch`."""
    if not _may_join(plan, batch, later) or (spelt := batch.lending_pictures_to(later)) is None:
        return None
    both = batch.above(spelt)
    if scorer.obstacle(plan, both) or not _is_better(model, plan, both, spelt):
        return None
    scores = scorer.score(model, plan, both, replace(request, stock_scored=int(batch.on_host[2].sum())))
    rows, width = batch.input_ids.shape
    values = {name: value.detach() for name, value in scores.values.items()}
    rest = replace(scores, values=values, slots=scores.slots[rows:, : later.input_ids.shape[1]], tokens=0)
    return replace(scores, slots=scores.slots[:rows, :width]), Ahead(spelt, rest)


def _may_join(plan: Plan, batch: Batch, later: Batch) -> bool:
    # A sharded model's ranks would have to agree, and a mixer would hold twice stock's rows.
    if plan.tier != "packed" or plan.sharded or plan.mixers or plan.traits.draws_per_pass:
        return False
    # An expert that only the later rows reach would get zeros, where the optimizer expects no gradient.
    if batch.aux_loss or (plan.traits.has_experts and torch.is_grad_enabled()):
        return False
    first, second = (plan.counts_padding(one.input_ids.shape[1]) for one in (batch, later))
    return first == second and not plan.traits.rope_follows_length


def _is_better(model: nn.Module, plan: Plan, both: Batch, later: Batch) -> bool:
    joint = costs.JointPass(
        padded=both.stock_size,
        tokens=scorer.packed_tokens(plan, both),
        scored=int(both.on_host[2].sum()),
        added=int(later.on_host[2].sum()),
        with_gradients=torch.is_grad_enabled(),
        trims=plan.trims_last_layer,
        fused=plan.fusion.kinds,
    )
    return costs.of(model).joins(both.input_ids.device, joint)
