"""An optimization is taken only where it repays its launches, and keeps no more than packing frees."""

import dataclasses

import pytest
import torch
import transformers

import tiny
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import cost_model, scorer
from tiny import CPU, assert_near

GPU = torch.device("meta")  # any device but a CPU is bound by its launches


def qwen3(hidden, heads, inner):
    config = transformers.Qwen3Config(
        hidden_size=hidden, num_attention_heads=heads, num_key_value_heads=8, intermediate_size=inner
    )
    return cost_model.Sizes(**cost_model.widths(config), stored=2, checkpoints=True)


def score(model, batch, **options):
    return scorer.score(model, planner.plan_for(model, CPU), batch, Request(), **options)


def test_an_idle_group_repays_a_pass_only_in_a_large_model():
    small, large = qwen3(1024, 16, 3072), qwen3(4096, 32, 12288)
    assert not small.repays_extra_pass(GPU, 1800) and large.repays_extra_pass(GPU, 1800)
    assert not large.repays_extra_pass(GPU, 200) and small.repays_extra_pass(GPU, 20_000)
    assert small.repays_extra_pass(CPU, 1)


def test_one_pass_serves_two_where_it_pays_and_fits():
    small, large = qwen3(1024, 16, 3072), qwen3(4096, 32, 12288)
    usual = cost_model.JointPass(padded=5600, tokens=5500, scored=2500, added=1250)
    unpadded = dataclasses.replace(usual, padded=4250)
    assert small.joins(GPU, usual) and not small.joins(GPU, unpadded) and not large.joins(GPU, usual)
    assert not small.joins(CPU, usual)  # all keys can be reused
    assert large.joins(GPU, dataclasses.replace(usual, padded=5200, with_gradients=False))
    assert not large.joins(GPU, cost_model.JointPass(1300, 2550, 2500, 1250, with_gradients=False))


@pytest.mark.parametrize(("flops", "splits"), [(650e12, False), (1e6, True)])
def test_on_a_gpu_idle_rows_and_kv_reuse_wait_for_enough_arithmetic(flops, splits, as_gpu, monkeypatch):
    monkeypatch.setattr(cost_model, "_FLOPS", flops)
    model, live = tiny.model(), torch.tensor([True, False, True, False])
    batch = tiny.two_groups(no_grad_rows=~live)
    scores, own = score(model, batch), tiny.own_log_probs(model, batch)
    assert (scores.tier, scores.no_grad_rows) == ("packed", 2 * splits)
    assert_near(scores["log_probs"], own)
    assert_near(tiny.gradient(model, scores["log_probs"], live), tiny.gradient(model, own, live))
    assert (score(model, tiny.two_groups(), cache_prefixes=True).prefix_cache is not None) is splits


@pytest.mark.parametrize(("idle", "splits"), [([0, 1, 0, 1], True), ([0, 0, 1, 1], False)])
def test_a_prompt_that_live_rows_need_saves_nothing(idle, splits, as_gpu, monkeypatch):
    monkeypatch.setattr(cost_model.Sizes, "repays_extra_pass", lambda _, __, tokens: tokens > 11)
    assert bool(score(tiny.model(), tiny.two_groups(no_grad_rows=torch.tensor(idle))).no_grad_rows) is splits


@pytest.mark.parametrize(("idle", "kept"), [([0, 1, 0, 1], 12), ([0, 0, 0, 1], 12 + 10)])
def test_only_the_keys_that_idle_rows_read_are_kept(idle, kept, monkeypatch):
    sizes, real = [], scorer.PrefixCache.for_prefixes

    def watched(*arguments):
        sizes.append(len((cache := real(*arguments)).tokens))
        return cache

    monkeypatch.setattr(scorer.PrefixCache, "for_prefixes", watched)
    assert score(tiny.model(), tiny.two_groups(no_grad_rows=torch.tensor(idle))).no_grad_rows == sum(idle)
    assert sizes == [kept]


@pytest.mark.parametrize("padding", [0, 6, 18])
def test_kept_keys_fit_in_what_packing_frees(padding):
    model = tiny.model(num_key_value_heads=4)  # a token's keys and values are twice its checkpoint
    first = tiny.padded([tiny.words(30, 0), tiny.words(30 - padding, 1)], [tiny.words(4, 2)] * 2)
    ids = torch.where(first.scored, (first.input_ids + 1) % tiny.VOCABULARY, first.input_ids)
    second = dataclasses.replace(first, input_ids=ids)
    with torch.no_grad():
        plan = dataclasses.replace(planner.plan_for(model, CPU), trims_last_layer=False)  # which frees more
        earlier = scorer.score(model, plan, first, Request(), cache_prefixes=True)
        scores = score(model, second, reuse=earlier.prefix_cache)
        assert_near(scores["log_probs"], tiny.own_log_probs(model, second))
    held = (
        sum(states.nbytes for layer in earlier.prefix_cache.layers for states in layer)
        if earlier.prefix_cache
        else 0
    )
    assert held <= (first.input_ids.numel() - earlier.tokens) * 2 * 32 * 4
    assert (scores.tokens < earlier.tokens) is (padding == 18)  # a few keys are not worth a segment
