import dataclasses

import pytest
import torch

import tiny
from regraft.engine.cpu import attention
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import lm_head, scorer
from tiny import CPU, assert_near

MODELS = {
    "plain": {},
    "eager": {"attention": "eager"},
    "lora": {"lora": {}},
    "lora on the head": {"lora": {"target_modules": ["q_proj", "lm_head"]}},
    "a copy of the head": {"lora": {"modules_to_save": ["lm_head"]}},
    "dora": {"lora": {"use_dora": True}},
    "window": {"kind": "mistral", "sliding_window": 6},
    "soft caps": {
        "kind": "gemma2",
        "attention": "eager",
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "absolute positions": {"kind": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "dynamic rope": {
        "kind": "llama",
        "max_position_embeddings": 16,
        "rope_scaling": {"rope_type": "dynamic", "factor": 4.0},
    },
}


def score(model, batch, **options):
    return scorer.score(model, planner.plan_for(model, CPU), batch, Request(), **options)


@pytest.mark.sampled
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", MODELS)
def test_packed_values_and_gradients_are_the_models_own(name, reentrant, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_PER_CALL", 5)
    model, batch = tiny.model(**MODELS[name]).train(), tiny.two_groups()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    scores = score(model, batch)
    own = tiny.own_log_probs(model, batch)
    assert scores.tier == "packed"
    assert scores.tokens <= 17 + 23 + 20
    assert_near(scores["log_probs"], own)
    assert_near(tiny.gradient(model, scores["log_probs"]), tiny.gradient(model, own))


@pytest.mark.parametrize(
    ("name", "tokens"), [("plain", 12 + 5 + 11 + 16), ("absolute positions", 17 + 23 + 16)]
)
def test_a_system_prompt_is_shared_only_where_positions_may_shift(name, tokens):
    assert score(tiny.model(**MODELS[name]), tiny.two_groups()).tokens == tokens


def test_a_batch_just_at_the_rotary_limit_keeps_the_frequencies_of_a_wider_one():
    batch = tiny.two_groups()
    width = batch.input_ids.shape[1]
    model = tiny.model(**MODELS["dynamic rope"] | {"max_position_embeddings": width})
    model(input_ids=batch.input_ids.repeat(1, 2))
    scores = score(model, batch)
    model(input_ids=batch.input_ids.repeat(1, 2))
    assert scores.tier == "packed"
    assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))


def test_a_trained_copy_of_the_head_is_tiled_as_a_matrix_and_the_reference_keeps_the_original(monkeypatch):
    monkeypatch.setattr(lm_head.LogProbHead, "through_module", None)
    model, batch = tiny.model(**MODELS["a copy of the head"]), tiny.two_groups()
    model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(2)
    assert_near(score(model, batch)["log_probs"], tiny.own_log_probs(model, batch))
    with model.disable_adapter():
        assert_near(score(model, batch)["log_probs"], tiny.own_log_probs(model, batch))


def test_the_last_layer_computes_only_what_is_read():
    model, batch = tiny.model(), tiny.two_groups()
    plan, lengths = planner.plan_for(model, CPU), []
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    scorer.score(model, plan, batch, Request())
    assert lengths == [44, 2 + 16]


@pytest.mark.parametrize("name", ["plain", "window", "absolute positions"])
def test_a_later_pass_reuses_the_prompts(name):
    model, first = tiny.model(**MODELS[name]), tiny.two_groups()
    ids = torch.where(first.scored, (first.input_ids + 1) % tiny.VOCABULARY, first.input_ids)
    second = dataclasses.replace(first, input_ids=ids)
    cache = score(model, first, cache_prefixes=True).prefix_cache
    with torch.no_grad():
        scores = score(model, second, reuse=cache)
        assert_near(scores["log_probs"], tiny.own_log_probs(model, second))
    assert scores.tokens <= second.scored.sum()


@pytest.mark.parametrize("idle", [[False, True, True, False], [False, True, False, True]])
def test_idle_rows_are_scored_outside_the_backward_pass(idle):
    model, idle = tiny.model(), torch.tensor(idle)
    batch, with_gradients = tiny.two_groups(no_grad_rows=idle), []
    own = tiny.own_log_probs(model, batch)
    plan = planner.plan_for(model, CPU)
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: with_gradients.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    scores = scorer.score(model, plan, batch, Request())
    assert scores.no_grad_rows == 2
    assert with_gradients[0] < 44 and with_gradients[1:] == [0]
    assert_near(scores["log_probs"], own)
    assert_near(tiny.gradient(model, scores["log_probs"], ~idle), tiny.gradient(model, own, ~idle))


@pytest.mark.parametrize(
    "change", [{"no_grad_rows": torch.ones(4)}, {"scored": torch.zeros(4, 32, dtype=torch.bool)}]
)
def test_with_nothing_to_learn_every_gradient_is_zero_and_none_is_missing(change):
    model = tiny.model()
    scores = score(model, dataclasses.replace(tiny.two_groups(), **change))
    assert scores.tier == "packed"
    assert not tiny.gradient(model, scores["log_probs"]).any()


def test_a_shared_token_counts_once_per_row_in_the_balancing_loss():
    model, batch = tiny.model("mixtral", num_local_experts=4), tiny.two_groups(aux_loss=True)
    scores = scorer.score(model, planner.plan_for(model, CPU, aux_loss=True), batch, Request())
    own = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, output_router_logits=True)
    assert (scores.tier, scores.tokens) == ("packed", 12 + 5 + 11 + 20)
    routers = [weight for name, weight in model.named_parameters() if name.endswith("gate.weight")]
    assert_near(scores.aux_loss, own.aux_loss)
    assert_near(*(torch.cat(torch.autograd.grad(side.aux_loss, routers)) for side in (scores, own)), 1e-4)


def test_a_row_with_a_hole_is_scored_padded():
    model, batch = tiny.model(), tiny.two_groups()
    batch.attention_mask[0, 15] = 0
    scores = score(model, batch)
    assert (scores.tier, scores.reason) == ("rows", "a row has padding between its tokens")
    assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))


@pytest.mark.parametrize("idle", [None, torch.tensor([True, False, False, True, False])])
def test_rows_that_begin_alike_get_the_same_bits_there(idle, monkeypatch):
    """Agreements of one or two tokens are too short to be shared, and tiles differ in their rounding."""
    monkeypatch.setattr(lm_head, "tile_rows", lambda *_: 7)
    model, prompt = tiny.model(), tiny.words(9, 0)
    starts = [[5, 6, 7], [5, 6, 8], [9, 6, 7], [5, 4, 7], [5, 6, 7]]
    batch = tiny.padded(
        [prompt] * 5, [s + tiny.words(3 + n, n) for n, s in enumerate(starts)], no_grad_rows=idle
    )
    request = Request(extras=frozenset(["entropy"]))
    scores, own = (
        scorer.score(model, planner.plan_for(model, CPU), batch, request),
        tiny.own_log_probs(model, batch),
    )
    assert scores.tier == "packed"
    for column in range(8, 12):
        for name, seen in (("entropy", column + 1), ("log_probs", column + 2)):
            alike = (batch.input_ids[:, None, :seen] == batch.input_ids[:, :seen]).all(-1)
            values = scores[name][:, column]
            assert torch.equal(values[:, None] == values, alike)
    weights = torch.linspace(1, 2, 5) * (1 if idle is None else ~idle)
    assert_near(scores["log_probs"], own)
    assert_near(tiny.gradient(model, scores["log_probs"], weights), tiny.gradient(model, own, weights))
