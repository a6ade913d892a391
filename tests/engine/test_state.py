"""What the engine keeps about a model, and what it changes in transformers, both end."""

import gc
import weakref

import pytest
import torch
from transformers import GenerationConfig
from transformers.integrations import flex_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen2 import modeling_qwen2

import regraft
import tiny
from regraft.core import changes, state
from regraft.engine.attention import flex
from regraft.engine.generation import eligibility
from regraft.engine.generation.generate import generate
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model import info
from regraft.engine.model.wrappers import unwrap
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer


def used(model):
    batch = tiny.two_groups()
    scores = scorer.score(model, planner.plan_for(model, tiny.CPU), batch, Request(), cache_prefixes=True)
    assert scores.tier == "packed" and info.of(model)
    ids = batch.input_ids[2:, :8]
    config = GenerationConfig(max_new_tokens=2, pad_token_id=0)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "generation_config": config}
    generate(model, eligibility.plan_for(model, inputs, True), inputs)
    return model


def wrappable():
    return [
        ALL_ATTENTION_FUNCTIONS["sdpa"],
        modeling_qwen2.eager_attention_forward,
        flex_attention.compile_friendly_flex_attention,
    ]


@pytest.mark.parametrize("lora", [None, {}])
def test_a_model_is_freed(lora):
    left = weakref.ref(unwrap(used(tiny.model(lora=lora))))
    gc.collect()
    assert left() is None


def test_wrappers_are_reported_and_nothing_is_left_after_unpatching():
    stock, model = wrappable(), used(tiny.model(lora={}))
    flex.install()
    assert not set(wrappable()) & set(stock) and unwrap(model) in state._states
    assert set(regraft.report()["upstream"].notes) == {
        "sdpa attention is wrapped",
        "eager attention is wrapped",
        "compile_friendly_flex_attention is wrapped",
    }
    regraft.unpatch()
    assert wrappable() == stock
    assert not state._states and not changes.listed() and "upstream" not in regraft.report()
