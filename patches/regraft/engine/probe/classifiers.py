"""The probe for a sequence classifier, whose scores take the place of log-probs."""

import torch
from torch import Tensor

from regraft.engine.head.softmax import LogitTransform
from regraft.engine.probe.readings import Reader, Reading
from regraft.engine.probe.search import Search
from regraft.engine.scoring import passes, pooling
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported


class _ScoreReader(Reader):
    def transform(self) -> tuple[LogitTransform, int]:
        """The model's own head runs, so there is none to learn. Raises if the model cannot be tried."""
        model = self.language_model
        if model.base_model is model:
            raise Unsupported("the model has no backbone apart from its head")
        if pooling.padding_token(model) not in range(model.config.get_text_config().vocab_size):
            raise Unsupported("the model's config names no padding token. Set its pad_token_id")
        scores = self.own().log_probs
        if scores.min() == scores.max():
            raise Unsupported("the model starts with one score for all texts, which shows the probe nothing")
        return LogitTransform(), 0

    def own(self, draw: int = 0) -> Reading:
        return self._unpacked(self._texts(self.drawn(draw)))

    def ours(self, plan: Plan, batch: Batch | None = None) -> Reading:
        texts = self._texts(batch or self.batch)
        if plan.tier != "packed":
            return self._unpacked(texts)
        return self._measure(lambda: self._scores(pooling.classify(self.model, plan, texts)[0].logits))

    def _unpacked(self, texts: Batch) -> Reading:
        inputs = {"input_ids": texts.input_ids, "attention_mask": texts.attention_mask}
        inputs |= passes.quiet_options(self.language_model)
        return self._measure(lambda: self._scores(self.model(**inputs).logits))

    def _scores(self, logits: Tensor) -> tuple[Tensor, None]:
        return logits[:, 0].float().to(self.device), None

    def _texts(self, batch: Batch) -> pooling.PooledBatch:
        """A row for each scored token, which ends there.

        Every other one attends to a padding token after that, as where the end of a text serves as padding.
        """
        rows, ends = (index[:, None] for index in batch.scored.nonzero(as_tuple=True))
        columns = torch.arange(batch.input_ids.shape[1], device=self.device)
        mask = batch.attention_mask[rows, columns] * (columns <= ends)
        ids = batch.input_ids[rows, columns].masked_fill(
            mask == 0, pooling.padding_token(self.language_model) or 0
        )
        return pooling.PooledBatch.of(self.language_model, ids, mask | (columns == ends + ends % 2))


class ClassifierSearch(Search):
    reads = _ScoreReader
