"""Models as users really have them: changed after loading, dispatched, with unusual adapters, and pickled."""

import io

import peft
import pytest
import torch
from accelerate import dispatch_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING

import tiny
from parity.checks import same_run
from parity.traits import GEMMA_4, GEMMA_EXPERTS, MIXED_LAYERS, SHARED_KV
from regraft.engine.graphs import replay
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model import adapters
from regraft.engine.probe import planner
from regraft.engine.scoring import cost_model, scorer
from regraft.trials import Case, train
from regraft.trials.models import load_model

WHERE = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj", "down_proj"]}
MIXES, DRAWS = "mixes the tokens", "draws random numbers or reads the whole batch"
ADAPTERS = {
    "Lily": (lambda: peft.LilyConfig(**WHERE), MIXES),
    "PVeRA": (lambda: peft.PveraConfig(r=4, **WHERE), DRAWS),
    "MonteCLoRA": (lambda: peft.LoraConfig(monteclora_config=peft.MontecloraConfig(), **WHERE), DRAWS),
    "VeLoRA": (lambda: peft.LoraConfig(velora_config=peft.VeloraConfig(num_groups=4), **WHERE), DRAWS),
    "LoHa, rank dropout": (lambda: peft.LoHaConfig(rank_dropout=0.5, **WHERE), DRAWS),
    "LoHa": (lambda: peft.LoHaConfig(**WHERE), None),
    "IA3": (lambda: peft.IA3Config(feedforward_modules=["down_proj"], **WHERE), None),
    "VeRA, dropout": (lambda: peft.VeraConfig(r=4, vera_dropout=0.5, **WHERE), None),
    "DoRA": (lambda: peft.LoraConfig(use_dora=True, **WHERE), None),
}


def needs(model_type):
    return pytest.mark.skipif(model_type not in CONFIG_MAPPING, reason=f"transformers has no {model_type}")


def assert_packed_as_its_own(model):
    batch = tiny.two_groups()
    scores = scorer.score(model, planner.plan_for(model, tiny.CPU), batch, Request())
    assert scores.tier == "packed"
    tiny.assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_that_reads_the_batch_or_draws_is_found_without_a_trace(name):
    config, reason = ADAPTERS[name]
    model = peft.get_peft_model(tiny.model(), config())
    before, random_state = {key: x.clone() for key, x in model.state_dict().items()}, torch.get_rng_state()
    with model.disable_adapter():  # as when the reference is scored first
        found = adapters.obstacle(model)
    assert reason in found if reason else found is None
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(x, before[key]) for key, x in model.state_dict().items())


def test_such_an_adapter_is_found_before_it_is_switched_on():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(**WHERE))
    model.add_adapter("later", ADAPTERS["MonteCLoRA"][0]())
    assert DRAWS in adapters.obstacle(model)


@pytest.mark.parametrize(("name", "trainer"), [("Lily", "grpo"), ("PVeRA", "dpo")])
def test_such_an_adapter_gets_stocks_update(name, trainer):
    same_run(Case(trainer, arguments={"peft_config": ADAPTERS[name][0]()}, steps=3), expected="stock")


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma2", "mistral"])
def test_the_window_is_the_masks_also_when_it_changes_after_the_probe(kind):
    model = tiny.model(kind, sliding_window=8, **({} if kind == "mistral" else MIXED_LAYERS))
    model.config.attn_logit_softcapping = None
    for window in (8, 14, 5):
        model.config.sliding_window = window
        assert_packed_as_its_own(model)


@pytest.mark.sampled(most=1)
@needs("gemma4_text")
@pytest.mark.parametrize("more", [SHARED_KV, GEMMA_EXPERTS], ids=["shared KV", "experts"])
def test_gemma_4_is_packed_and_replayed(more, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "1")
    case = Case("grpo", "gemma4_text", GEMMA_4 | more, completion=(30, 40), steps=1, accumulation=1, batch=8)
    _, patched = same_run(case)
    assert patched.report["grpo-rollouts"].counts["replayed steps"]


def test_a_failing_estimate_leaves_the_run_to_stock(monkeypatch):
    monkeypatch.setattr(cost_model, "widths", lambda config: 1 / 0)
    _, patched = same_run(Case("dpo", steps=1), expected="stock")
    assert any("ZeroDivisionError" in note for note in patched.report["dpo"].notes)


@needs("deepseek_v32")
def test_the_probe_never_indexes_out_of_range():
    outside = []

    class Bounds(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            try:
                return operator(*args, **kwargs or {})
            except (IndexError, RuntimeError) as error:
                outside.append(error)
                raise

    sizes = {
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_nope_head_dim": 4,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
    }
    sizes |= {"index_head_dim": 8, "index_n_heads": 2, "first_k_dense_replace": 2, "num_key_value_heads": 4}
    with Bounds():
        plan = planner.plan_for(tiny.model("deepseek_v32", **sizes), tiny.CPU)
    assert (plan.pads_attention, outside) == (True, [])


def test_device_hooks_are_not_the_users_code():
    case = Case("dpo", "qwen3", steps=1, accumulation=1)
    model = dispatch_model(load_model(case), {"": "cpu"}, force_hooks=True)
    del model.hf_device_map  # or a CPU may not train it
    assert train(case.but(arguments={"model": model}), patched=True).report["dpo"].counts["packed"]


def test_a_whole_model_pickles_after_a_fused_pass():
    model, stored = tiny.model("qwen3"), io.BytesIO()
    assert_packed_as_its_own(model)
    assert "rotary embedding" in planner.plan_for(model, tiny.CPU).fusion.kinds
    torch.save(model, stored)
    stored.seek(0)
    assert_packed_as_its_own(torch.load(stored, weights_only=False))


def test_decoding_stays_replayed_under_inference_mode(monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "1")
    with torch.inference_mode():
        table = torch.arange(6.0).view(2, 3)
        replayed, _ = replay.capture(lambda: table.T.reshape(6).to(torch.float64), tiny.CPU)
        table += 1
    assert replayed.replay().tolist() == [1, 4, 2, 5, 3, 6]
