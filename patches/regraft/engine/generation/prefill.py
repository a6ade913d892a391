"""Compute each distinct prompt once.

Text goes through one packed pass. Images and recurrent layers go through the model's own `generate` and
cache, so that their positions, attention and states are whatever the family makes them.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from regraft.core.changes import overriding, overriding_all
from regraft.engine.attention.dispatch import Backend, Handler, KvNumbering
from regraft.engine.attention.packed import PrefixCache
from regraft.engine.device import upload, upload_all
from regraft.engine.errors import Unsupported, require_shape
from regraft.engine.generation.kv_cache import PromptStates, States
from regraft.engine.generation.latents import Latents
from regraft.engine.generation.recurrent_state import RecurrentState, take_keys_and_values
from regraft.engine.kernels.fusion import FusionPlan
from regraft.engine.model.protocols import Forward, Inputs, LanguageModel, Output
from regraft.engine.model.wrappers import part_with, unwrap
from regraft.engine.packing import images
from regraft.engine.packing.gather import pad_rows
from regraft.engine.packing.prefix_tree import Layout, Row, pack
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

    def texts(self) -> list[np.ndarray]:
        """Each row's prefix keys, without its padding."""
        return [keys[start:] for keys, start in zip(self.keys.table, self.starts, strict=True)]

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
    states: PromptStates
    tokens: int  # that were computed
    position_shifts: Tensor | None = None  # [..., rows, 1]: what the model adds to a row's count of tokens
    recurrent_state: RecurrentState | None = None


class Runner(NamedTuple):
    """A model whose layers are ready for generation."""

    model: LanguageModel
    forward: Forward  # its own
    plan: Plan
    latents: Latents

    def keeping(self, attend: Handler, layers: list[States]) -> Handler:
        """A handler that also puts in `layers` what the KV cache must hold of each."""
        numbering = KvNumbering()

        def handler(backend: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            states = self.latents.take(backend.module)[1] or (key, value)
            if numbering.of(key) == len(layers):
                layers.append([x.clone() for x in states])  # a view would keep its queries alive
            return attend(backend, query, key, value)

        return handler

    @contextlib.contextmanager
    def packed(
        self, layout: Layout, prompts: Prompts, layers: list[States], reuse: PrefixCache | None = None
    ) -> Iterator[Inputs]:
        """The arguments of a pass over this layout. Its states go to `layers`."""
        model, device, keys = self.model, prompts.ids.device, prompts.keys if self.plan.media else None
        plan = replace(self.plan, fusion=FusionPlan())  # the fused layers are in place already
        with packed_inputs(model, plan, layout, device, prefix_keys=keys, reuse=reuse) as inputs:
            mask = inputs["attention_mask"]
            mask.handler = self.keeping(mask.handler, layers)
            yield {name: torch.zeros_like(inputs["input_ids"]) for name in prompts.token_types} | inputs

    def logits(self, inputs: Inputs, columns: np.ndarray) -> Tensor:
        """[rows, columns, vocabulary]. The LM head sees no other column, and each of these once."""
        ids = inputs["input_ids"]
        distinct, spread = upload_all(ids.device, *np.unique(columns, return_inverse=True))

        def only_wanted(_: object, args: tuple[Tensor, ...]) -> Tensor:
            require_shape(args[0].shape[:2], ids.shape)
            return args[0].index_select(1, distinct.to(args[0].device))

        with self.model.get_output_embeddings().register_forward_pre_hook(only_wanted):
            logits = self.forward(**inputs).logits
        return logits.index_select(1, spread.to(logits.device))


def prefill(runner: Runner, prompts: Prompts) -> Prefilled:
    if runner.plan.recurrent_layers or prompts.keys.images:
        return _through_own_cache(runner.model, runner.forward, runner.plan, prompts)
    (firsts, numbers), texts, layers = prompts.distinct(), prompts.texts(), list[States]()
    layout = pack([Row(text, 0, np.array([len(text) - 1])) for text in texts])
    with runner.packed(layout, prompts, layers) as inputs:
        logits = runner.logits(inputs, layout.outputs)
    slots, is_real = pad_rows([layout.paths[row] for row in firsts], left=True)
    states = PromptStates(layers, slots, is_real.sum(1), numbers)
    return Prefilled(logits.transpose(0, 1), states, len(layout.tokens))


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
    slots = np.arange(len(rows) * width).reshape(-1, width)
    states = PromptStates(layers, slots, width - prompts.starts[rows], numbers)
    found = Prefilled(logits[of_row.to(logits.device)], states, slots.size)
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
        found.recurrent_state = RecurrentState(name, step, len(rows), numbers, width)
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
