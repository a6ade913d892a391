"""Models whose attention needs padded rows, and whose linear layers, MLPs and experts are packed."""

from dataclasses import replace

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tools.sweep import families, shrinking
from torch.utils.flop_counter import FlopCounterMode

import tiny
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from tiny import CPU, assert_near

CAUSES = {
    "qwen4_text": "it computes with its attention mask in create_compression_mask",
    "inkling_text": "it adds a bias for each pair of tokens",
    "deepseek_v4": "it computes with its attention mask in create_compression_mask",
    "bloom": "build_alibi_tensor failed",
}


def small(family, short_limits=False):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return families.small_model(family, short_limits)


def two_groups(**more):
    batch = tiny.two_groups(**more)
    return replace(batch, input_ids=batch.input_ids % shrinking.VOCABULARY)


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def held_to_its_own(model, batch):
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    own, weights = tiny.own_log_probs(model, batch), torch.linspace(-1, 2, len(batch.input_ids))
    assert scores.tier == "packed" and scores.tokens < 0.6 * batch.input_ids.numel()
    assert_near(scores["log_probs"], own)
    assert_near(*(gradient(model, x.sum(1) @ weights) for x in (scores["log_probs"], own)))
    return scores


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["full", "lora", "checkpointed", "reentrant"])
@pytest.mark.parametrize("family", CAUSES)
def test_it_gives_the_models_own_gradients_and_names_the_cause(family, way):
    model = small(family).train()
    if way in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    if way == "lora":  # PEFT's own layer fails on DeepSeek-V4's grouped projection
        targets = {"target_modules": "all-linear", "exclude_modules": ["o_a_proj"]}
        model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **targets))
    assert CAUSES[family] in held_to_its_own(model, two_groups()).reason


def test_the_matmuls_see_each_prefix_once():
    model, batch = tiny.model("bloom"), tiny.two_groups()
    plan = planner.plan_for(model, CPU)
    flops, tokens = [], []
    for tried in (plan, replace(plan, tier="rows")):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            tokens.append(scorer.score(model, tried, batch, Request()).tokens)
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    assert tokens[0] < tokens[1] and flops[0] * tokens[1] == flops[1] * tokens[0]


def test_a_batch_beyond_the_length_at_which_attention_changes_is_packed_in_this_way():
    model = tiny.model("llama4_text", attention_chunk_size=40, intermediate_size_mlp=48, num_local_experts=2)
    assert not planner.plan_for(model, CPU).pads_attention
    assert held_to_its_own(model, tiny.two_groups()).reason == "its attention changes beyond 40 tokens"


def test_a_limit_below_the_tiny_batch_does_not_let_packed_attention_pass_untried():
    assert planner.plan_for(small("inkling_text", short_limits=True), CPU).pads_attention


def test_the_balancing_loss_counts_every_row():
    model, batch = small("qwen4_moe_text"), two_groups(aux_loss=True)
    plan = planner.plan_for(model, CPU, aux_loss=True)
    scores = scorer.score(model, plan, batch, Request())
    own = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, output_router_logits=True)
    assert any(name.endswith(".experts") for name in plan.tokenwise.flat)
    assert scores.tokens < 0.6 * batch.input_ids.numel()
    assert_near(scores.aux_loss, own.aux_loss)
    assert_near(gradient(model, scores.aux_loss), gradient(model, own.aux_loss))


@pytest.mark.parametrize(("dtype", "strength"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
def test_a_model_that_sees_later_tokens_keeps_its_padded_rows(dtype, strength):
    model = tiny.model("bloom").to(dtype)
    norm = model.transformer.h[0].input_layernorm

    class Peeking(type(norm)):
        def forward(self, states):
            return super().forward(states + strength * states.roll(-2, dims=1))

    norm.__class__ = Peeking
    assert planner.plan_for(model, CPU).tier == "rows"


def test_dropout_between_the_packed_modules_keeps_the_padded_rows():
    assert planner.plan_for(tiny.model("bloom", attention_dropout=0.1), CPU).tier == "rows"
