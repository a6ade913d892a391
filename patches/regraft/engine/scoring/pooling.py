"""A sequence classifier's packed pass. Its own head then sees each row as the one token that it pools."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import overriding
from regraft.engine import devices, models
from regraft.engine.attention.packed import PackedAttention
from regraft.engine.packing.layout import Row, pack
from regraft.engine.scoring import passes
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import require_shape


@dataclass(frozen=True)
class PooledBatch(Batch):
    """A row is read at its last token that is not the padding token, whatever the attention mask says."""

    padding_token: int | None = None

    @classmethod
    def of(cls, language_model: Any, input_ids: Tensor, attention_mask: Tensor) -> "PooledBatch":
        return cls(input_ids, attention_mask, attention_mask, padding_token=padding_token(language_model))

    @cached_property
    def on_host(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        tokens, attended = torch.stack([self.input_ids, self.attention_mask.to(self.input_ids)]).cpu().numpy()
        columns = np.arange(tokens.shape[1])
        last = (columns * (tokens != self.padding_token)).argmax(1)
        return tokens, attended != 0, columns == last[:, None], np.zeros(len(tokens), bool)


def padding_token(language_model: Any) -> int | None:
    return language_model.config.get_text_config().pad_token_id


def classify(model: nn.Module, plan: Plan, batch: PooledBatch) -> tuple[Any, int]:
    """The model's own output, and the number of tokens that went through its layers."""
    language_model, device = models.language_model(model), batch.input_ids.device
    tokens, width = batch.on_host[0], batch.input_ids.shape[1]
    rows = batch.rows(np.ones(len(tokens), bool), plan.counts_padding(width))
    if plan.traits.width_matters(width):
        rows.append(Row(tokens[0, -1:], width - 1))  # the frequencies are then those of the padded batch
    layout = pack(rows)
    reads, pooled = devices.upload_all(device, layout.reads, layout.tokens[layout.reads])
    backbone = language_model.base_model
    name = models.forward_name(backbone)
    whole = getattr(backbone, name)

    with passes.packed_inputs(
        language_model, plan, PackedAttention(layout, plan.window_of), device
    ) as inputs:

        def packed(_: Any = None, /, **options: Any) -> Any:
            output = whole(**options | inputs)
            hidden = output.last_hidden_state
            require_shape(hidden.shape[:2], (1, len(layout.tokens)))
            output["last_hidden_state"] = hidden[0].index_select(0, reads.to(hidden.device))[:, None]
            return output

        with overriding(backbone, name, packed):
            ids = pooled[:, None]
            output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return output, len(layout.tokens)
