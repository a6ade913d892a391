"""In half precision, the probe must refuse a fault and accept rounding."""

import dataclasses

import pytest
import torch

import tiny
from regraft.core import notices
from regraft.engine.attention.packed import PackedAttention
from regraft.engine.device import torch_rms_norm
from regraft.engine.errors import Unsupported
from regraft.engine.probe import planner
from regraft.engine.probe.readings import TrainersHead
from regraft.engine.scoring import scorer
from tiny import CPU

precisions = pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])


def model(precision, kind="qwen2", **traits):
    made = tiny.model(kind, **traits)
    if precision != "autocast":
        return made.to(getattr(torch, precision))
    made.forward = torch.autocast("cpu", torch.bfloat16)(made.forward)
    return made


def with_gradient(value, change):
    value = value.clone()
    if value.requires_grad:
        value.register_hook(change)
    return value


def spoil_scores(monkeypatch, tier, temperature=1.0, gradient=1.0):
    score = scorer.score

    def spoilt(model, plan, batch, request):
        if plan.tier != tier:
            return score(model, plan, batch, request)
        scores = score(model, plan, batch, dataclasses.replace(request, temperature=temperature))
        scores.values["log_probs"] = with_gradient(scores.values["log_probs"], lambda grad: grad * gradient)
        return scores

    monkeypatch.setattr(scorer, "score", spoilt)


@pytest.mark.sampled
@precisions
@pytest.mark.parametrize("scale", [0.44, 0.95, 1.05, 1.56])
@pytest.mark.parametrize("fault", ["temperature", "gradient"])
def test_a_wrong_scale_is_refused_in_either_tier(fault, scale, precision, monkeypatch):
    with monkeypatch.context() as spoiling:
        spoil_scores(spoiling, "packed", **{fault: scale})
        assert planner.plan_for(model(precision), CPU).tier == "rows"
    spoil_scores(monkeypatch, "rows", **{fault: scale})
    with pytest.raises(Unsupported, match="with the tiled head, its"):
        planner.plan_for(model(precision), CPU)


@precisions
def test_a_trainers_head_with_another_temperature_is_refused(precision):
    def head(temperature):
        def score(made, batch):
            logits = made(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits
            log_probs = (logits[:, :-1].float() / temperature).log_softmax(-1)
            return log_probs.gather(2, batch.input_ids[:, 1:, None])[..., 0], None

        return TrainersHead(score, 1.0)

    made = model(precision)
    assert planner.plan_for(made, CPU, trainers_head=head(1.0)).tier == "packed"
    for temperature in (0.95, 0.98, 1.02):
        with pytest.raises(Unsupported, match="the trainer's head differs"):
            planner.plan_for(made, CPU, trainers_head=head(temperature))


@precisions
def test_attention_that_loses_a_part_of_the_keys_gradient_is_refused(precision, monkeypatch):
    attend = PackedAttention.__call__

    def spoilt(self, backend, query, key, value):
        return attend(self, backend, query, with_gradient(key, lambda grad: 0.44 * grad), value)

    monkeypatch.setattr(PackedAttention, "__call__", spoilt)
    assert "its gradients would differ" in planner.plan_for(model(precision), CPU).reason


@precisions
def test_a_fused_layer_with_a_wrong_gradient_is_left_out(precision, use_kernels):
    use_kernels(rms_norm=lambda *a: with_gradient(torch_rms_norm(*a), lambda grad: 1.05 * grad))
    assert planner.plan_for(model(precision), CPU).fusion.kinds == {"rotary embedding"}
    notices.clear()


@pytest.mark.sampled
@precisions
@pytest.mark.parametrize("gpu", ["0", "1"])
@pytest.mark.parametrize(
    "traits",
    [{"initializer_range": 0.5}, {"kind": "mixtral"}, {"kind": "qwen3", "num_hidden_layers": 8}],
    ids=["noisy", "experts", "deep"],
)
def test_rounding_alone_refuses_nothing(traits, gpu, precision, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    plan = planner.plan_for(model(precision, **traits), CPU)
    assert plan.tier == "packed" and plan.fusion.kinds >= {"norms", "rotary embedding"}
