"""One forward pass, through the model's own `__call__`, with the tiled head in place of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core.changes import overriding
from regraft.engine import devices, models
from regraft.engine.attention import routing
from regraft.engine.attention.packed import PackedAttention
from regraft.engine.head import tiled_head
from regraft.engine.head.softmax import Request, Values
from regraft.engine.layers import fusion, lora
from regraft.engine.media import packed as packed_media
from regraft.engine.media.spelling import Spelling
from regraft.engine.mixing import mixers
from regraft.engine.scoring import last_layer
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported, require_shape


@dataclass(frozen=True)
class Pass:
    values: Values
    aux_loss: Tensor | None
    extra_columns: int  # virtual tokens that an adapter put before each row


def quiet_options(language_model: Any, aux_loss: bool = False) -> dict[str, Any]:
    options = {"use_cache": False}
    if aux_loss or getattr(language_model.config.get_text_config(), "output_router_logits", False):
        options["output_router_logits"] = aux_loss
    return options


@contextmanager
def packed_inputs(
    language_model: Any,
    plan: Plan,
    attention: PackedAttention,
    device: torch.device,
    aux_loss: bool = False,
    spelling: Spelling | None = None,
) -> Iterator[dict[str, Any]]:
    """The arguments that make the model run a layout, valid inside the block.

    With a `spelling`, the layout's tokens are its letters.
    """
    layout = attention.layout
    mask = routing.carrier(language_model, attention, len(layout.tokens), device)
    inputs = {"attention_mask": mask, **quiet_options(language_model, aux_loss)}
    with ExitStack() as stack:
        if spelling is None:
            tokens, positions = devices.upload_all(device, layout.tokens, layout.positions)
            inputs |= {"input_ids": tokens[None], "position_ids": positions[None]}
        else:
            assert plan.media is not None
            always = plan.sharded or torch.is_grad_enabled()
            media = packed_media.inputs(language_model, spelling, plan.media, attention, device, always)
            inputs |= stack.enter_context(media)
        if plan.fusion.kinds:
            stack.enter_context(fusion.fused(language_model, plan.fusion))
        if plan.mixers:
            least_rows = 2 if plan.lone_rows_see_padding else 1
            stack.enter_context(mixers.on_rows(language_model, plan.mixers, layout, least_rows))
        if aux_loss:
            # The model's own balancing loss weighs tokens by its mask, so a shared token counts once per
            # row that holds it. Only the layers get the carrier.
            inputs["attention_mask"] = devices.upload(layout.copies, device)[None]
            swap = language_model.base_model.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
            )
            stack.enter_context(swap)
        elif plan.trims_last_layer:
            stack.enter_context(last_layer.trimmed(language_model, attention, device, always=plan.sharded))
        yield inputs
    attention.keep_in = None  # layers that run again in the backward pass have nothing new to keep
    if not attention.calls and not plan.mixers:
        raise Unsupported("its attention goes through neither transformers' interface nor SDPA")


def run(
    model: nn.Module, plan: Plan, inputs: dict[str, Any], reads: Tensor, targets: Tensor, request: Request
) -> Pass:
    """Score `targets` at `reads`, which are [2, tokens]: rows and columns of the input."""
    language_model = models.language_model(model)
    output_layer = language_model.get_output_embeddings()
    name = models.forward_name(output_layer)
    project, whole = getattr(output_layer, name), language_model.forward
    is_matrix = type(output_layer).forward is nn.Linear.forward and (
        request.float32 or getattr(project, "__func__", None) is nn.Linear.forward
    )
    matrix = output_layer if is_matrix else None if plan.sharded else _trained_copy(output_layer)
    found: dict[str, Any] = {}

    def tiled(hidden: Tensor) -> Tensor:
        found["extra"] = hidden.shape[1] - inputs["input_ids"].shape[1]
        require_shape((len(hidden), min(found["extra"], 0)), (len(inputs["input_ids"]), 0))
        rows, columns = reads.to(hidden.device)
        picked = hidden.flatten(0, 1).index_select(0, rows * hidden.shape[1] + columns + found["extra"])
        rest = targets.to(hidden.device), plan.transform, request
        if matrix is not None:
            weight, bias = _unpadded(matrix, plan.vocabulary)
            pair, found["values"] = tiled_head.linear_head(picked, weight, bias, *rest)
        else:  # sharded submodules gather at each call, and ranks would differ in their number of tiles
            size = tiled_head.tile_rows(plan.vocabulary, picked.device, request.stock_scored or len(picked))
            size = len(picked) if plan.sharded else size
            pair, found["values"] = tiled_head.opaque_head(
                picked, lambda tile: project(tile)[..., : plan.vocabulary], size, *rest
            )
        return pair

    def divert(_: nn.Module, __: Any, pair: Tensor) -> Tensor:
        found["pair"] = pair
        return pair.new_zeros(1, 1, plan.vocabulary)

    # The result leaves as the model's logits: DDP and FSDP hang their backward hooks on what it returns.
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = whole(*args, **kwargs)
        output["logits"] = found.pop("pair")
        return output

    with (
        overriding(output_layer, name, tiled),
        output_layer.register_forward_hook(divert),
        overriding(language_model, "forward", forward),
    ):
        output = model(**inputs)
    values = {key: value.to(targets.device) for key, value in found["values"].items()}
    if output.logits.requires_grad:
        # Zero, but with the gradient: a wrapper may have rounded what passed through it.
        link = (output.logits - output.logits.detach()).to(targets.device)
        values["log_probs"] = values["log_probs"] + link[:, 0]
        if request.entropy_gradient:
            values["entropy"] = values["entropy"] + link[:, 1]
    return Pass(values, output.get("aux_loss"), found["extra"])


def _unpadded(head: nn.Linear, vocabulary: int) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias, without the last rows if the model drops their logits."""
    if head.out_features <= vocabulary:
        return head.weight, head.bias
    return head.weight[:vocabulary], None if head.bias is None else head.bias[:vocabulary]


def _trained_copy(layer: Any) -> Any:
    """The matrix that PEFT's `modules_to_save` uses now. Through the wrapper, each tile would get a gradient
    of the weight's size.
    """
    if type(layer).__name__ != "ModulesToSaveWrapper":
        return None
    return next(
        (part for part in layer.modules() if lora.is_matrix(part) and part.weight is layer.weight), None
    )
