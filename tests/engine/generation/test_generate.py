import pytest
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

import tiny
from regraft.engine.errors import Unsupported
from regraft.engine.generation import attention, decode, eligibility
from regraft.engine.generation.generate import generate

ENDS = [1, 2, 3, 4, 5, 6]


def inputs(**settings):
    batch = tiny.two_groups()
    defaults = {"max_new_tokens": 14, "do_sample": True, "top_k": 0, "eos_token_id": ENDS, "pad_token_id": 0}
    return {
        "input_ids": batch.input_ids[:, :23].repeat(2, 1),
        "attention_mask": batch.attention_mask[:, :23].repeat(2, 1),
        "generation_config": GenerationConfig(**defaults | settings),
    }


def both_ways(model, arguments):
    """Asserts the same tokens and the same random state. Returns the new tokens and the number computed."""
    torch.manual_seed(3)
    stock, stock_state = model.generate(**arguments), torch.get_rng_state()
    torch.manual_seed(3)
    fast, counts = generate(model, eligibility.plan_for(model, arguments, True), arguments)
    assert type(fast) is torch.Tensor and not fast.is_inference()
    assert torch.equal(fast, stock)
    assert torch.equal(torch.get_rng_state(), stock_state)
    return fast[:, 23:], counts["computed tokens"]


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"lora": {}},
        {"lora": {"use_dora": True}},
        {"lora": {"target_modules": [], "target_parameters": ["q_proj.weight", "down_proj.weight"]}},
        {"attention": "eager"},
        {"kind": "mistral", "sliding_window": 6},
        {"kind": "gpt2"},
        {"kind": "mixtral", "num_local_experts": 4},
    ],
    ids=str,
)
def test_prompts_are_computed_once_and_ended_rows_not_at_all(model, monkeypatch):
    monkeypatch.setattr(decode, "_EAGER_GROWTH", 4)
    new, tokens = both_ways(tiny.model(**model), inputs())
    ended = torch.isin(new, torch.tensor(ENDS)).cumsum(1) > 0
    assert 0 < ended[:, -2].sum() < len(new)
    assert tokens == 12 + 5 + 11 + (~ended[:, :-1]).sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6, "top_p": 0.8, "repetition_penalty": 1.4},
        {"top_k": 9, "min_p": 0.05, "min_new_tokens": 5},
        {"do_sample": False, "top_k": None, "no_repeat_ngram_size": 2},
        {"eos_token_id": 7, "suppress_tokens": list(range(20, 90))},
    ],
    ids=str,
)
def test_sampling_settings(settings):
    both_ways(tiny.model(), inputs(**settings))


@pytest.mark.parametrize("settings", [{}, {"lora": {}}, {"kind": "phi3"}], ids=str)
def test_no_step_needs_the_unfused_attention(settings):
    model, arguments = tiny.model(**settings), inputs()
    plan = eligibility.plan_for(model, arguments, in_float32=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # raises where SDPA would silently take its slow kernel
        result, _ = generate(model, plan, arguments)
    assert plan.replaces_linears and result.shape[1] > 24


def test_an_adapter_on_a_parameter_is_seen_once_it_has_trained():
    lora = {"target_modules": [], "target_parameters": ["down_proj.weight"], "init_lora_weights": True}
    model = tiny.model(lora=lora)
    untrained, _ = both_ways(model, inputs())
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_()
    assert not torch.equal(both_ways(model, inputs())[0], untrained)


def test_the_callers_processors_and_stopping_criteria():
    class OddToken(StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return ids[:, -1] % 7 == 1

    def prefer_low_tokens(ids, scores):
        return scores - torch.arange(scores.shape[1]) / 20

    extra = {"logits_processor": [prefer_low_tokens], "stopping_criteria": StoppingCriteriaList([OddToken()])}
    new, _ = both_ways(tiny.model(), inputs() | extra)
    assert not torch.equal(new, both_ways(tiny.model(), inputs())[0])


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ({}, {"num_beams": 2}, "sets num_beams"),
        ({"kind": "moshi", "sliding_window": 20, "ffn_dim": 64}, {}, "changes beyond 20 tokens"),
        ({}, {"cache_implementation": "static"}, "cache_implementation is 'static'"),
    ],
)
def test_what_needs_the_models_own_cache_is_refused(model, settings, reason):
    with pytest.raises(Unsupported, match=reason):
        eligibility.plan_for(tiny.model(**model), inputs(**settings), True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_unmerged_adapter_decodes_through_the_fused_layer(dtype):
    model, arguments = tiny.model(lora={}).to(dtype), inputs()
    plan = eligibility.plan_for(model, arguments, in_float32=False)
    torch.manual_seed(3)
    stock = model.generate(**arguments)
    generate(model, plan, arguments)  # the first call tries each class's own forward
    torch.manual_seed(3)
    with tiny.forwards_run() as classes:
        fast, _ = generate(model, plan, arguments)
    assert LoraLinear not in classes and classes
    assert torch.equal(fast, stock) or dtype is torch.bfloat16
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("settings", [{}, {"kind": "mistral", "sliding_window": 6}], ids=str)
def test_decoding_gives_sdpa_what_a_gpus_kernels_want(settings, use_kernels, monkeypatch):
    model, arguments, calls = tiny.model(**settings), inputs(), []

    def sdpa(query, keys, values, attn_mask, *args, real=attention.scaled_dot_product_attention, **more):
        calls.append((keys, values, torch.backends.cuda.cudnn_sdp_enabled(), attn_mask))
        return real(query, keys, values, attn_mask, *args, **more)

    with torch.autocast("cpu", torch.bfloat16):
        plan = eligibility.plan_for(model, arguments, in_float32=False)
        use_kernels(looped_attention=None)
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
        monkeypatch.setattr(attention, "scaled_dot_product_attention", sdpa)
        generate(model, plan, arguments)
    steps = [call for call in calls if call[3].shape[2] == 1]
    assert len(steps) > 10 and torch.backends.cuda.cudnn_sdp_enabled()
    assert not any(cudnn for _, _, cudnn, _ in calls)  # it would build a graph for each new shape
    assert len({keys.untyped_storage().data_ptr() for keys, *_ in steps}) == 2  # one for each layer
    for keys, values, _, mask in steps:
        assert keys.dtype == values.dtype == torch.bfloat16  # or autocast would copy the cache
        assert mask.storage_offset() == 0 and all(stride % 16 == 0 for stride in mask.stride()[:-1])
