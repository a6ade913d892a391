"""The decode loop without CUDA graphs, where a row leaves the KV cache as soon as it ends."""

import pytest
import torch
from accelerate import dispatch_model

import tiny
from engine.generation.test_graphs import SOFT_CAPS, WIDTH, inputs, said, same_as_stock
from regraft.engine.generation import attention, decode, eligibility
from regraft.engine.generation.generate import generate
from regraft.engine.generation.step import DecodeStep

END = 1
# New tokens. One row ends at the first, two end together, and the last live row is often the one that moves.
LENGTHS = [12, 1, 40, 5, 5, 29, 40, 20]


def scripted(device="cpu"):
    """Returns arguments under which the rows end at LENGTHS, and a list that fills with live rows' logits."""
    seen, lengths = [], torch.tensor(LENGTHS, device=device)

    def end_in_time(ids, scores):
        written = ids.shape[1] - WIDTH
        seen.append(torch.as_tensor(scores[lengths > written].tolist()))
        ends = torch.where(lengths == written + 1, 1e4, -1e4)
        return scores.index_copy(1, lengths.new_full((1,), END), ends[:, None])

    arguments = inputs(max_new_tokens=40, eos_token_id=END)
    on_device = {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}
    return on_device | {"logits_processor": [end_in_time]}, seen


def buffers_at_each_step(model, monkeypatch):
    """Asserts stock's logits and tokens. Returns the (address, rows, size) of each layer's keys."""
    (arguments, wanted), steps = scripted(), []
    torch.manual_seed(3)
    stock = model.generate(**arguments)
    arguments, found = scripted()
    plan, call = eligibility.plan_for(model, arguments, True), DecodeStep.__call__

    def watched(step):
        logits = call(step)
        keys = (layer.own[0] for layer in step.cache.layers)
        steps.append([(x.data_ptr(), len(x), x.shape[2]) for x in keys])
        return logits

    monkeypatch.setattr(DecodeStep, "__call__", watched)
    torch.manual_seed(3)
    tokens, counts = generate(model, plan, arguments)
    assert torch.equal(tokens, stock) and not plan.uses_graphs and "recordings" not in counts
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert [step[0][1] for step in steps] == [sum(n > written for n in LENGTHS) for written in range(1, 40)]
    return steps


@pytest.fixture(params=["0", "1"], ids=["SDPA", "the decode attention kernel"])
def either_attention(request, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", request.param)
    return request.param == "1"


def test_ended_rows_leave_the_cache_in_place(either_attention, monkeypatch):
    steps = buffers_at_each_step(tiny.model(), monkeypatch)
    assert len({tuple(address for address, _, _ in step) for step in steps}) == 1


def test_the_cache_grows_between_the_ends_of_rows(either_attention, monkeypatch):
    monkeypatch.setattr(decode, "_EAGER_GROWTH", 5)
    sizes = [step[0][2] for step in buffers_at_each_step(tiny.model(), monkeypatch)]
    assert sizes == sorted(sizes) and len(set(sizes)) == 3


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ({"kind": "mistral", "sliding_window": 11}, {16}),  # the prompts have wrapped already
        ({"kind": "mistral", "sliding_window": 40}, {32, 48}),  # it grows first
        (SOFT_CAPS | {"attention": "eager"}, {16, 32, 48, 64}),  # beside a layer without a window
    ],
    ids=["wrapped", "wraps later", "mixed layers"],
)
def test_a_sliding_window_wraps_around_its_buffer(model, sizes, either_attention, monkeypatch):
    monkeypatch.setattr(decode, "_EAGER_GROWTH", 5)
    steps = buffers_at_each_step(tiny.model(**model), monkeypatch)
    found = {size for step in steps for _, _, size in step}
    assert found == sizes or (either_attention and found == sizes - {64})  # without the prompt


def test_attention_reads_only_the_columns_that_live_rows_have(monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "0")
    model, columns, attend = tiny.model(), [], attention.attend
    arguments = inputs(max_new_tokens=5, min_new_tokens=5)
    arguments |= {name: arguments[name][::2] for name in ("input_ids", "attention_mask")}  # 17 tokens each
    plan = eligibility.plan_for(model, arguments, True)
    monkeypatch.setattr(attention, "attend", lambda *a: columns.append(a[2].shape[2]) or attend(*a))
    generate(model, plan, arguments)
    assert columns[::2] == [18, 19, 20, 21]


@pytest.mark.gpu(gpus=2, memory="64MiB")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_model_on_two_gpus_keeps_each_layers_cache_beside_it(attention, references, monkeypatch):
    monkeypatch.setattr(decode, "_EAGER_GROWTH", 5)
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    model = dispatch_model(tiny.model("mistral", attention, sliding_window=40), places)
    (arguments, found), (stock_arguments, wanted) = scripted("cuda"), scripted("cuda")
    counts = same_as_stock(model, arguments, stock_arguments=stock_arguments)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert counts["computed tokens"] == 12 + 5 + 11 + sum(LENGTHS) - len(LENGTHS)
    assert "the model is on several devices" in said()
