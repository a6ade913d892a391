"""Keep the last layer from computing outputs that nothing reads. Prompts need only its keys and values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import overriding
from regraft.engine import devices, models, traits
from regraft.engine.attention.packed import PackedAttention
from regraft.engine.unsupported import require_shape

_TOKENWISE = ("mlp", "feed_forward", "self_attn.q_proj", "self_attn.o_proj")
_WORTHWHILE_SHARE = 0.9  # when more of the tokens are read, copying costs more than it saves


@contextmanager
def trimmed(
    language_model: nn.Module, attention: PackedAttention, device: torch.device, always: bool
) -> Iterator[None]:
    """With `always`, even where it does not pay, so that gradients come in one order whatever the batch."""
    layer = traits.layers(language_model)[-1]
    if torch.is_grad_enabled() and not _controls_checkpointing(language_model, layer):
        yield
        return
    length = len(attention.layout.tokens)
    wanted = devices.upload(np.unique(attention.layout.reads), device)
    whole = layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with overriding(attention, "only_reads", True):
            return whole(*args, **kwargs)

    with ExitStack() as stack:
        # Its backward pass comes first, so checkpointing it would save no memory at the peak.
        stack.enter_context(overriding(layer, "gradient_checkpointing", False))
        stack.enter_context(overriding(layer, "forward", forward))
        for name, module in layer.named_modules():
            if name in _TOKENWISE and (always or len(wanted) < _WORTHWHILE_SHARE * length):
                stack.enter_context(overriding(module, "forward", _only(wanted, length, module.forward)))
        yield


def _controls_checkpointing(language_model: Any, layer: nn.Module) -> bool:
    """A layer that something else runs again in the backward pass would run there untrimmed."""
    if models.recomputed_from_outside(layer):
        return False
    return hasattr(layer, "gradient_checkpointing") or not language_model.is_gradient_checkpointing


def _only(wanted: Tensor, length: int, forward: Callable[..., Any]) -> Callable[..., Any]:
    def on_wanted(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        require_shape(hidden.shape[:2], (1, length))
        index = wanted.to(hidden.device)
        result = forward(hidden.index_select(1, index), *args, **kwargs)
        part = result[0] if isinstance(result, tuple) else result
        require_shape(part.shape[:2], (1, len(index)))
        full = part.new_zeros(1, hidden.shape[1], part.shape[-1]).index_copy_(1, index, part)
        return (full, *result[1:]) if isinstance(result, tuple) else full

    return on_wanted
