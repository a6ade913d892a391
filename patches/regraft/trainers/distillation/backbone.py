"""A model as distillation runs it: its backbone alone, inside the forward pass of its wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from regraft.core.changes import overriding
from regraft.engine.device import upload_all
from regraft.engine.errors import require_shape
from regraft.engine.model.wrappers import unwrap, without_ddp
from regraft.engine.scoring import cost_model, forward, scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan


def hidden_states(
    model: nn.Module, backbone: nn.Module, plan: Plan, batch: Batch, columns: int
) -> tuple[Tensor, int]:
    """The last columns' states, [rows, columns, hidden], and the tokens that went through the layers.

    A state that predicts no scored token is zero.
    """
    predicts, device = batch.host.predicts[:, -columns:], batch.input_ids.device
    layout = scorer.layout_of(plan, batch, np.asarray(predicts.any(1)))
    places = np.flatnonzero(predicts)
    sources, targets = upload_all(device, layout.outputs[: len(places)], places)
    if torch.is_grad_enabled() and cost_model.of(model).checkpoints:
        # The run peaks in TRL's divergence, where stock holds no layer's activations.
        plan = replace(plan, trims_last_layer=False)
    with forward.packed_inputs(unwrap(model), plan, layout, device, prefix_keys=batch.prefix_keys) as inputs:
        packed = backbone(**inputs).last_hidden_state
    require_shape(packed.shape[:2], (1, len(layout.tokens)))
    wanted = packed[0].index_select(0, sources.to(packed.device))
    padded = wanted.new_zeros(predicts.size, wanted.shape[1]).index_copy_(
        0, targets.to(packed.device), wanted
    )
    return padded.unflatten(0, predicts.shape), len(layout.tokens)


@contextmanager
def for_checks(model: nn.Module, backbone: nn.Module) -> Iterator[nn.Module]:
    """A model whose logits the probe and the live check can read: the backbone's states times the head.

    So they test the very call that trains. The model's own `forward` may cast or rescale where TRL does not.
    """
    language_model = unwrap(model)

    def project(logits_to_keep: int | Tensor = 0, **inputs: object) -> CausalLMOutput:
        head = language_model.get_output_embeddings()
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutput(
            logits=head(backbone(**inputs).last_hidden_state[:, kept].to(head.weight.dtype))
        )

    try:
        with overriding(language_model, "forward", project):
            yield _Entered(model)
    finally:  # TRL's autocast block is still open, and old torch would reuse casts that have no gradient
        torch.clear_autocast_cache()


class _Entered(nn.Module):
    """Has the model's wrappers, but does not call them, since they are in the middle of a pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.wrapped, self.training = model, unwrap(model).training
        self.peft_config = getattr(without_ddp(model), "peft_config", {})

    def forward(self, **inputs: object) -> object:
        return unwrap(self.wrapped).forward(**inputs)
