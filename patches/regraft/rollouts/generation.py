"""`model.generate`, with the same arguments and the same result, on the faster forward pass."""

import copy
from typing import Any

import torch

from regraft.rollouts import linears
from regraft.rollouts.decoding import Decoder
from regraft.scoring import models
from regraft.scoring.plan import Plan


@torch.no_grad()
def generate(model: Any, plan: Plan, inputs: dict[str, Any]) -> tuple[Any, int]:
    """The result of `model.generate(**inputs)`, and the number of tokens that were computed for it."""
    config = copy.deepcopy(inputs["generation_config"])
    config.use_cache, config.cache_implementation = False, None
    ends = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
    language_model = models.language_model(model)
    decoder = Decoder(language_model, plan, inputs["attention_mask"], ends)
    faster = linears.overrides(language_model) if plan.replaces_linears else []
    with decoder.installed(), models.overriding_all(faster):
        return model.generate(**inputs | {"generation_config": config}), decoder.tokens
