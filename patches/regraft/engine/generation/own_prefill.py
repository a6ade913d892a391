"""Compute the distinct prompts through the model's own `generate` and cache, and spread that to the rows.

So a mixer's state, and a picture's positions and attention, are whatever the family makes them.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from regraft.core.changes import overriding, overriding_all
from regraft.engine import devices, models
from regraft.engine.generation import mixer_states
from regraft.engine.generation.prefill import Prefilled
from regraft.engine.generation.prompts import Prompts
from regraft.engine.media import features
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported

_CACHES = ("cache", "past_key_values", "cache_params")
_ENCODE = "get_image_features"


class _SecondCall(Exception):
    """Ends `generate` once it has shown what it gives a step."""


def is_needed(plan: Plan, prompts: Prompts) -> bool:
    return bool(plan.mixers or prompts.spelling.pictures)


def distinct_rows(model: Any, forward: Callable[..., Any], plan: Plan, prompts: Prompts) -> Prefilled:
    device, width = prompts.ids.device, prompts.ids.shape[1]
    rows, places = prompts.distinct()
    if plan.lone_rows_see_padding and len(rows) == 1 < len(places) and prompts.starts[0]:
        rows = rows.repeat(2)
    try:
        with _each_picture_once(model, prompts, rows):
            logits, step = _first_token(model, forward, prompts.of(rows))
    except Unsupported:  # the features could not be handed on, so each prompt encodes its own pictures
        logits, step = _first_token(model, forward, prompts.of(rows))
    name = next((name for name in _CACHES if step.get(name) is not None), None)
    if name is None:
        raise Unsupported("it keeps no cache")
    layers = mixer_states.take_keys_and_values(step[name], functools.partial(_end_to_end, width))
    of_row, starts = devices.upload_all(device, places, prompts.starts[:, None])
    found = Prefilled(
        logits[of_row.to(logits.device)],
        layers,
        places=of_row[:, None] * width + torch.arange(width, device=device),
        tokens=len(rows) * width,
    )
    # Qwen's models remember each row's shift. Some releases read it in a step, and some in a later pass.
    positions, deltas = step.get("position_ids"), getattr(model.base_model, "rope_deltas", None)
    if isinstance(deltas, Tensor) and len(deltas) == len(rows):
        model.base_model.rope_deltas = deltas[of_row.to(deltas.device)]
        positions = width + deltas if positions is None else positions
    if positions is not None:
        positions = positions[..., -1:].expand(*positions.shape[:-2], len(rows), 1).to(device)
        found.shifts = positions.index_select(-2, of_row) - (width - starts)
    elif layers:
        raise Unsupported("it counts its positions by itself")
    if plan.mixers:
        found.states = mixer_states.MixerStates(name, step, len(rows), of_row, starts)
    return found


def _first_token(
    model: Any, forward: Callable[..., Any], inputs: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Any]]:
    """Its logits, and the arguments with which `generate` would call the model for the second."""
    logits: list[Tensor] = []
    step: dict[str, Any] = {}

    @functools.wraps(forward)
    def watched(**arguments: Any) -> Any:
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
def _each_picture_once(model: Any, prompts: Prompts, rows: np.ndarray) -> Iterator[None]:
    """For prompts that differ and show the same picture. The model gets them all, to count positions."""
    letters = prompts.spelling.letters[rows]
    encoder = models.holder_of(model, _ENCODE)
    if encoder is None or len(prompts.spelling.shown(letters)) == len(prompts.spelling.pictures):
        yield
        return
    own = getattr(encoder, _ENCODE)
    with features.once_each(model, prompts.spelling, letters.ravel(), always=False) as distinct:
        encode_and_spread = getattr(encoder, _ENCODE)

        @functools.wraps(own)
        def encode(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(inspect.signature(own).parameters, args, strict=False)) | kwargs
            return encode_and_spread(**{name: distinct.get(name, value) for name, value in given.items()})

        with overriding(encoder, _ENCODE, encode):
            yield


def _end_to_end(width: int, states: Tensor) -> Tensor:
    """[prompts, heads, tokens, size] as [1, heads, prompts * width, size]. A window has the last."""
    whole = torch.nn.functional.pad(states.transpose(0, 1), (0, 0, width - states.shape[2], 0))
    return whole.flatten(1, 2)[None]
