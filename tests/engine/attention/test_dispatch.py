"""Attention backends that change in the middle of a run."""

import functools
from unittest import mock

import pytest
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen2 import modeling_qwen2

import regraft
import tiny
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer


@pytest.fixture(autouse=True)
def stock_tables(monkeypatch):
    monkeypatch.setattr(modeling_qwen2, "eager_attention_forward", modeling_qwen2.eager_attention_forward)
    tables = ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping
    with mock.patch.dict(tables[0]), mock.patch.dict(tables[1]):
        yield
        regraft.unpatch()


def sharper(function):
    @functools.wraps(function)
    def attend(module, query, *args, **options):
        return function(module, 2 * query, *args, **options)

    return attend


def assert_packed_and_exact(model):
    batch, plan = tiny.two_groups(), planner.plan_for(model, tiny.CPU)
    scores = scorer.score(model, plan, batch, Request())
    assert scores.tier == "packed"
    own = tiny.own_log_probs(model, batch)
    tiny.assert_near(scores["log_probs"], own)
    tiny.assert_near(tiny.gradient(model, scores["log_probs"]), tiny.gradient(model, own))
    return plan


@pytest.mark.sampled
@pytest.mark.parametrize("gpu", ["0", "1"])
@pytest.mark.parametrize("wraps_ours", [False, True])
@pytest.mark.parametrize("way", ["register", "override", "eager"])
def test_a_new_function_is_used_and_outlives_unpatching(way, wraps_ours, gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    name, table = ("eager_attention_forward", vars(modeling_qwen2))
    if way != "eager":
        name, table = "sdpa", ALL_ATTENTION_FUNCTIONS
    model, stock = tiny.model(attention=name.partition("_")[0]), table[name]
    assert_packed_and_exact(model)
    new = sharper(table[name] if wraps_ours else stock)
    (table.register if way == "register" else table.__setitem__)(name, new)
    assert_packed_and_exact(model)
    regraft.unpatch()
    assert table[name] is new


def test_the_same_code_registered_again_needs_no_new_probe():
    model, plans = tiny.model(), []
    for _ in range(2):  # as loading a second model with a kernel from the Hub does
        ALL_ATTENTION_FUNCTIONS.register("sdpa", functools.partial(sdpa_attention_forward))
        plans.append(assert_packed_and_exact(model))
    assert plans[0] is plans[1]


def test_the_implementation_can_be_switched_and_switched_back():
    model = tiny.model()
    for name in ("sdpa", "eager", "sdpa"):
        model.config._attn_implementation = name
        assert_packed_and_exact(model)
    regraft.unpatch()
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


def test_a_known_plan_takes_no_walk_through_the_layers():
    model = tiny.model(lora={})
    plan = planner.plan_for(model, tiny.CPU)
    for layer in model.base_model.model.model.layers:
        layer.named_modules = None
    assert planner.plan_for(model, tiny.CPU) is plan
