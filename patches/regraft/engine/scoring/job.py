"""All that one pass needs, for a language model or for a sequence classifier."""

from typing import NamedTuple

import torch
from torch import nn

from regraft.engine.attention.packed import PrefixCache
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model.wrappers import adapter_state, unwrap, without_ddp
from regraft.engine.scoring import classifier, scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.plan import Plan


class Job(NamedTuple):
    """The arguments of `scorer.score`."""

    model: nn.Module
    plan: Plan
    batch: Batch
    request: Request

    @property
    def role(self) -> tuple[object, ...]:
        """Equal for jobs that the same weights score in the same gradient mode."""
        return unwrap(self.model), adapter_state(without_ddp(self.model)), torch.is_grad_enabled()

    def score(self, reuse: PrefixCache | None = None) -> Scores:
        """A classifier's scores have one slot a row, and [rows, labels] values named "logits"."""
        if not isinstance(self.batch, classifier.PooledBatch):
            return scorer.score(*self, reuse=reuse)
        output, tokens = classifier.classify(self.model, self.plan, self.batch)
        slots = torch.arange(len(output.logits), device=output.logits.device)[:, None]
        return Scores({"logits": output.logits}, slots, "packed", tokens=tokens)
