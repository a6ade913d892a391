"""Generation with replayed steps, through the function that GRPO calls, against the model's own."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import attach_align_device_hook
from transformers import GenerationConfig

import tiny
from engine.attention import flash_kernels
from regraft import RegraftError
from regraft.core import notices
from regraft.emulation import attention as emulated
from regraft.emulation.graph import OperatorList
from regraft.engine.attention.dispatch import Backend
from regraft.engine.generation import attention, decode, eligibility, kv_cache
from regraft.engine.graphs import replay
from regraft.engine.kernels import decode_attention
from regraft.engine.model import structure
from regraft.trainers import grpo
from regraft.trainers.online import rollouts

pytestmark = pytest.mark.usefixtures("as_gpu")

TRAINER = SimpleNamespace(
    accelerator=SimpleNamespace(mixed_precision="no"), state=SimpleNamespace(global_step=0)
)
WIDTH = 23
# Of 29 steps, one captures and one checks. The first generation makes eight before them, later ones one.
FIRST, LATER = 19, 26
SOFT_CAPS = {"kind": "gemma2", "sliding_window": 6, "attn_logit_softcapping": 2.0}


def inputs(**settings):
    batch = tiny.two_groups()
    defaults = {
        "max_new_tokens": 30,
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": [1, 2],
        "pad_token_id": 0,
    }
    return {
        "input_ids": batch.input_ids[:, :WIDTH].repeat(2, 1),
        "attention_mask": batch.attention_mask[:, :WIDTH].repeat(2, 1),
        "generation_config": GenerationConfig(**defaults | settings),
    }


def ours(model, arguments):
    notices.clear()
    torch.manual_seed(3)
    with mock.patch.object(rollouts.Assumptions, "hold", return_value=True):  # there is no real trainer
        return rollouts.generate(grpo.SPEC, TRAINER, model, **arguments)


def same_as_stock(model, arguments=None, stock_model=None, stock_arguments=None):
    """Asserts the same tokens and the same random state. Returns the counts."""
    arguments = arguments or inputs()
    torch.manual_seed(3)
    stock = (stock_model or model).generate(**stock_arguments or arguments)
    state = torch.get_rng_state()
    assert torch.equal(ours(model, arguments), stock)
    assert torch.equal(torch.get_rng_state(), state)
    return notices.counts["grpo-rollouts"]


def said():
    return "\n".join(notices.notes["grpo-rollouts"])


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "qwen3", "lora": {}},
        {"lora": {"use_dora": True}},
        {"attention": "eager"},
        {"kind": "mistral", "sliding_window": 6},
        SOFT_CAPS | {"attention": "eager"},
        {"kind": "gpt2", "lora": {}},
        {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ],
    ids=str,
)
def test_steps_are_replayed_and_sample_as_stock(model):
    counts = same_as_stock(tiny.model(**model))
    assert (counts["recordings"], counts["replayed steps"], said()) == (1, FIRST, "")


@pytest.mark.parametrize("model", [{}, {"kind": "mistral", "sliding_window": 20}, SOFT_CAPS], ids=str)
def test_a_flash_model_is_decoded_without_its_backend(model, monkeypatch):
    flash_kernels.install_flash_attn(monkeypatch)
    model = tiny.model(**model, attention="eager")
    model.config._attn_implementation = "flash_attention_2"  # loading with it asks for a GPU
    assert same_as_stock(model)["replayed steps"] == FIRST
    flash_kernels.calls.clear()
    ours(model, inputs())
    assert flash_kernels.calls.total() == 2  # the prefill, in two layers


def test_attention_sinks_are_kept_without_the_flash_backend():
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    query, keys, values = torch.randn(3, 4, 1, 8), torch.randn(3, 2, 5, 8), torch.randn(3, 2, 5, 8)
    mask = torch.tensor([-1e9, 0, 0, 0, 0]).expand(3, 1, 1, 5)
    layer = SimpleNamespace(sinks=torch.randn(4), num_key_value_groups=2, training=False)
    backend = Backend("flash_attention_3", None, layer, (), {"scaling": 0.3, "s_aux": layer.sinks})
    wanted, _ = eager_attention_forward(layer, query, keys, values, mask, 0.3)
    tiny.assert_near(attention.attend(backend, query, keys, values, mask), wanted)


@pytest.mark.parametrize("model", [{"lora": {}}, {"kind": "mistral", "sliding_window": 40}], ids=str)
def test_the_cache_grows_and_ended_rows_leave_it(model, monkeypatch):
    monkeypatch.setattr(decode.DecodeLoop, "_next_capacity", lambda _, needed: needed + 20)
    rows, capture = [], replay.capture
    monkeypatch.setattr(replay, "capture", lambda *a: rows.append(a[0].cache.rows) or capture(*a))
    counts = same_as_stock(tiny.model(**model), inputs(max_new_tokens=70))
    assert counts["recordings"] >= 3 and counts["replayed steps"] > 30
    assert len(set(rows)) > 1 and rows == sorted(rows, reverse=True)


def test_the_kernel_attends_and_is_told_which_rows_have_ended(monkeypatch):
    live, attend = [], decode_attention.decode_attention
    monkeypatch.setattr(decode, "PAYBACK_STEPS", 100)
    model = tiny.model()
    ours(model, inputs())
    monkeypatch.setattr(attention, "attend", None)
    monkeypatch.setattr(decode_attention, "decode_attention", lambda *a: live.append(a[3] >= 0) or attend(*a))
    goes_on = torch.isin(ours(model, inputs())[:, WIDTH:-1], torch.tensor([1, 2])).cumsum(1) == 0
    assert not goes_on.all() and [int(rows.sum()) for rows in live[::2]] == goes_on.sum(0).tolist()


def test_a_wrong_kernel_steps_aside_for_sdpa(use_kernels):
    use_kernels(decode_attention=lambda *a: emulated.decode(*a[:3], a[3] - 1, *a[4:]))
    assert same_as_stock(tiny.model())["replayed steps"] == FIRST
    assert any("decoding attends through SDPA, because" in note for note in notices.notes["gpu"])


def test_a_windowed_layer_keeps_only_its_window(monkeypatch):
    model, sizes, attend = tiny.model(**SOFT_CAPS, attention="eager"), set(), attention.attend
    ours(model, inputs())
    monkeypatch.setattr(attention, "attend", lambda *a: sizes.add(a[2].shape[2]) or attend(*a))
    ours(model, inputs())
    assert sizes == {16, 32, 64}  # the first step has little room


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"], ids=str)
@pytest.mark.parametrize("lora", [None, {}, {"lora_dropout": 0.3}], ids=str)
def test_in_any_precision_and_under_dropout_a_replay_is_the_eager_step(dtype, lora, monkeypatch):
    model = tiny.model("qwen3", lora=lora).train()
    if dtype != "autocast":
        for name, weight in model.named_parameters():
            weight.data = weight.data if "lora" in name else weight.data.to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "autocast"):
        replayed = ours(model, inputs())
        assert notices.counts["grpo-rollouts"]["replayed steps"] == (LATER if lora else FIRST)
        assert torch.equal(ours(model, inputs()), replayed)
        monkeypatch.setattr(decode, "PAYBACK_STEPS", 100)
        assert torch.equal(ours(model, inputs()), replayed)
    assert not notices.counts["grpo-rollouts"]["recordings"]


@pytest.mark.parametrize(
    ("free_rows", "settings"),
    [(64, {"min_new_tokens": 6, "sequence_bias": [[[1], 99.0]]}), (2, {"eos_token_id": list(range(1, 25))})],
    ids=["an unused replay", "rows that leave"],
)
def test_under_dropout_a_generation_does_not_depend_on_earlier_ones(free_rows, settings, monkeypatch):
    """A resumed run has not seen them."""
    monkeypatch.setattr(decode, "_FREE_ROWS", free_rows)
    model, found = tiny.model(lora={"lora_dropout": 0.3, "lora_alpha": 64}).train(), []
    for _ in range(2):
        found.append((ours(model, inputs(max_new_tokens=60, **settings)).tolist(), torch.rand(1).item()))
        replays = notices.counts["grpo-rollouts"]["replayed steps"]
        ours(model, inputs(max_new_tokens=60, eos_token_id=None))
    assert found[0] == found[1] and replays


@pytest.mark.parametrize("lora", [None, {}], ids=str)
def test_no_weight_is_cast_in_a_replayed_step(lora, monkeypatch):
    model, captured, capture = tiny.model(lora=lora), [], replay.capture
    if lora is not None:
        model.bfloat16()
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data = weight.data.float()

    def listing(*arguments):
        made, result = capture(*arguments)
        captured.extend(call.args[0] for call in made._calls if "method copy_ " in str(call))
        return made, result

    monkeypatch.setattr(replay, "capture", listing)
    with torch.autocast("cpu", torch.bfloat16, enabled=lora is None):
        ours(model, inputs())
    matrices = {weight.data_ptr() for weight in model.parameters() if weight.ndim == 2}
    assert captured and not matrices & {source.data_ptr() for source in captured}


def test_a_short_completion_is_not_captured():
    model = tiny.model()
    assert "recordings" not in same_as_stock(model, inputs(max_new_tokens=10))
    model = tiny.model()
    for _ in range(2):
        assert "recordings" not in same_as_stock(model, inputs(eos_token_id=list(range(1, 30))))
    late, soon = (same_as_stock(model)["replayed steps"] for _ in range(2))
    assert 0 < late < FIRST and soon == LATER


def test_a_length_that_repeats_is_captured_only_if_that_pays():
    model, arguments = tiny.model(), inputs(min_new_tokens=10, sequence_bias=[[[1], 99.0]])
    assert [same_as_stock(model, arguments)["recordings"] for _ in range(3)] == [1, 1, 1]
    arguments = inputs(min_new_tokens=9, sequence_bias=[[[1], 99.0]])
    assert [same_as_stock(model, arguments)["recordings"] for _ in range(3)][1:] == [0, 0]


def test_a_cache_that_is_read_whole_is_little_longer_than_the_last_completions(monkeypatch):
    model, sizes, attend = tiny.model(attention="eager"), [], attention.attend
    arguments = inputs(max_new_tokens=1024, min_new_tokens=127, sequence_bias=[[[1], 99.0]])
    monkeypatch.setattr(attention, "attend", lambda *a: sizes.append(a[2].shape[2]) or attend(*a))
    for _ in range(2):
        sizes.clear()
        assert ours(model, arguments).shape[1] == WIDTH + 128
    assert max(sizes) <= 1.3 * (WIDTH + 128)


def test_nothing_of_a_generation_outlives_it(monkeypatch):
    model, made = tiny.model(lora={}), []
    ours(model, inputs())
    for cls in (OperatorList, kv_cache.KVCache):

        def watched(self, *arguments, init=cls.__init__):
            made.append(weakref.ref(self))
            init(self, *arguments)

        monkeypatch.setattr(cls, "__init__", watched)
    gc.disable()
    try:
        ours(model, inputs())
        assert [reference() for reference in made] == [None, None]
    finally:
        gc.enable()
    assert not any("forward" in vars(module) for module in model.modules())


def test_each_generation_sees_the_weights_and_the_adapter_of_its_own_time():
    model = tiny.model(lora={})
    before = ours(model, inputs())
    for layer in model.base_model.model.model.layers:
        factor = layer.mlp.up_proj.lora_B["default"]
        factor.weight = torch.nn.Parameter(factor.weight * 3)
        layer.self_attn.k_proj.lora_A["default"].weight.data.mul_(2)
    assert same_as_stock(model)["replayed steps"] and not torch.equal(ours(model, inputs()), before)
    with model.disable_adapter():
        assert same_as_stock(model)["replayed steps"]


def replace_a_weight(model):
    norm = model.base_model.model.model.norm
    norm.weight = torch.nn.Parameter(norm.weight * -1)


@pytest.mark.parametrize(
    "change",
    [
        replace_a_weight,
        lambda model: model.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].weight.mul_(9),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.model.model.norm.register_forward_hook(lambda _, __, x: -x),
    ],
    ids=["replaced weight", "weight changed in place", "adapter off", "new hook"],
)
def test_a_change_to_the_model_between_two_tokens_ends_the_replay(change):
    def changing(model):
        def processor(ids, scores):
            if ids.shape[1] == WIDTH + 17:
                change(model)
            return scores

        return inputs() | {"logits_processor": [processor]}

    model, twin = tiny.model(lora={}), tiny.model(lora={})
    counts = same_as_stock(model, changing(model), twin, changing(twin))
    assert (counts["replayed steps"], counts["changes to the model while it generated"]) == (7, 1)


def test_a_compiled_part_is_watched_too():
    model = tiny.model()
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    detector = structure.ChangeDetector(structure.of(model))
    assert not detector.has_changed()
    model.model.norm.train(not model.training)
    assert detector.has_changed()


def freeze_the_position(monkeypatch):
    """As a model would that counted its tokens in Python."""
    capture = replay.capture

    def frozen(step, *more):
        with tiny.swapped(step.cache, "_table", step.cache._table.clone()):
            return capture(step, *more)

    monkeypatch.setattr(replay, "capture", frozen)


def capture_a_replaced_weight(monkeypatch, model):
    capture, head = replay.capture, model.get_output_embeddings()

    def stale(step, *more):
        result = step().clone()
        with tiny.swapped(head, "weight", torch.nn.Parameter(head.weight * 1.01)):
            return capture(step, *more)[0], result

    monkeypatch.setattr(replay, "capture", stale)


def fail_to_capture(monkeypatch):
    def failing(step, *_):
        step(), torch.rand(3)
        raise RuntimeError("operation not permitted when stream is capturing\nand more")

    monkeypatch.setattr(replay, "capture", failing)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch, _: freeze_the_position(patch), "a replayed step differs from the model's own by"),
        (capture_a_replaced_weight, "a replayed step differs from the model's own by"),
        (lambda patch, _: fail_to_capture(patch), "(RuntimeError: operation not permitted when stream is"),
    ],
    ids=["frozen position", "replaced weight", "capture raises"],
)
def test_a_broken_graph_is_given_up_and_the_completions_are_still_stocks(spoil, reason, monkeypatch):
    model = tiny.model("mistral", lora={}, sliding_window=16)
    spoil(monkeypatch, model)
    assert "replayed steps" not in same_as_stock(model) and reason in said()
    monkeypatch.setattr(replay, "capture", None)  # it is not tried again
    model.base_model.model.model.norm.register_full_backward_hook(lambda *_: None)
    assert "recordings" not in same_as_stock(model) and reason in said()
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(RegraftError, match="decoding runs without CUDA graphs"):
        ours(model, inputs())


NO_MEMORY = pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")],
    ids=["torch", "cuBLAS"],
)


@NO_MEMORY
def test_a_probe_that_runs_out_of_memory_is_tried_again(error, monkeypatch):
    model = tiny.model()
    with monkeypatch.context() as patch:
        patch.setattr(eligibility, "_forced_logits", mock.Mock(side_effect=error))
        assert same_as_stock(model)["stock"] and "ran out of memory" in said()
    assert same_as_stock(model)["replayed steps"] == FIRST


@NO_MEMORY
def test_running_out_of_memory_gives_up_only_this_generations_graph(error, monkeypatch):
    model = tiny.model()
    with monkeypatch.context() as patch:
        patch.setattr(replay, "capture", mock.Mock(side_effect=error))
        counts = same_as_stock(model)
    assert "ran out of memory" in said() and "replayed steps" not in counts
    assert 12 + 5 + 11 + 8 * 9 < counts["computed tokens"] < 12 + 5 + 11 + 8 * 29  # ended rows then leave
    assert same_as_stock(model)["replayed steps"] == LATER


class Reading(torch.nn.Module):
    def forward(self, hidden):
        return hidden.relu() * (hidden.abs().max().item() > 0)


def read_on_the_host(model):
    model.model.layers[1].mlp.act_fn = Reading()


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (read_on_the_host, "it reads a tensor on the host"),
        (lambda m: cpu_offload(m.model.layers[1], tiny.CPU), "some weights are offloaded"),
    ],
    ids=["host read", "offloaded"],
)
def test_what_cannot_be_replayed_is_decoded_from_python_and_said(prepare, reason, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")  # nothing has gone wrong
    model = tiny.model()
    prepare(model)
    counts = same_as_stock(model)
    assert counts["packed"] and "replayed steps" not in counts and reason in said()


def test_layerdrops_random_stream_survives_a_refused_capture():
    model = tiny.model("opt", ffn_dim=48, word_embed_proj_dim=32, dropout=0.0, layerdrop=1e-9).train()
    assert "replayed steps" not in same_as_stock(model) and "reads a tensor" in said()


def test_the_libraries_own_hooks_do_not_stop_the_replay():
    model = tiny.model(lora={})
    model.enable_input_require_grads()
    attach_align_device_hook(model.base_model.model, tiny.CPU)
    model.base_model.model.register_forward_hook(lambda *_: None)  # `generate` still calls this one
    assert same_as_stock(model)["replayed steps"] == FIRST
