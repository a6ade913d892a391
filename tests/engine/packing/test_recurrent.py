import pytest
import torch
import transformers
from tools.sweep import families
from tools.sweep.shrinking import VOCABULARY
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tiny
from parity.traits import DELTA_NET, FEW_EXPERTS, MAMBA_2
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import HostBatch
from tiny import CPU, assert_near

CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
HYBRIDS = {
    "lfm2": CONVOLUTION,
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | FEW_EXPERTS,
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "state_size": 4, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 64},  # beside attention in each layer
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "block_size": 8},  # no convolution
    "zamba2": {  # one checkpoint within another
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 2,
        "mamba_d_state": 4,
        "chunk_size": 8,
        "use_mamba_kernels": False,
        "num_key_value_heads": 4,
        "head_dim": 16,
    },
}


def gradient(model, log_probs):
    """Reentrant checkpointing allows only this way, and an expert that no token reaches has none."""
    model.zero_grad()
    (log_probs.sum(1) * torch.linspace(-1, 2, len(log_probs))).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def held_to_its_own(model, batch=None, tier="packed"):
    batch, plan = batch or tiny.two_groups(), planner.plan_for(model, CPU)
    scores, own = scorer.score(model, plan, batch, Request()), tiny.own_log_probs(model, batch)
    assert scores.tier == tier, scores.reason
    assert_near(scores["log_probs"], own)
    assert_near(gradient(model, scores["log_probs"]), gradient(model, own))
    return plan, scores


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_is_packed_under_reentrant_checkpointing(kind):
    model = tiny.model(kind, **HYBRIDS[kind]).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    plan, scores = held_to_its_own(model)
    assert plan.recurrent_layers
    assert scores.tokens == 12 + 5 + 11 + 6 + 2 + 8


@pytest.mark.sampled
@pytest.mark.parametrize("as_gpu", ["0", "1"])
@pytest.mark.parametrize("checkpointing", [None, "transformers", "torch"])
def test_adapters_in_a_recurrent_layer_get_their_gradients(checkpointing, as_gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", as_gpu)
    model = tiny.model("qwen3_5_text", lora={}, **DELTA_NET).train()
    layers = model.base_model.model.model.layers
    if checkpointing == "transformers":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif checkpointing == "torch":
        layers[0] = checkpoint_wrapper(layers[0])
    plan, _ = held_to_its_own(model)
    assert "LoRA" in plan.fusion.kinds


def test_a_recurrent_layers_projections_see_each_token_once(monkeypatch):
    model = tiny.model("qwen3_5_text", **DELTA_NET)
    plan, linear, seen = planner.plan_for(model, CPU), nn.functional.linear, {}

    def counting(hidden, weight, bias=None):
        seen[weight] = hidden.shape[:-1].numel()
        return linear(hidden, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", counting)
    scores = scorer.score(model, plan, tiny.two_groups(), Request())
    layer = model.model.layers[0].linear_attn
    assert {seen[part.weight] for part in layer.children() if isinstance(part, nn.Linear)} == {scores.tokens}


def test_left_padding_is_kept_where_a_bias_carries_it_into_the_row():
    model = tiny.model("lfm2", conv_bias=True, **CONVOLUTION)
    nn.init.normal_(model.model.layers[0].conv.in_proj.bias)
    plan, _ = held_to_its_own(model)
    assert plan.positions == "padded"


def with_mask(model, change):
    layer = model.model.layers[0].conv

    class Changed(type(layer)):
        def forward(self, hidden_states, attention_mask=None, **options):
            return super().forward(hidden_states, attention_mask=change(self, attention_mask), **options)

    layer.__class__ = Changed
    return model


def test_a_recurrent_layer_that_reads_the_tokens_in_the_padding_keeps_the_whole_padded_rows():
    model = with_mask(tiny.model("lfm2", pad_token_id=None, **CONVOLUTION), lambda *_: None)
    assert held_to_its_own(model)[1].reason == "the tokens in its padding change its results"


def test_a_lone_padded_row_is_not_packed_where_the_layer_ignores_its_mask():
    """As those of transformers 5.4 do."""

    def unless_alone(_, mask):
        return None if mask is None or len(mask) == 1 else mask

    model = with_mask(tiny.model("lfm2", pad_token_id=None, **CONVOLUTION), unless_alone)
    batch = tiny.two_groups()
    held_to_its_own(model, batch)
    one_row = batch.with_tables(HostBatch._make(table[:1] for table in batch.host))
    assert "a batch of one row" in held_to_its_own(model, one_row, "rows")[1].reason


def test_a_layer_that_also_projects_a_first_state_is_packed_without_left_padding():
    if "zaya" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no zaya")
    prompt = [token % VOCABULARY for token in tiny.words(9, 0)]
    batch = tiny.padded([prompt, prompt], [[5, 6, 7, 8], [9, 10]])
    plan, scores = held_to_its_own(families.small_model("zaya", short_limits=False), batch)
    assert plan.recurrent_layers and not scores.reason


def test_idle_rows_reuse_no_keys_from_a_hybrid():
    model, idle = tiny.model("lfm2", **CONVOLUTION), torch.tensor([False, False, True, False])
    batch = tiny.two_groups(no_grad_rows=idle)
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    assert scores.no_grad_rows == 1
    assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))
