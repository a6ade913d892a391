"""`model.generate`, with the same arguments and the same result, on the faster forward pass."""

import copy
from collections import Counter
from typing import Any

import torch

from regraft.engine import models
from regraft.engine.generation.decoding import Decoder
from regraft.engine.generation.prompts import Prompts
from regraft.engine.media import spelling
from regraft.engine.scoring.plan import Plan

_DEFAULT_LENGTH = 20  # of transformers, which counts it from the prompt's end


@torch.no_grad()
def generate(model: Any, plan: Plan, inputs: dict[str, Any]) -> tuple[Any, Counter[str]]:
    """The result of `model.generate(**inputs)`, and counts of what was computed for it."""
    config = copy.deepcopy(inputs["generation_config"])
    config.use_cache, config.cache_implementation = False, None
    ends = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
    language_model = models.language_model(model)
    decoder = Decoder(language_model, plan, Prompts(language_model, inputs), ends, longest(model, inputs))
    # The decoder has the pictures and token types. Given them, the loop would encode every row's.
    text = {name: value for name, value in inputs.items() if name not in spelling.NAMES}
    has_callbacks = bool(inputs.get("logits_processor") or inputs.get("stopping_criteria"))
    with decoder.installed(watches=has_callbacks and not plan.sharded):
        result = model.generate(**text | {"generation_config": config})
    return result, decoder.counts


def longest(model: Any, inputs: dict[str, Any]) -> int:
    """The most columns that the result can have."""
    config, width = inputs["generation_config"], inputs["attention_mask"].shape[1]
    if config.max_new_tokens is None:  # the model's own limits then count, and after them transformers'
        config, _ = models.language_model(model)._prepare_generation_config(config)
    if config.max_new_tokens is not None:
        return width + config.max_new_tokens
    return config.max_length + width * (config.max_length == _DEFAULT_LENGTH)
