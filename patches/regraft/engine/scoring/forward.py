"""One forward pass through the model's own `__call__`, with the caller's head in place of its own."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import Override, overriding_all
from regraft.engine.attention import dispatch
from regraft.engine.attention.bidirectional import Bidirectional
from regraft.engine.attention.packed import PackedAttention, PrefixCache
from regraft.engine.device import upload, upload_all
from regraft.engine.errors import Unsupported, require_shape
from regraft.engine.kernels import fusion
from regraft.engine.model import info
from regraft.engine.model.protocols import Inputs, LanguageModel, Output
from regraft.engine.model.wrappers import forward_name, has_checkpoint_wrapper, unwrap
from regraft.engine.packing.images import PrefixKeys
from regraft.engine.packing.prefix_tree import Layout
from regraft.engine.packing.recurrent import on_padded_rows
from regraft.engine.packing.vision_encoder import encoding_once, mrope_positions
from regraft.engine.scoring import headroom, replayed
from regraft.engine.scoring.lm_head import HeadOutput
from regraft.engine.scoring.plan import Plan

_TOKENWISE = ("mlp", "feed_forward", "self_attn.q_proj", "self_attn.o_proj")
_WORTH_TRIMMING = 0.9  # when more of the tokens are wanted, copying costs more than it saves


# From [tokens, hidden], the model's output layer, and that layer's own `forward`. It is called inside that
# layer's `__call__`, where sharded or offloaded weights are whole.
Head = Callable[[Tensor, nn.Linear, Callable[[Tensor], Tensor]], HeadOutput]


@dataclass(frozen=True)
class Pass:
    head: HeadOutput
    aux_loss: Tensor | None
    virtual_tokens: int  # that an adapter put before each row


def plain_options(model: LanguageModel, aux_loss: bool = False) -> Inputs:
    """The arguments for a pass without a KV cache, and with a balancing loss only if it is wanted."""
    if aux_loss or getattr(model.config.get_text_config(), "output_router_logits", False):
        return {"use_cache": False, "output_router_logits": aux_loss}
    return {"use_cache": False}


@contextmanager
def packed_inputs(
    model: LanguageModel,
    plan: Plan,
    layout: Layout,
    device: torch.device,
    *,
    aux_loss: bool = False,
    prefix_keys: PrefixKeys | None = None,
    reuse: PrefixCache | None = None,
    fill: PrefixCache | None = None,
) -> Iterator[Inputs]:
    """The arguments that make the model run a layout. They are valid inside the block.

    With `prefix_keys`, the layout's tokens are those keys.
    """
    tables, bidirectional = {"input_ids": layout.tokens, "position_ids": layout.positions}, None
    if prefix_keys and plan.media:
        tables["input_ids"] = prefix_keys.token_ids(layout.tokens)
        tables |= prefix_keys.token_types(layout.tokens)
        if plan.media.has_mrope:
            tables["position_ids"] = mrope_positions(model, prefix_keys, layout)
        if plan.media.bidirectional and (prefix_keys.image_of(layout.tokens) >= 0).any():
            bidirectional = Bidirectional(layout, prefix_keys, plan.media.bidirectional)
    is_plain = not (aux_loss or prefix_keys or reuse or fill)
    replay = replayed.for_pass(model, plan, layout, device) if is_plain else None
    last_layer = _layer_to_trim(model) if plan.trims_last_layer and not (aux_loss or replay) else None
    in_last_layer = set(last_layer.modules()) if last_layer else ()
    attention = PackedAttention(layout, plan.window_of, reuse, fill, bidirectional, in_last_layer)
    mask = dispatch.carrier_mask(model, attention, len(layout.tokens), device)
    inputs = {"attention_mask": mask, **plain_options(model, aux_loss)}
    inputs |= zip(tables, upload_all(device, *(x[..., None, :] for x in tables.values())), strict=True)
    with ExitStack() as stack:
        if prefix_keys:
            always = plan.is_sharded or torch.is_grad_enabled()
            inputs |= stack.enter_context(encoding_once(model, prefix_keys, layout.tokens, always))
        if plan.fusion.kinds and (replay is None or replay.captures):
            stack.enter_context(fusion.fused(model, plan.fusion, len(layout.tokens)))
        if replay:
            stack.enter_context(overriding_all(replay.overrides))
        if plan.recurrent_layers:
            least = 2 if plan.lone_rows_see_padding else 1
            stack.enter_context(overriding_all(on_padded_rows(model, plan.recurrent_layers, layout, least)))
        if last_layer:
            stack.enter_context(overriding_all(_trim(last_layer, layout, device, always=plan.is_sharded)))
        if aux_loss:
            # The model's own balancing loss weighs tokens by its mask, so a shared token counts once per
            # row that holds it. Only the layers get the carrier.
            inputs["attention_mask"] = upload(layout.copies, device)[None]
            swap = model.base_model.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
            )
            stack.enter_context(swap)
        yield inputs
    attention.end_forward()
    if replay:
        replay.end()
    if not (attention.calls or plan.recurrent_layers or (replay and replay.has_run)):
        raise Unsupported("its attention goes through neither transformers' interface nor SDPA")


def run(model: nn.Module, plan: Plan, inputs: Inputs, places: Tensor, head: Head) -> Pass:
    """Call the model, and give `head` the hidden states at `places`: [2, tokens], as rows and columns."""
    language_model = unwrap(model)
    call = _HeadCall(language_model, head, inputs["input_ids"].shape, places, plan.vocabulary)
    overrides: list[Override] = [(call.layer, forward_name(call.layer), call.output_layer)]
    overrides.append((language_model, "forward", call.model))
    overrides += headroom.for_pass(language_model, plan, inputs["input_ids"].numel())
    with overriding_all(overrides), call.layer.register_forward_hook(call.divert):
        output = model(**inputs)
    result = call.result.differentiable.detach().to(places.device)
    if output.logits.requires_grad:
        # Zero, but with the gradient: a wrapper may have rounded what passed through it.
        result = result + (output.logits - output.logits.detach()).to(places.device)
    values = {name: value.to(places.device) for name, value in call.result.values.items()}
    return Pass(HeadOutput(result, values), output.get("aux_loss"), call.virtual_tokens)


class _HeadCall:
    """The head's result leaves as the model's logits: DDP and FSDP hang their backward hooks on those."""

    def __init__(
        self, model: LanguageModel, head: Head, shape: torch.Size, places: Tensor, vocabulary: int
    ) -> None:
        self.layer, self._forward = model.get_output_embeddings(), model.forward
        self._project = getattr(self.layer, forward_name(self.layer))
        self._head, self._shape, self._places, self._vocabulary = head, shape, places, vocabulary

    def output_layer(self, hidden: Tensor) -> Tensor:
        self.virtual_tokens = hidden.shape[1] - self._shape[1]
        require_shape((len(hidden), min(self.virtual_tokens, 0)), (self._shape[0], 0))
        rows, columns = self._places.to(hidden.device)
        wanted = hidden.flatten(0, 1).index_select(0, rows * hidden.shape[1] + columns + self.virtual_tokens)
        self.result = self._head(wanted, self.layer, self._project)
        return self.result.differentiable

    def divert(self, _: nn.Module, __: object, hooked: Tensor) -> Tensor:
        """The model transforms what its output layer returns, so it gets one token's zeros."""
        self._hooked = hooked
        return hooked.new_zeros(1, 1, self._vocabulary)

    def model(self, *args: object, **kwargs: object) -> Output:
        output = self._forward(*args, **kwargs)
        output["logits"] = self._hooked
        return output


def _layer_to_trim(model: LanguageModel) -> nn.Module | None:
    """The last layer, unless something else would run it again, untrimmed, in the backward pass."""
    layer = info.decoder_layers(model)[-1]
    if not torch.is_grad_enabled():
        return layer
    has_own_switch = hasattr(layer, "gradient_checkpointing") or not model.is_gradient_checkpointing
    return layer if has_own_switch and not has_checkpoint_wrapper(layer) else None


def _trim(layer: nn.Module, layout: Layout, device: torch.device, always: bool) -> list[Override]:
    """Keep the last layer from computing outputs that nothing reads. Prompts need only its keys and values.

    With `always`, even where it does not pay, so that gradients come in one order whatever the batch.
    """
    wanted, length = upload(np.unique(layout.outputs), device), len(layout.tokens)

    def on_wanted(forward: Callable, hidden: Tensor, *args: object, **kwargs: object) -> object:
        require_shape(hidden.shape[:2], (1, length))
        index = wanted.to(hidden.device)
        result = forward(hidden.index_select(1, index), *args, **kwargs)
        part = result[0] if isinstance(result, tuple) else result
        require_shape(part.shape[:2], (1, len(index)))
        full = part.new_zeros(1, length, part.shape[-1]).index_copy_(1, index, part)
        return (full, *result[1:]) if isinstance(result, tuple) else full

    pays = always or len(wanted) < _WORTH_TRIMMING * length
    parts = [part for name, part in layer.named_modules() if pays and name in _TOKENWISE]
    trimmed: list[Override] = [(x, "forward", functools.partial(on_wanted, x.forward)) for x in parts]
    # Its backward pass comes first, so checkpointing it would save memory only while the head runs.
    return [(layer, "gradient_checkpointing", False), *trimmed]
