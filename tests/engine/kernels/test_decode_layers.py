"""Decoding with joined kernels: stock's samples, from few kernels."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

import tiny
from engine.generation.test_graphs import NO_MEMORY, inputs, ours, same_as_stock
from regraft import RegraftError
from regraft.core import notices
from regraft.emulation import kernels as emulated
from regraft.emulation.graph import OperatorList
from regraft.engine.kernels import decode_layers, decode_linear, selfcheck

EXPERTS = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SLOW = pytest.mark.slow
SHORT = {"max_new_tokens": 20, "eos_token_id": None}


@pytest.fixture
def replayed(as_gpu, monkeypatch):
    """How often each operator stands in the last graph that was replayed."""
    found, replay = {}, OperatorList.replay

    def watched(graph):
        names = [operator.overloadpacket.__name__ for operator in graph.operators]
        found.clear()
        found.update({name: names.count(name) for name in names})
        return replay(graph)

    monkeypatch.setattr(OperatorList, "replay", watched)
    selfcheck.forget()
    yield found
    selfcheck.forget()


def trained(**traits):
    """A new model's norms and biases are constant, which would hide a mistake in either."""
    model = tiny.model(**traits)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) / 4
    return model


@pytest.mark.parametrize(
    ("traits", "joined", "shrunk", "norms_apart"),
    [
        pytest.param({"kind": "qwen3"}, 4, 0, 1, marks=SLOW),
        ({"kind": "qwen3", "lora": {}}, 8, 8, 1),
        (
            {"lora": {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 20}}},
            4,
            4,
            1,
        ),
        pytest.param({"lora": {"alpha_pattern": {"k_proj": 3}, "use_rslora": True}}, 8, 8, 1, marks=SLOW),
        pytest.param({"lora": {"use_dora": True}}, 0, 0, 1, marks=SLOW),
        ({"kind": "gemma3_text", "sliding_window": 6}, 4, 0, 5),
        pytest.param({"kind": "olmo2"}, 4, 0, 8, marks=SLOW),
        pytest.param({"kind": "phi3", "lora": {}}, 8, 8, 1, marks=SLOW),
        pytest.param({"kind": "qwen3", "attention": "eager"}, 4, 0, 5, marks=SLOW),
        pytest.param(EXPERTS, 2, 0, 1, marks=SLOW),
    ],
    ids=str,
)
def test_joined_kernels_sample_as_stock(traits, joined, shrunk, norms_apart, replayed):
    assert same_as_stock(trained(**traits), inputs(**SHORT))["replayed steps"]
    found = [replayed.get(name, 0) for name in ("joined_linear", "lora_shrink", "rms_norm")]
    assert found == [joined, shrunk, norms_apart]


def test_a_later_rollout_sees_the_adapter_as_it_is_then(replayed):
    model = trained(lora={})
    same_as_stock(model, inputs(**SHORT))
    for name, weight in model.named_parameters():
        weight.data *= -1 if "lora_B" in name else 1
    same_as_stock(model, inputs(**SHORT))
    assert replayed["lora_shrink"] == 8
    with model.disable_adapter():
        same_as_stock(model, inputs(**SHORT))
    assert "lora_shrink" not in replayed


def test_nothing_packed_outlives_a_rollout(replayed, monkeypatch):
    packed, pack = [], decode_linear.Joined._pack

    def watched(*arguments):
        packed.append(weakref.ref((made := pack(*arguments)).all_a))
        return made

    monkeypatch.setattr(decode_linear.Joined, "_pack", watched)
    model = trained(lora={})
    addresses = [weight.data_ptr() for weight in model.parameters()]
    gc.disable()
    try:
        ours(model, inputs(**SHORT))
        assert packed and all(factors() is None for factors in packed)
    finally:
        gc.enable()
    assert addresses == [weight.data_ptr() for weight in model.parameters()]


def test_dropout_has_the_mean_and_the_spread_of_pefts_and_is_drawn_anew_in_each_step(as_gpu):
    model = trained(lora={"lora_dropout": 0.3, "lora_alpha": 64}).train()
    inner, hidden = model.base_model.model, torch.randn(1, 1, 32).repeat(4000, 1, 1)
    layer = inner.model.layers[0].self_attn.o_proj
    layers, draws = (
        decode_layers.DecodeLayers(inner, decode_layers.fusion.FusionPlan(frozenset({"LoRA"}))),
        [],
    )
    with torch.no_grad():
        wanted = layer(hidden)
        for _ in range(2):
            with layers.step(), tiny.forwards_run() as classes:
                draws += layer(hidden), layer(hidden)
    assert not classes and len({float(draw.sum()) for draw in draws}) == 4
    tiny.assert_near(draws[0].mean(0), wanted.mean(0), 0.05)
    tiny.assert_near(draws[0].std(0), wanted.std(0), 0.05)


@pytest.mark.parametrize(
    ("wrong", "missing", "message"),
    [
        (
            {"add_norm": lambda *a: emulated.add_norm(*a[:3], 0.0, *a[4:])},
            "add_norm",
            "the error in the norm",
        ),
        (
            {"joined_linear": lambda *a: emulated.joined_linear(*a[:3], None, None, *a[5:7])},
            "lora_shrink",
            "output",
        ),
        ({"lora_shrink": lambda *a: emulated.lora_shrink(*a[:4], 0)}, "lora_shrink", "dropout masks"),
        (
            {"lora_shrink": lambda *a: emulated.lora_shrink(*a[:2], a[2] / 2, *a[3:])},
            "lora_shrink",
            "dropout masks",
        ),
    ],
    ids=["no epsilon", "no update", "one mask", "too little dropout"],
)
def test_a_wrong_kernel_is_not_used(wrong, missing, message, replayed, use_kernels):
    use_kernels(**wrong)
    ours(trained(lora={"lora_dropout": 0.1}).train(), inputs(**SHORT))
    assert replayed and missing not in replayed
    assert any("failed its self-check" in note and message in note for note in notices.notes["gpu"])


@pytest.mark.parametrize(
    ("seconds", "joined", "own_matmuls"),
    [pytest.param([1, 1, 1], 8, 1, marks=SLOW), ([2, 1, 3], 8, 15), ([2, 2, 1], 0, 37)],
)
def test_the_fastest_way_is_kept(seconds, joined, own_matmuls, replayed, use_kernels, monkeypatch):
    """The ways are: all in the kernel, the base layers by themselves, and torch alone."""
    race = selfcheck._race

    def clock(calls, device):
        return times[calls[0]]

    def timed(kernel, device, ways):
        times.update(zip(ways, seconds if len(ways) == 3 else [1, 2], strict=True))
        return race(kernel, device, ways)

    times = {}
    use_kernels(busy_seconds=clock)
    monkeypatch.setattr(selfcheck, "_race", timed)
    same_as_stock(trained(lora={}), inputs(**SHORT))
    assert replayed.get("joined_linear", 0) == joined
    assert sum(replayed.get(name, 0) for name in ("mm", "addmm", "addmm_")) == own_matmuls
    assert any("slower than torch" in note for note in notices.notes["gpu"]) == (not joined)


def test_a_rollout_with_dropout_samples_the_same_whether_or_not_it_times_kernels(replayed, use_kernels):
    """A resumed run times them in a later rollout than the run that it continues."""
    use_kernels(busy_seconds=(clock := mock.Mock(return_value=1.0)))
    model = trained(lora={"lora_dropout": 0.3, "lora_alpha": 64}).train()
    first, timings = ours(model, inputs(**SHORT)), clock.call_count
    assert torch.equal(ours(model, inputs(**SHORT)), first)
    assert replayed["lora_shrink"] and 0 < timings == clock.call_count


@NO_MEMORY
def test_a_check_that_runs_out_of_memory_gives_one_answer_in_a_step_and_is_then_repeated(error):
    check, answers = mock.Mock(side_effect=[error, None]), []
    for _ in range(2):
        selfcheck.start_step()
        answers += [selfcheck.passes("the kernel", "torch runs", None, check) for _ in range(2)]
    assert answers == [False, False, True, True]


@NO_MEMORY
def test_a_race_that_runs_out_of_memory_ends_no_run(error, as_gpu, use_kernels):
    use_kernels(busy_seconds=mock.Mock(side_effect=error))
    assert selfcheck.fastest("the kernel", object(), tiny.CPU, lambda: [list, dict]) == 0
    assert "the kernel is used without being timed, because memory was short" in notices.notes["gpu"]


def test_a_model_that_the_joined_kernels_would_change_decodes_without_them(replayed, monkeypatch):
    monkeypatch.setattr(decode_layers, "_embed", lambda own, tokens: own(tokens).flip(0))
    same_as_stock(trained(), inputs(**SHORT))
    assert replayed and "joined_linear" not in replayed
    assert any(note.startswith("decoding does not join") for note in notices.notes["layers"])
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(RegraftError, match="does not join its kernels"):
        ours(trained(), inputs(**SHORT))


def on_the_gpu(tokens):
    config = GenerationConfig(max_new_tokens=tokens, do_sample=True, top_k=0, eos_token_id=1, pad_token_id=0)
    return {name: inputs()[name].cuda() for name in ("input_ids", "attention_mask")} | {
        "generation_config": config
    }


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lora", "in_a_layer", "most"),
    [(None, 8, 300), pytest.param({}, 12, 450, marks=SLOW), ({"lora_dropout": 0.05}, 12, 600)],
    ids=["no adapter", "LoRA", "dropout"],
)
@pytest.mark.parametrize("layers", [2, pytest.param(28, marks=SLOW)])
def test_kernels_in_a_token(lora, in_a_layer, most, layers, simulator, references):
    """With sampling, for a Qwen3 in bfloat16 whose adapter is float32, as PEFT makes it."""
    model = tiny.model("qwen3", num_hidden_layers=layers, lora=lora).cuda().train()
    for name, weight in model.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.bfloat16()
    runs = []
    with torch.autocast("cuda", torch.bfloat16):
        for tokens in (16, 16, 12):
            with simulator.counting() as counts:
                assert ours(model, on_the_gpu(tokens)).shape[1] == 23 + tokens
            runs.append(counts)
    assert runs[1].replays - runs[2].replays == 4
    kernels = (runs[1].kernels - runs[2].kernels) / 4
    print(f"{kernels:.0f} kernels in a token, with {layers} layers")
    assert kernels + (28 - layers) * in_a_layer <= most
    assert 0 < kernels - layers * in_a_layer < 60


@pytest.mark.gpu
def test_the_real_kernels_sample_as_stock(simulator):
    model, arguments = trained(kind="qwen3", num_hidden_layers=1, lora={}).cuda(), on_the_gpu(4)
    with simulator.counting() as counts:
        same_as_stock(model, arguments)
    ours = {name.rpartition(".")[2] for name in counts.kernels_by_name if name.startswith("regraft")}
    assert ours >= {"attend_kernel", "merge_kernel", "linear_kernel", "shrink_kernel", "add_norm_kernel"}
    assert not any("failed" in note or "slower" in note for note in notices.notes["gpu"])


@SLOW
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.bfloat16, marks=pytest.mark.gpu, id="H100"),
        pytest.param(torch.float16, marks=pytest.mark.gpu(capability="7.5"), id="T4"),
    ],
)
def test_the_real_kernels_pass_their_checks_under_autocast_with_dropout(dtype, simulator, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    model = trained(kind="qwen3", num_hidden_layers=1, lora={"lora_dropout": 0.05}).cuda().train()
    with torch.autocast("cuda", dtype), simulator.counting() as counts:
        ours(model, on_the_gpu(3))
    assert any(name.endswith("shrink_kernel") for name in counts.kernels_by_name)
    assert not any("slower" in note for note in notices.notes["gpu"])
    assert sum("passed its self-check" in note for note in notices.notes["gpu"]) >= 3
