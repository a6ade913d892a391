"""What the KV cache holds, how often it is captured, and when the host waits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.generation.stopping_criteria import StoppingCriteriaList

import tiny
from engine.generation.test_graphs import WIDTH, inputs, ours, said, same_as_stock
from regraft.core import notices
from regraft.emulation.graph import OperatorList
from regraft.engine import memory
from regraft.engine.generation import decode, kv_cache
from regraft.engine.generation.generate import _Decoder
from regraft.engine.kernels.decode_attention import LayerCache

LATENT = {"kind": "deepseek_v3", "first_k_dense_replace": 2, "num_key_value_heads": 4, "q_lora_rank": None}
LATENT |= {"kv_lora_rank": 12, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}


@pytest.fixture
def caches(monkeypatch):
    """The KV cache of each generation."""
    made, init = [], kv_cache.KVCache.__init__
    monkeypatch.setattr(kv_cache.KVCache, "__init__", lambda self, *a: made.append(self) or init(self, *a))
    return made


def with_rows(copies, device="cpu", **settings):
    arguments = inputs(**settings)
    return {k: v.repeat(copies, 1).to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}


@pytest.mark.parametrize("gpu", ["0", "1"])
def test_a_groups_prompt_is_stored_once(gpu, caches, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    monkeypatch.setattr(kv_cache, "_TOKENS_WORTH_SHARING", 100)
    same_as_stock(tiny.model(), inputs(max_new_tokens=16))
    for layer in caches[-1].layers:
        assert layer.prompts[0].shape == (2, 2, WIDTH, 8) and layer.size == 16


@pytest.mark.parametrize("faster_at", [8, 64])
def test_the_kernel_is_timed_for_each_size_of_batch(faster_at, as_gpu, caches, use_kernels):
    timed = []

    def clock(calls, device):
        arguments = getattr(calls[0], "args", ())
        if len(arguments) < 2 or not isinstance(cache := arguments[1], LayerCache):
            return 2.0
        timed.append((len(cache.keys), len(cache.prompt_keys)))
        return 1.0 if len(cache.keys) == faster_at else 3.0

    use_kernels(busy_seconds=clock)
    model = tiny.model(num_hidden_layers=1)
    for rows in (8, 64, 8):
        same_as_stock(model, with_rows(rows // 8, max_new_tokens=18))
        assert [layer.has_kernel for layer in caches[-1].layers] == [rows == faster_at]
    assert timed == [(8, 2)] * 3 + [(64, 2)] * 3


@pytest.mark.sampled
@pytest.mark.parametrize("gpu", ["0", "1"])
@pytest.mark.parametrize("more", [{"lora": {}}, {"attention": "eager"}], ids=str)
def test_latent_attention_keeps_its_cache_compressed(more, gpu, caches, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    model = tiny.model(**LATENT | more)
    if not any(hasattr(module, "expand_kv") for module in model.modules()):
        pytest.skip("this transformers expands the model's own cache too")
    counts = same_as_stock(model)
    assert counts["packed"] and bool(counts["replayed steps"]) == (gpu == "1") and not said()
    assert [layer.token_bytes for layer in caches[-1].layers] == [4 * (12 + 8)] * 2


@pytest.mark.slow
def test_spare_memory_pays_for_one_capture_and_without_it_the_cache_is_stocks_size(
    as_gpu, caches, monkeypatch
):
    arguments = with_rows(1, max_new_tokens=110, min_new_tokens=110)
    assert same_as_stock(tiny.model(), arguments)["recordings"] == 1
    monkeypatch.setenv(memory.VARIABLE, "0")
    sizes, grow, model = [], kv_cache.KVCache.grow, tiny.model()
    monkeypatch.setattr(
        kv_cache.KVCache, "grow", lambda c, n: sizes.append(n - c.lengths.max()) or grow(c, n)
    )
    assert same_as_stock(model, arguments)["recordings"] >= 3 and max(sizes) <= 33
    assert same_as_stock(model, arguments)["recordings"] == 1, "stock's cache has been this long already"


@pytest.mark.parametrize(("rows", "spare", "captures"), [(8, 39, 1), (64, 39, 1), (256, 39, 1), (256, 12, 3)])
def test_a_rollout_of_qwen3_is_captured_at_most_three_times(rows, spare, captures):
    """Its cache for 256 + 1,024 tokens, on the meta device. An H100 has 39 GiB to spare."""
    start = kv_cache.PromptStates([], None, np.full(rows // 8, 256), np.arange(rows) // 8)
    cache = kv_cache.KVCache(start, 1024, None, None, tiny.CPU)
    shapes = (rows // 8, 8, 256, 128), (rows, 8, 16, 128)
    buffers = [[torch.empty(shape, dtype=torch.bfloat16, device="meta")] * 2 for shape in shapes]
    cache.layers = [kv_cache._Layer(None, None, True, True, *buffers)] * 28
    step = SimpleNamespace(cache=cache, tokens=torch.zeros(rows, 1))
    loop = decode.DecodeLoop(step, SimpleNamespace(uses_graphs=True), decode.History(), 0.0, has_turns=False)
    prompts = SimpleNamespace(ids=torch.zeros(rows, 256), max_length=256 + 1024, end_tokens=None)
    loop.begin(prompts, np.arange(rows), SimpleNamespace(spare_bytes=lambda: spare * 2**30))
    capacities = [1]
    while capacities[-1] < 1023:
        loop._columns = 256 + capacities[-1] + 1
        capacities.append(loop._next_capacity(capacities[-1] + 1))
    assert len(capacities) - 1 <= captures


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "ends"), [(8, False), (64, False), (128, True), (256, False), (256, True)])
def test_captures_in_a_rollout_of_1024_tokens(rows, ends, references, simulator, monkeypatch):
    """A narrow model, whose spare memory holds as many tokens as 39 GiB do of Qwen3-0.6B's."""
    model = tiny.model(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1).cuda()
    spare = 39 * 2**30 // (28 * 8 * 128 * 2) * (8 * 4)
    monkeypatch.setattr(memory.Budget, "spare_bytes", lambda _: spare)
    ids = torch.tensor([tiny.words(256, row // 8) for row in range(rows)], device="cuda")
    arguments = inputs(max_new_tokens=1024, eos_token_id=1, sequence_bias=[[[1], -1.5 if ends else -99.0]])
    with simulator.counting() as counts:
        result = ours(model, arguments | {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    print(f"{counts.captures} captures at {rows} rows")
    assert result.shape[1] == 256 + 1024 and counts.replays > 1000 and counts.captures <= 3


def test_a_large_batch_is_captured_again_once_most_rows_have_ended(as_gpu, caches, monkeypatch):
    monkeypatch.setattr(decode, "_FREE_ROWS", 8)
    counts = same_as_stock(tiny.model(), with_rows(4, max_new_tokens=120, eos_token_id=[1, 2, 3, 4]))
    assert counts["recordings"] == 2 and caches[-1].rows <= 8


def test_a_replay_starts_before_generate_asks_whether_all_rows_have_ended(as_gpu, monkeypatch):
    model, events = tiny.model(), []
    ours(model, inputs())

    def note(owner, name, event):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (own(*a, **k), events.append(event))[0])

    note(OperatorList, "replay", "r")
    note(StoppingCriteriaList, "__call__", "s")
    note(_Decoder, "_next_logits", "f")
    ours(model, inputs())
    assert "".join(events).count("rsf") == notices.counts["grpo-rollouts"]["replayed steps"] > 20


@pytest.mark.gpu
def test_a_replayed_token_makes_one_host_sync(simulator, references):
    model, syncs = tiny.model().cuda(), []
    for tokens in (20, 20, 30):
        with simulator.counting() as counts:
            ours(model, with_rows(1, "cuda", max_new_tokens=tokens, eos_token_id=None))
        syncs.append(counts.syncs)
    assert syncs[2] - syncs[1] == 10 and counts.replays > 20


@pytest.mark.slow
@pytest.mark.gpu(gpus=2, memory="64MiB")
def test_a_cache_that_outgrows_the_gpu_is_made_again_at_stocks_size(references, monkeypatch):
    monkeypatch.setattr(memory.Budget, "spare_bytes", lambda budget: 2**30 * bool(budget.share))
    monkeypatch.setattr(decode, "_GROWTH_IF_UNREAD", 2**16)
    model = tiny.model().cuda()
    arguments = with_rows(1, "cuda", max_new_tokens=2**15, min_new_tokens=20, sequence_bias=[[[1], 99.0]])
    with torch.no_grad():
        ours(model, with_rows(1, "cuda", max_new_tokens=2))
    ballast = torch.empty(40 * 2**20, dtype=torch.uint8, device="cuda")
    assert same_as_stock(model, arguments)["replayed steps"] and memory.share(ballast.device) == 0.25
