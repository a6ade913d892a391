"""A sequence classifier's packed pass. Its own head then sees each row as the one token that it pools."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import overriding, overriding_all
from regraft.engine.device import upload_all
from regraft.engine.errors import require_shape
from regraft.engine.model.protocols import Forward, LanguageModel, Output
from regraft.engine.model.wrappers import forward_name, unwrap
from regraft.engine.packing.prefix_tree import Row, pack
from regraft.engine.scoring import forward, headroom
from regraft.engine.scoring.batch import Batch, HostBatch
from regraft.engine.scoring.plan import Plan


@dataclass(frozen=True)
class PooledBatch(Batch):
    """A row is read at its last token that is not the padding token, whatever the attention mask says."""

    padding_token: int | None = None

    @classmethod
    def of(cls, model: LanguageModel, input_ids: Tensor, attention_mask: Tensor) -> "PooledBatch":
        padding_token = model.config.get_text_config().pad_token_id
        return cls(input_ids, attention_mask, attention_mask, padding_token=padding_token)

    @functools.cached_property
    def host(self) -> HostBatch:
        tokens, attended = torch.stack([self.input_ids, self.attention_mask.to(self.input_ids)]).cpu().numpy()
        columns = np.arange(self.width)
        last = (columns * (tokens != self.padding_token)).argmax(1)
        return HostBatch(tokens, attended != 0, columns == last[:, None], np.zeros(len(tokens), bool))


def classify(model: nn.Module, plan: Plan, batch: PooledBatch) -> tuple[Output, int]:
    """The model's own output, with [rows, labels] logits, and the tokens that went through its layers."""
    language_model, device, tokens = unwrap(model), batch.input_ids.device, batch.host.input_ids
    rows = batch.rows(np.ones(len(tokens), bool), plan.counts_padding(batch.width))
    if plan.info.width_matters(batch.width):
        rows.append(Row(tokens[0, -1:], batch.width - 1))  # the frequencies are then the padded batch's
    layout, backbone = pack(rows), language_model.base_model
    outputs, pooled = upload_all(device, layout.outputs, layout.tokens[layout.outputs, None])

    def packed(own_forward: Forward, _: object = None, /, **options: object) -> Output:
        output = own_forward(**options | inputs)
        hidden = output.last_hidden_state
        require_shape(hidden.shape[:2], (1, len(layout.tokens)))
        output["last_hidden_state"] = hidden[0].index_select(0, outputs.to(hidden.device))[:, None]
        return output

    name = forward_name(backbone)
    with (
        forward.packed_inputs(language_model, plan, layout, device) as inputs,
        overriding(backbone, name, functools.partial(packed, getattr(backbone, name))),
        overriding_all(headroom.for_pass(language_model, plan, len(layout.tokens))),
    ):
        output = model(input_ids=pooled, attention_mask=torch.ones_like(pooled), use_cache=False)
    return output, len(layout.tokens)
