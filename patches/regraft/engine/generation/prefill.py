"""Compute each distinct prompt once.

Text goes through one packed pass. Images and recurrent layers go through the model's own `generate` and
cache, so that their positions, attention and states are whatever the family makes them.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from regraft.core.changes import overriding, overriding_all
from regraft.engine.attention.packed import PrefixCache
from regraft.engine.device import upload, upload_all
from regraft.engine.errors import Unsupported, require_shape
from regraft.engine.generation.recurrent_state import RecurrentState, take_keys_and_values
from regraft.engine.kernels.fusion import FusionPlan
from regraft.engine.model.protocols import Forward, Inputs, LanguageModel, Output
from regraft.engine.model.wrappers import part_with, unwrap
from regraft.engine.packing import images
from regraft.engine.packing.prefix_tree import Row, pack
from regraft.engine.packing.vision_encoder import ENCODE, encoding_once
from regraft.engine.scoring.forward import packed_inputs
from regraft.engine.scoring.plan import Plan

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_DEFAULT_LENGTH = 20  # of transformers, which counts it from the prompt's end


def max_length(model: nn.Module, inputs: Inputs) -> int:
    """The most columns that the result can have."""
    config, width = inputs["generation_config"], inputs["attention_mask"].shape[1]
    if config.max_new_tokens is None:  # the model's own limits then count, and after them transformers'
        config, _ = unwrap(model)._prepare_generation_config(config)
    if config.max_new_tokens is not None:
        return width + config.max_new_tokens
    return config.max_length + width * (config.max_length == _DEFAULT_LENGTH)


class Prompts:
    """The rows of a call of `generate`. Raises Unsupported where tokens and images cannot be matched."""

    def __init__(self, model: LanguageModel, inputs: Inputs) -> None:
        self.ids, self.mask = inputs["input_ids"], inputs["attention_mask"]
        self.starts = (self.mask == 0).sum(1).cpu().numpy()  # each row's first column
        self.keys = images.prefix_keys(model, self.ids, self.mask, inputs)
        self.token_types = {name: inputs[name] for name in self.keys.marks_images}
        ends, self.max_length = inputs["generation_config"].eos_token_id, max_length(model, inputs)
        self.end_tokens = np.array([] if ends is None else ends, np.int64).ravel()

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """One row for each different prompt, and for every row the number of its prompt among those."""
        rows = np.column_stack([self.starts, self.keys.table])
        _, firsts, numbers = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        return firsts, numbers.ravel()

    def rows_sharing_an_image(self) -> list[int]:
        """Two different prompts that show the same image, or one that shows it twice; else none."""
        showing: dict[images.Image, int] = {}
        for row in self.distinct()[0] if self.keys.images else ():
            for image in self.keys.images_in(self.keys.table[row]):
                if image in showing:
                    return [showing[image], row]
                showing[image] = row
        return []

    def inputs_for(self, rows: Sequence[int] | np.ndarray) -> Inputs:
        """What `generate` would be given for these rows alone."""
        index = upload(np.asarray(rows), self.ids.device)
        tables = {"input_ids": self.ids, "attention_mask": self.mask, **self.token_types}
        shown = self.keys.inputs_for(self.keys.images_in(self.keys.table[rows]))
        return {name: table[index] for name, table in tables.items()} | shown


@dataclass
class Prefilled:
    logits: Tensor  # of the first new token, [rows, 1, vocabulary]
    layers: list[tuple[Tensor, Tensor]]  # keys and values, [1, heads, tokens, size]
    slots: Tensor  # [rows, width], among those tokens
    tokens: int  # that were computed
    position_shifts: Tensor | None = None  # [..., rows, 1]: what the model adds to a row's count of tokens
    recurrent_state: RecurrentState | None = None


def prefill(model: LanguageModel, forward: Forward, plan: Plan, prompts: Prompts) -> Prefilled:
    """`forward` is the model's own."""
    way = _through_own_cache if plan.recurrent_layers or prompts.keys.images else _packed
    return way(model, forward, plan, prompts)


def _packed(model: LanguageModel, forward: Forward, plan: Plan, prompts: Prompts) -> Prefilled:
    device, width = prompts.ids.device, prompts.ids.shape[1]
    texts = [ids[start:] for ids, start in zip(prompts.keys.table, prompts.starts, strict=True)]
    layout = pack([Row(text, 0, np.array([len(text) - 1])) for text in texts])
    cache = PrefixCache.for_prefixes(layout, [len(text) for text in texts], device)
    paths = np.stack([np.pad(slots, (width - len(slots), 0), mode="edge") for _, slots in cache.prefixes])
    outputs, of_row, slots = upload_all(device, *np.unique(layout.outputs, return_inverse=True), paths)

    def only_outputs(_: object, args: tuple[Tensor, ...]) -> Tensor:
        require_shape(args[0].shape[:2], (1, len(layout.tokens)))
        return args[0].index_select(1, outputs.to(args[0].device))

    plan = replace(plan, fusion=FusionPlan())  # the fused layers are in place already
    with (
        model.get_output_embeddings().register_forward_pre_hook(only_outputs),
        packed_inputs(model, plan, layout, device, fill=cache) as inputs,
    ):
        types = {name: torch.zeros_like(inputs["input_ids"]) for name in prompts.token_types}
        logits = forward(**inputs, **types).logits
    return Prefilled(logits[0, of_row.to(logits.device), None], cache.layers, slots, len(layout.tokens))


def _through_own_cache(model: LanguageModel, forward: Forward, plan: Plan, prompts: Prompts) -> Prefilled:
    device, width = prompts.ids.device, prompts.ids.shape[1]
    rows, numbers = prompts.distinct()
    if plan.lone_rows_see_padding and len(rows) == 1 < len(numbers) and prompts.starts[0]:
        rows = rows.repeat(2)
    try:
        with _each_image_once(model, prompts.keys, prompts.keys.table[rows]):
            logits, step = _first_token(model, forward, prompts.inputs_for(rows))
    except Unsupported:  # the features could not be handed on, so each prompt encodes its own images
        logits, step = _first_token(model, forward, prompts.inputs_for(rows))
    name = next((name for name in _CACHE_NAMES if step.get(name) is not None), None)
    if name is None:
        raise Unsupported("it keeps no cache")

    def end_to_end(states: Tensor) -> Tensor:  # a sliding window has only the last tokens
        whole = nn.functional.pad(states.transpose(0, 1), (0, 0, width - states.shape[2], 0))
        return whole.flatten(1, 2)[None]

    layers = take_keys_and_values(step[name], end_to_end)
    of_row, starts = upload_all(device, numbers, prompts.starts[:, None])
    slots = of_row[:, None] * width + torch.arange(width, device=device)
    found = Prefilled(logits[of_row.to(logits.device)], layers, slots, len(rows) * width)
    # Qwen's models remember each row's shift. Some releases read it in a step, and some in a later pass.
    positions, deltas = step.get("position_ids"), getattr(model.base_model, "rope_deltas", None)
    if isinstance(deltas, Tensor) and len(deltas) == len(rows):
        model.base_model.rope_deltas = deltas[of_row.to(deltas.device)]
        positions = width + deltas if positions is None else positions
    if positions is not None:
        positions = positions[..., -1:].expand(*positions.shape[:-2], len(rows), 1).to(device)
        found.position_shifts = positions.index_select(-2, of_row) - (width - starts)
    elif layers:
        raise Unsupported("it counts its positions by itself")
    if plan.recurrent_layers:
        found.recurrent_state = RecurrentState(name, step, len(rows), of_row, starts)
    return found


class _SecondCall(Exception):
    """Ends `generate` once it has shown what it gives a step."""


def _first_token(model: LanguageModel, forward: Forward, inputs: Inputs) -> tuple[Tensor, Inputs]:
    """Its logits, and the arguments with which `generate` would call the model for the second."""
    logits: list[Tensor] = []
    step: Inputs = {}

    @functools.wraps(forward)
    def watched(**arguments: object) -> Output:
        if logits:
            step.update(arguments)
            raise _SecondCall
        output = forward(**arguments)
        logits.append(output.logits[:, -1:].clone())
        return output

    greedy = GenerationConfig(max_new_tokens=2, pad_token_id=0, use_cache=True, disable_compile=True)
    with (
        overriding_all([(model, "forward", watched), (model, "generation_config", GenerationConfig())]),
        contextlib.suppress(_SecondCall),
    ):
        GenerationMixin.generate(model, **inputs, generation_config=greedy, synced_gpus=False)
    return logits[0], step


@contextlib.contextmanager
def _each_image_once(
    model: LanguageModel, prefix_keys: images.PrefixKeys, keys: np.ndarray
) -> Iterator[None]:
    """For prompts that differ and show the same image. The model gets them all, to count positions."""
    encoder = part_with(model, ENCODE)
    if encoder is None or len(prefix_keys.images_in(keys)) == len(prefix_keys.images):
        yield
        return
    own = getattr(encoder, ENCODE)
    with encoding_once(model, prefix_keys, keys.ravel(), always=False) as distinct:
        encode_and_spread = getattr(encoder, ENCODE)

        @functools.wraps(own)
        def encode(*args: object, **kwargs: object) -> object:
            given = dict(zip(inspect.signature(own).parameters, args, strict=False)) | kwargs
            return encode_and_spread(**{name: distinct.get(name, value) for name, value in given.items()})

        with overriding(encoder, ENCODE, encode):
            yield
