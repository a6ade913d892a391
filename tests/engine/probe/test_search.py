import copy

import pytest
import torch

import tiny
from regraft.engine.errors import Unsupported
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner, search
from regraft.engine.probe.readings import Reader, TrainersHead
from regraft.engine.scoring import scorer
from tiny import CPU, assert_near


def shift_tokens(model, strength):
    """An unlisted family whose layer looks at the token before, as RWKV's do."""

    mlp = model.model.layers[0].mlp

    class Shifting(type(mlp)):
        def forward(self, states):
            return super().forward(states + strength * torch.nn.functional.pad(states, (0, 0, 1, -1)))

    mlp.__class__ = Shifting
    return model


@pytest.mark.parametrize(("dtype", "strength"), [(torch.float32, 0.01), (torch.bfloat16, 0.05)])
def test_a_module_that_mixes_tokens_outside_attention_gets_no_packed_tokens(dtype, strength):
    assert planner.plan_for(tiny.model().to(dtype), CPU).tier == "packed"
    plan = planner.plan_for(shift_tokens(tiny.model().to(dtype), strength), CPU)
    assert plan.pads_attention and "model.layers.0.mlp" not in plan.tokenwise.by_row
    assert {"model.layers.0.mlp.up_proj", "model.layers.1.mlp"} <= set(plan.tokenwise.by_row)


def test_the_padded_tier_is_exact_for_such_a_model():
    model, batch = shift_tokens(tiny.model(), 1.0), tiny.two_groups()
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    own = tiny.own_log_probs(model, batch)
    assert scores.reason == "the tokens in its padding change its results"
    assert_near(tiny.gradient(model, scores["log_probs"]), tiny.gradient(model, own))


def after_the_head(model, change):
    forward = model.forward

    def changed(**inputs):
        output = forward(**inputs)
        output.logits = change(output.logits)
        return output

    model.forward = changed
    return model


def test_a_scale_and_a_cap_are_found_without_reading_the_config():
    plan = planner.plan_for(after_the_head(tiny.model(), lambda x: 4 * torch.tanh(x / 10)), CPU)
    assert plan.tier == "packed"
    assert (plan.transform.scale, plan.transform.cap) == pytest.approx((0.4, 4.0))


def test_any_other_change_to_the_logits_runs_stock():
    with pytest.raises(Unsupported, match="with the tiled head, its"):
        planner.plan_for(after_the_head(tiny.model(), lambda x: x + x.clamp(-2, 2) ** 3), CPU)


def test_a_window_wider_than_the_tiny_batch_is_honoured():
    model = tiny.model("mistral", sliding_window=20)
    batch = tiny.two_groups()
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    assert (scores.tier, model.config.sliding_window) == ("packed", 20)
    assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))


def test_a_window_in_the_config_that_the_model_ignores_is_ignored():
    model, batch = tiny.model("llama", sliding_window=6), tiny.two_groups()
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    assert scores.tier == "packed"
    assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))


def test_probing_and_scoring_leave_no_trace():
    model = tiny.model(lora={"lora_dropout": 0.5}).train()
    model.gradient_checkpointing_enable()
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)

    def state():
        modules = [
            (m.training, set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]
        weights = [(w.requires_grad, w.grad.sum().item(), w.sum().item()) for w in model.parameters()]
        return modules, weights, copy.deepcopy(model.config.to_dict())

    model(input_ids=tiny.two_groups().input_ids)  # transformers sets some things up on the first call
    before, random_state = state(), torch.get_rng_state()
    plan = planner.plan_for(model, CPU)
    assert (plan.tier, "LoRA" in plan.fusion.kinds, plan.trims_last_layer) == ("packed", True, True)
    assert torch.equal(torch.get_rng_state(), random_state)
    scorer.score(model, plan, tiny.two_groups(), Request())
    assert state() == before


def test_positions_stay_where_only_an_untrained_norm_makes_them_look_free():
    model, batch = tiny.model("hunyuan_v1_dense"), tiny.two_groups()
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    assert scores.tier == "packed"
    assert_near(
        tiny.gradient(model, scores["log_probs"]), tiny.gradient(model, tiny.own_log_probs(model, batch))
    )


def test_a_model_that_adds_its_own_terms_to_the_mask_is_not_packed():
    assert "computes with its attention mask" in planner.plan_for(tiny.model("doge"), CPU).reason


@pytest.mark.parametrize(("family", "tier"), [("phimoe", "rows"), ("mixtral", "packed")])
def test_a_router_that_samples_in_training_keeps_stocks_shapes(family, tier):
    model = tiny.model(family, num_local_experts=4, router_jitter_noise=0.0)
    random_state = torch.get_rng_state()
    assert planner.plan_for(model, CPU).tier == tier
    assert torch.equal(torch.get_rng_state(), random_state)


def test_half_precision_allows_for_the_models_own_noise_up_to_a_limit():
    def tolerance(spread, dtype):
        trial = search.Search(Reader(tiny.model(initializer_range=spread).to(dtype), CPU, False, 1.0), None)
        trial.run()
        return trial.tolerance

    assert tolerance(0.02, torch.bfloat16) == 0.1 < tolerance(2.0, torch.bfloat16) <= 0.2
    assert tolerance(2.0, torch.float32) == 5e-4


@pytest.mark.parametrize(("order", "trials"), [((True, False), 1), ((False, True), 2)])
def test_a_trainers_head_that_agreed_with_gradients_is_not_tried_again_without(order, trials):
    model, tried = tiny.model(), []

    def score(model, batch):
        tried.append(batch)
        logits = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits
        return logits[:, :-1].log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0], None

    for gradients in order:
        with torch.set_grad_enabled(gradients):
            assert planner.plan_for(model, CPU, trainers_head=TrainersHead(score, 1.0)).tier == "packed"
    assert len(tried) == trials
