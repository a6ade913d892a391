"""Score one of SFT's batches, whose rows may each hold several documents."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from regraft.engine.errors import Unsupported
from regraft.engine.kernels.logprobs import Request, Values
from regraft.engine.model.wrappers import without_ddp
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.plan import Plan
from regraft.trainers.sft import probe
from regraft.trainers.sft.documents import Documents
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.shared.joining import Foresight
from regraft.upstream import peft
from regraft.upstream.trainers import Inputs

IGNORED = -100
_TABLES = "input_ids", "attention_mask", "position_ids"

# What the collator works out from the position ids, for kernels that take it.
_BOUNDS = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


@dataclass(frozen=True)
class Scored:
    tables: Values  # each [rows, width]: for the token after each column, and zero where none was asked for
    scores: Scores
    divides_by_items: bool  # the model's own loss would


@dataclass(frozen=True)
class Scoring:
    assumptions: Assumptions
    model: nn.Module
    inputs: Inputs  # the model's, without labels
    labels: Tensor
    request: Request
    everywhere: bool = False  # read each attended column, not only those before a label
    own_loss: probe.OwnLoss | None = None  # if the model is asked for its loss

    def run(self) -> Scored | None:
        """None if the call must be stock's, which the user has then been told."""
        inputs, scored = self.inputs, self.labels != IGNORED
        documents, refusal = None, None
        try:
            documents = self._documents()
            inputs, scored = self._rows(documents, scored)
        except Unsupported as reason:
            refusal = str(reason)
        stock_tokens = self.labels.numel()
        call = calls.Call(
            self.assumptions, self.model, inputs, self.request, refusal, scored, False, stock_tokens
        )
        if (job := call.prepare(checks_trls_head=True)) is None:
            return None
        try:
            self._check(documents, job.plan, job.batch)
            loss, device = self.own_loss, self.labels.device
            by_items = loss is not None and probe.divides_by_items(self.model, job.plan, device, loss)
        except Unsupported as reason:
            calls.stock(call.patch, str(reason))
            return None
        call.record(job, scores := call.score(job, Foresight(self._foreseen)))
        slots = documents.together(scores.slots) if documents else scores.slots[:, : self.labels.shape[1]]
        return Scored({name: values[slots] for name, values in scores.values.items()}, scores, by_items)

    def _foreseen(self, micro_batch: Inputs, like: Batch) -> Batch:
        """The batch that `run` will make of another micro-batch."""
        if calls.media(micro_batch) or "labels" not in micro_batch:
            raise Unsupported("the micro-batch is not labelled text")
        own = {name: micro_batch[name] for name in _TABLES if name in micro_batch}
        other = replace(self, inputs=own, labels=micro_batch["labels"])
        inputs, scored = other._rows(other._documents(), other.labels != IGNORED)
        ids, size = inputs["input_ids"].to(self.labels.device), other.labels.numel()
        return Batch(ids, inputs["attention_mask"], scored, aux_loss=like.aux_loss, stock_tokens=size)

    def _documents(self) -> Documents | None:
        ids, positions = self.inputs["input_ids"], self.inputs.get("position_ids")
        if any(config.is_prompt_learning for config in peft.configs(without_ddp(self.model))):
            raise Unsupported("its adapter adds virtual tokens to each row")
        if self.labels.shape != ids.shape:
            raise Unsupported("the labels do not have the shape of the tokens")
        counted = self.labels[:, 1:] != IGNORED
        if (counted & (self.labels != ids)[:, 1:]).any():
            raise Unsupported("some labels are not the row's own tokens")
        if "attention_mask" in self.inputs:
            if reason := calls.odd_mask(self.inputs):
                raise Unsupported(reason)
            return None
        if positions is None or positions.shape != ids.shape:
            raise Unsupported("the batch has neither an attention mask nor a position for each token")
        if (counted & (positions[:, 1:] == 0)).any():
            raise Unsupported("a document's first token is predicted from the document before it")
        return Documents.of(positions)

    def _rows(self, documents: Documents | None, scored: Tensor) -> tuple[Inputs, Tensor]:
        inputs = self.inputs
        ids, mask = inputs["input_ids"], inputs.get("attention_mask", torch.ones_like(self.labels))
        if documents:
            ids, mask, scored = map(documents.apart, (ids, mask, scored))
            inputs = {name: value for name, value in inputs.items() if name not in _BOUNDS}
        if self.everywhere:  # the last column is read too, so a token must follow it
            ids, mask, scored = (nn.functional.pad(table, (0, 1)) for table in (ids, mask, scored))
            scored = scored | (mask.roll(1, dims=1) != 0)
        if (documents or self.everywhere) and (others := calls.media(inputs)):
            raise Unsupported(f"the batch has {', '.join(sorted(others))}")
        return inputs | {"input_ids": ids, "attention_mask": mask}, scored

    def _check(self, documents: Documents | None, plan: Plan, batch: Batch) -> None:
        if documents or self.everywhere:  # as padded rows, it would not be stock's batch
            calls.refuse_together(self.model, self._obstacle(documents, plan, batch))
        if documents:
            probe.verify_documents(self.model, plan, self.labels.device, lone_row=len(self.labels) == 1)

    def _obstacle(self, documents: Documents | None, plan: Plan, batch: Batch) -> str | None:
        if reason := scorer.obstacle(plan, batch):
            return "" if reason == calls.SEEN else reason
        if documents and plan.recurrent_layers:
            return "its convolution or state-space layers take the packed documents as they are"
        if self.everywhere and plan.info.width_matters(batch.input_ids.shape[1]):  # ours is one wider
            return "its rotary frequencies follow the width of the batch"
        if plan.lone_rows_see_padding and len(batch.input_ids) == 1 and not batch.host.attended[0, 0]:
            return "its convolution or state-space layers read the left padding of a batch of one row"
        return None
