"""Fused layers against the modules that they stand for."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from accelerate.hooks import attach_align_device_hook
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen2 import modeling_qwen2

import tiny
from regraft import RegraftError
from regraft.core import notices
from regraft.emulation.kernels import swiglu_backward
from regraft.engine.kernels import fusion, rope
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model import structure
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from tiny import CPU, assert_near

pytestmark = pytest.mark.usefixtures("as_gpu")

EVERYTHING = set(fusion.KINDS)
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def trained(model):
    """Norms as they are after training: of all ones, a wrong weight or offset would not show."""
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            weight.data += torch.randn(weight.shape) / 4
    return model


def score(model):
    return scorer.score(model, planner.plan_for(model, CPU), tiny.two_groups(), Request())["log_probs"]


def assert_as_its_own(model, tolerance=2e-5):
    """Returns the names of the classes whose own forward ran, in the passes both ways."""
    own = tiny.own_log_probs(model, tiny.two_groups())
    wanted = tiny.gradient(model, own)
    score(model)
    with tiny.forwards_run() as classes:
        log_probs = score(model)
        found = tiny.gradient(model, log_probs)
    assert_near(log_probs, own, tolerance)
    assert_near(found, wanted, tolerance)
    return " ".join(f"{cls.__module__}.{cls.__name__}" for cls in classes)


@pytest.mark.sampled
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["qwen3", "qwen2", "gemma2", "olmo2"])
def test_all_four_kinds_are_fused_and_exact(kind, lora, reentrant):
    model = trained(tiny.model(kind, "eager", lora)).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    ran = assert_as_its_own(model)
    assert planner.plan_for(model, CPU).fusion.kinds == EVERYTHING - ({"LoRA"} if lora is None else set())
    assert "Attention" in ran and not any(name in ran for name in ("RMSNorm", "MLP", "lora.layer"))


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ({"kind": "gpt2", **NO_DROPOUT}, {"LoRA"}),  # layer norms, no gate, and transposed weights
        ({"kind": "cohere"}, {"gated MLPs", "LoRA"}),  # its rotation pairs neighbours
        ({"kind": "phi3", "partial_rotary_factor": 0.5}, EVERYTHING - {"gated MLPs"}),
        ({"kind": "llama", "hidden_act": "relu"}, EVERYTHING - {"gated MLPs"}),
    ],
    ids=lambda value: value.get("kind") if isinstance(value, dict) else "",
)
def test_what_computes_something_else_stays_as_it_is(model, kinds):
    model = trained(tiny.model(**model, lora={}))
    assert_as_its_own(model)
    assert planner.plan_for(model, CPU).fusion.kinds == kinds


@pytest.mark.parametrize(
    "lora",
    [
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"k_proj": 4}},
        {"target_modules": ["q_proj", "v_proj", "up_proj"]},
        {"bias": "all"},
        {"modules_to_save": ["norm"]},
    ],
    ids=str,
)
def test_adapters_of_mixed_ranks_scales_and_targets(lora):
    assert "lora.layer" not in assert_as_its_own(trained(tiny.model(lora=lora)).train())


@pytest.mark.parametrize("lora", [{"use_dora": True, "bias": "all"}, {"lora_bias": True}], ids=str)
def test_other_variants_run_pefts_own_code(lora):
    assert "lora.layer" in assert_as_its_own(tiny.model(lora=lora))


def test_adapters_are_followed_as_they_are_switched():
    model = tiny.model(lora={})
    model.add_adapter("other", LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False))
    assert_as_its_own(model)
    for names in ("other", ["default", "other"]):
        model.base_model.set_adapter(names)
        assert_as_its_own(model)
    with model.disable_adapter(), torch.no_grad():
        assert_near(score(model), tiny.own_log_probs(model, tiny.two_groups()))


def test_dropout_reaches_the_adapter_and_not_the_base_layer():
    model = tiny.model(lora={"lora_dropout": 0.5}).train()
    plan, inner = planner.plan_for(model, CPU).fusion, model.base_model.model
    mlp, results = inner.model.layers[0].mlp, []
    for chosen in (plan, fusion.FusionPlan()):
        torch.manual_seed(0)
        hidden = torch.randn(1, 5, 32, requires_grad=True)
        with fusion.fused(inner, chosen):
            output = mlp(hidden)
        grads = torch.autograd.grad(output.square().sum(), [hidden, mlp.up_proj.lora_A["default"].weight])
        results.append(torch.cat([x.flatten() for x in (output, *grads)]))
    assert_near(*results)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_half_precision_model(autocast):
    exact = tiny.model("qwen3", lora={}, initializer_range=0.05)
    for weight in exact.parameters():
        weight.data = weight.data.bfloat16().float()
    half = copy.deepcopy(exact)
    for weight in filter(lambda weight: not weight.requires_grad, half.parameters()):
        weight.data = weight.data.bfloat16()
    wanted = tiny.gradient(exact, tiny.own_log_probs(exact, tiny.two_groups()))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert planner.plan_for(half, CPU).fusion.kinds == EVERYTHING
        ours, own = score(half), tiny.own_log_probs(half, tiny.two_groups())
    errors = [(tiny.gradient(half, log_probs) - wanted).norm() for log_probs in (ours, own)]
    assert errors[0] < 1.3 * errors[1]


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.shapes[tuple(args[-1].shape)] += 1
        return operator(*args, **kwargs or {})


def test_adapters_that_share_an_input_go_in_one_matmul_and_the_last_is_not_recomputed():
    model = tiny.model(lora={}, num_hidden_layers=3).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    score(model)
    with Matmuls() as forward:
        log_probs = score(model)
    with Matmuls() as backward:
        log_probs.sum().backward()
    assert forward.shapes[32, 3 * 4] == 2  # the last layer's queries are of fewer tokens than its keys
    assert forward.shapes[32, 2 * 4] == 3
    # The MLP's last weight is [32, 48]. So are the other two as the backward pass uses them, transposed.
    assert (forward.shapes[48, 32], backward.shapes[48, 32]) == (3, 2 * 3)


def test_finding_those_adapters_keeps_none_of_their_inputs():
    model, inputs = tiny.model(lora={}), []
    for layer in model.get_decoder().layers:
        layer.mlp.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0])))

    @torch.no_grad()
    def run():
        model(input_ids=tiny.two_groups().input_ids)
        assert [kept() for kept in inputs] == [None, None]

    groups = fusion.candidates(model, CPU, run).groups
    found = [[name.rpartition(".")[2] for name in group] for group in groups]
    assert found == [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]] * 2


def test_a_hook_on_a_part_that_fusing_would_skip_still_runs_even_if_it_comes_later():
    model, seen = tiny.model(lora={}), Counter()
    score(model)
    layer = model.base_model.model.model.layers[0]
    parts = layer.mlp.act_fn, layer.mlp.up_proj.base_layer, layer.self_attn.k_proj.lora_A["default"]
    for part in parts:
        part.register_forward_hook(lambda module, _, output: seen.update([module]) or output * 2)
    layer.self_attn.v_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    assert_as_its_own(model)
    assert seen == dict.fromkeys(parts, 3)


def test_a_hook_for_all_modules_is_not_gone_around():
    def clamp(module, _, output):
        return (
            output.clamp(-0.1, 0.1) if isinstance(module, nn.Linear) or "SiLU" in str(type(module)) else None
        )

    model = tiny.model(lora={})
    hidden = model.base_model.model.model
    plan, ids = planner.plan_for(model, CPU).fusion, tiny.two_groups().input_ids
    with nn.modules.module.register_module_forward_hook(clamp):
        own = hidden(ids).last_hidden_state
        with fusion.fused(model.base_model.model, plan):
            assert_near(hidden(ids).last_hidden_state, own)


def test_a_family_that_casts_its_rotation_back_keeps_its_type(monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    assert "rotary embedding" in planner.plan_for(tiny.model("olmo2", "eager").bfloat16(), CPU).fusion.kinds


def test_the_hook_that_checkpointing_puts_on_wrapped_embeddings_changes_nothing():
    model = tiny.model(lora={"modules_to_save": ["embed_tokens"]}).base_model.model
    known = structure.of(model)
    model.enable_input_require_grads()
    assert structure.of(model) is known


def test_accelerates_device_hooks_keep_the_fused_path():
    base = tiny.model("qwen3")
    attach_align_device_hook(base, CPU)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    ran = assert_as_its_own(model)
    assert not any(name in ran for name in ("RMSNorm", "MLP", "lora.layer", "linear.Linear"))


class DeepSpeedEngine(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        return self.module(**inputs)


def test_under_zero_two_gradients_come_in_one_order_whatever_the_batch():
    """It adds up the ranks' gradients by their place in that order."""
    model, order = DeepSpeedEngine(tiny.model(lora={})), []
    plan = planner.plan_for(model, CPU)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: order[-1].append(name))
    for batch in (tiny.two_groups(), tiny.padded([[5]], [tiny.words(20, 0)])):  # few tokens read, and all
        order.append([])
        scorer.score(model, plan, batch, Request())["log_probs"].sum().backward()
    assert order[0] == order[1] != []


def test_zero_one_and_two_keep_the_fused_path_and_fsdp1_does_not():
    assert planner.plan_for(DeepSpeedEngine(tiny.model(lora={})), CPU).fusion.kinds == EVERYTHING
    sharded = type("FullyShardedDataParallel", (DeepSpeedEngine,), {})(tiny.model(lora={}))
    assert not planner.plan_for(sharded, CPU).fusion.kinds
    assert "nothing is fused, because FSDP1" in " ".join(notices.notes["layers"])


def test_a_fused_layer_that_the_probe_finds_wrong_is_left_out_and_the_others_stay(monkeypatch):
    rotate = rope._rotate

    def wrong_in_a_model(states, *rest):
        return rotate(states * (2 if states.shape[2] > 3 else 1), *rest)

    monkeypatch.setattr(rope, "_rotate", wrong_in_a_model)
    model = tiny.model(lora={})
    assert_as_its_own(model)
    assert planner.plan_for(model, CPU).fusion.kinds == EVERYTHING - {"rotary embedding"}
    assert any(note.startswith("not fused: rotary embedding, because") for note in notices.notes["layers"])
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(RegraftError, match="not fused"):
        planner.plan_for(tiny.model(), CPU)


def test_a_wrong_swiglu_kernel_steps_aside(use_kernels):
    use_kernels(swiglu_backward=lambda *arguments: [x * 1.01 for x in swiglu_backward(*arguments)])
    assert_as_its_own(tiny.model())
    assert "the activation runs in torch, because" in " ".join(notices.notes["gpu"])


def test_a_pass_walks_no_modules_and_decides_nothing_anew(monkeypatch):
    model, steps, walk = tiny.model(lora={}, num_hidden_layers=12).train(), [], nn.Module.named_modules
    model.gradient_checkpointing_enable({"use_reentrant": False})
    score(model)
    monkeypatch.setattr(fusion, "_FusedLayers", None)
    monkeypatch.setattr(nn.Module, "named_modules", lambda *a, **k: steps.append(1) or walk(*a, **k))
    score(model).sum().backward()
    walked = len(steps)
    assert walked < len(list(model.modules())) / 2


def test_an_interrupted_pass_leaves_nothing_and_a_model_is_free_to_go(monkeypatch):
    model = tiny.model(lora={})
    plan = planner.plan_for(model, CPU).fusion
    score(model)
    keys, call = id(model.get_decoder().layers[0].self_attn.k_proj), nn.Module.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # computed, and not collected
        patch.setattr(nn.Module, "__call__", lambda m, *a, **k: 1 / 0 if id(m) == keys else call(m, *a, **k))
        score(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert not isinstance(modeling_qwen2.apply_rotary_pos_emb, rope.FusedRope)
    assert not any(
        group.pending for group in structure.of(model.base_model.model).derived(plan, None)._groups
    )
    weight = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert weight() is None
