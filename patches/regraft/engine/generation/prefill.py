"""Compute prompts of text as one packed pass, in which each distinct prefix stands once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention.packed import KeyStore, PackedAttention
from regraft.engine.generation.mixer_states import MixerStates
from regraft.engine.generation.prompts import Prompts
from regraft.engine.layers import fusion
from regraft.engine.packing.layout import Row, pack
from regraft.engine.scoring import passes
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import require_shape


@dataclasses.dataclass
class Prefilled:
    logits: Tensor  # of the first new token, [rows, 1, vocabulary]
    layers: list[tuple[Tensor, Tensor]]  # keys and values, [1, heads, tokens, size]
    places: Tensor  # [rows, width], among those tokens
    tokens: int  # that were computed
    shifts: Tensor | None = (
        None  # what the model adds to a row's count of tokens for a position, [..., rows, 1]
    )
    states: MixerStates | None = None


def packed(model: Any, forward: Callable[..., Any], plan: Plan, prompts: Prompts) -> Prefilled:
    device, width = prompts.ids.device, prompts.ids.shape[1]
    texts = [ids[start:] for ids, start in zip(prompts.spelling.letters, prompts.starts, strict=True)]
    layout = pack([Row(text, 0, np.array([len(text) - 1])) for text in texts])
    attention = PackedAttention(layout, plan.window_of)
    store = attention.keep_in = KeyStore.for_prefixes(layout, [len(text) for text in texts], device)
    paths = np.stack([np.pad(path, (width - len(path), 0), mode="edge") for _, path in store.loans])
    reads, of_row, places = devices.upload_all(device, *np.unique(layout.reads, return_inverse=True), paths)

    def only_reads(_: Any, args: tuple[Tensor, ...]) -> Tensor:
        require_shape(args[0].shape[:2], (1, len(layout.tokens)))
        return args[0].index_select(1, reads.to(args[0].device))

    plan = dataclasses.replace(plan, fusion=fusion.Recipe())  # the layers are in place already
    with (
        model.get_output_embeddings().register_forward_pre_hook(only_reads),
        passes.packed_inputs(model, plan, attention, device) as inputs,
    ):
        types = {name: torch.zeros_like(inputs["input_ids"]) for name in prompts.token_types}
        logits = forward(**inputs, **types).logits
    return Prefilled(logits[0, of_row.to(logits.device), None], store.layers, places, len(layout.tokens))
