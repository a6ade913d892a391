"""Score two batches with the same prompts in one pass, if that pays and fits. Only one has gradients."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from regraft.engine.kernels.logprobs import Request
from regraft.engine.packing.images import FIRST_IMAGE_KEY
from regraft.engine.scoring import cost_model, scorer
from regraft.engine.scoring.batch import Batch, Scores, stack
from regraft.engine.scoring.job import Job
from regraft.engine.scoring.plan import Plan


@dataclass(frozen=True)
class Ahead:
    """The scores of a batch that has not been asked for yet."""

    batch: Batch
    scores: Scores

    def answers(self, batch: Batch, request: Request) -> bool:
        mine, theirs = self.batch.prefix_keys, batch.prefix_keys
        if mine and theirs:
            same_media = mine.pixels is theirs.pixels and mine.kind == theirs.kind
        else:
            same_media = not (mine or batch.media)
        return (
            same_media
            and not (torch.is_grad_enabled() or batch.aux_loss)
            and request.extras <= self.scores.values.keys()
            and np.array_equal(batch.keys, self.batch.keys)
            and all(map(np.array_equal, batch.host, self.batch.host))
        )


def score(job: Job, later: Batch) -> tuple[Scores, Ahead] | None:
    """None if they should have a pass each. `later` has no media: its rows show those of the job's batch."""
    model, plan, batch, request = job
    if not _may_join(plan, batch, later) or (keyed := _with_images_of(batch, later)) is None:
        return None
    both = stack([batch, keyed], batch.stock_size)
    if scorer.obstacle(plan, both) or not _is_better(job, both, keyed):
        return None
    scores = scorer.score(model, plan, both, replace(request, stock_scored=int(batch.host.predicts.sum())))
    rows, values = len(batch.input_ids), {name: value.detach() for name, value in scores.values.items()}
    rest = replace(scores, values=values, slots=scores.slots[rows:, : later.width], tokens=0)
    return replace(scores, slots=scores.slots[:rows, : batch.width]), Ahead(keyed, rest)


def _may_join(plan: Plan, batch: Batch, later: Batch) -> bool:
    # A sharded model's ranks would have to agree, and a recurrent layer would hold twice stock's rows.
    if plan.tier != "packed" or plan.is_sharded or plan.recurrent_layers or plan.info.has_layerdrop:
        return False
    # An expert that only the later rows reach would get zeros, where the optimizer expects no gradient.
    if batch.aux_loss or (plan.info.has_experts and torch.is_grad_enabled()):
        return False
    return (
        plan.counts_padding(batch.width) == plan.counts_padding(later.width)
        and not plan.info.has_dynamic_rope
    )


def _with_images_of(batch: Batch, other: Batch) -> Batch | None:
    """The other batch, as if each row had the images of this one's. None if it cannot have."""
    if batch.prefix_keys is None:
        return other
    keys, in_image = other.host.input_ids.copy(), batch.keys >= FIRST_IMAGE_KEY
    wanted = keys == batch.prefix_keys.image_token
    if not np.array_equal(wanted.sum(1), in_image.sum(1)):
        return None
    keys[wanted] = batch.keys[in_image]
    return replace(other, prefix_keys=replace(batch.prefix_keys, table=keys)).with_host(other.host)


def _is_better(job: Job, both: Batch, later: Batch) -> bool:
    joint = cost_model.JointPass(
        padded=both.stock_size,
        tokens=len(scorer.layout_of(job.plan, both, np.asarray(both.host.predicts.any(1))).tokens),
        scored=int(both.host.predicts.sum()),
        added=int(later.host.predicts.sum()),
        with_gradients=torch.is_grad_enabled(),
        trims=job.plan.trims_last_layer,
        fused=job.plan.fusion.kinds,
    )
    return cost_model.of(job.model).joins(both.input_ids.device, joint)
