"""Episodes of several turns, through the functions that GRPO calls, against the model's own `generate`."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

import tiny
from engine.generation.test_graphs import SOFT_CAPS, TRAINER, WIDTH, said
from engine.generation.test_kv_cache import LATENT
from engine.generation.test_prefill import hybrid, shown
from engine.packing.test_vision_encoder import seeing
from regraft.core import notices, threads
from regraft.engine import memory
from regraft.engine.generation import kv_cache, turns
from regraft.engine.generation.generate import CONTINUED, PREFILLED_AGAIN
from regraft.engine.packing.gather import pad_rows
from regraft.engine.packing.images import PrefixKeys, prefix_keys
from regraft.trainers import grpo
from regraft.trainers.online import rollouts

ENDS, TURNS = [1, 2, 3, 4], 4
AGENT = SimpleNamespace(tools=[print], rollout_func=None)


def text_keys():
    batch = tiny.two_groups()
    ids, mask = (x[:, :WIDTH].repeat(2, 1) for x in (batch.input_ids, batch.attention_mask))
    return prefix_keys(tiny.model(), ids, mask, {}), mask


def result_of(turn, row):
    return tiny.words(3 + (5 * turn + 7 * row) % 23, 100 * turn + row)


def play(generate, keys: PrefixKeys, mask, tool=result_of, between=None, device="cpu", **settings):
    """One row leaves after each turn. Returns all rows' prefix keys at their end."""
    rows = [own[real.bool().numpy()] for own, real in zip(keys.table, mask, strict=True)]
    config = GenerationConfig(
        max_new_tokens=20, do_sample=True, eos_token_id=ENDS, pad_token_id=0, **settings
    )
    playing = list(range(len(rows)))
    torch.manual_seed(3)
    for turn in range(TURNS):
        table, real = pad_rows([rows[row] for row in playing], left=True)
        table = table * real
        tables = {"input_ids": keys.token_ids(table), "attention_mask": real} | keys.token_types(table)
        arguments = {name: torch.from_numpy(x).long().to(device) for name, x in tables.items()}
        sampled = generate(**arguments, **keys.inputs_for(keys.images_in(table)), generation_config=config)
        for row, new in zip(playing, sampled[:, table.shape[1] :].tolist(), strict=True):
            length = next((n + 1 for n, token in enumerate(new) if token in ENDS), len(new))
            rows[row] = np.concatenate([rows[row], new[:length], tool(turn, row)])
        del playing[turn % len(playing)]
        if between:
            between(rows)
    return [row.tolist() for row in rows]


def same_episode(model, keys=None, stock_model=None, between=None, **more):
    """Asserts the same tokens and the same random state. Returns the counts and the distinct tokens."""
    keys, stock_model = keys or text_keys(), stock_model or model

    def episode(own, generate):
        return play(generate, *keys, between=between and (lambda rows: between(own, rows)), **more)

    def ours(**arguments):
        return rollouts.generate(grpo.SPEC, TRAINER, model, **arguments)

    stock, state = episode(stock_model, stock_model.generate), torch.get_rng_state()
    notices.clear()
    with mock.patch.object(rollouts.Assumptions, "hold", return_value=True):
        assert rollouts.episode(AGENT, lambda: episode(model, ours)) == stock
    assert torch.equal(torch.get_rng_state(), state)
    assert not any("forward" in vars(module) for module in model.modules())
    distinct = {tuple(row[:n]) for row in stock for n in range(1, len(row) + 1)}
    return notices.counts["grpo-rollouts"], len(distinct)


@pytest.fixture(params=["0", "1"], ids=["eager", "replayed"])
def is_replayed(request, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", request.param)
    return request.param == "1"


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize(
    "model",
    [
        {"kind": "qwen3", "lora": {}},
        {"kind": "mistral", "sliding_window": 11},
        LATENT,
        {"kind": "mistral", "sliding_window": 100},
        SOFT_CAPS | {"attention": "eager"},
        {"kind": "gpt2"},
    ],
    ids=str,
)
def test_a_turn_computes_only_its_new_tokens(model, is_replayed):
    counts, distinct = same_episode(tiny.model(**model))
    assert (counts[CONTINUED], counts[PREFILLED_AGAIN], said()) == (TURNS - 1, 0, "")
    assert bool(counts["replayed steps"]) == is_replayed
    assert counts["recordings"] == is_replayed and (is_replayed or counts["computed tokens"] < distinct)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 11])
def test_rows_that_are_alike_share_a_tools_result(window, is_replayed, monkeypatch):
    monkeypatch.setattr(kv_cache, "_TOKENS_WORTH_SHARING", 1)
    alike = {"top_k": 1, "tool": lambda turn, row: tiny.words(90, turn) + [5 + row] * (turn == 2)}
    counts, _ = same_episode(tiny.model("mistral", sliding_window=window), **alike)
    assert counts[CONTINUED] == TURNS - 1
    assert counts["computed tokens"] < 2 * (WIDTH + 3 * 92) + 8 * 20 * TURNS


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("kind", ["falcon_h1", "qwen3_5_text", "lfm2", "mamba2"])
def test_a_hybrid_goes_on_from_the_states_that_its_rows_ended_with(kind, is_replayed):
    counts, distinct = same_episode(hybrid(kind))
    assert (counts[CONTINUED], said(), bool(counts["replayed steps"])) == (TURNS - 1, "", is_replayed)
    assert is_replayed or counts["computed tokens"] < distinct


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("first", ["with images", "without"])
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava"])
def test_images_are_kept_and_a_tool_may_return_more(kind, first, is_replayed):
    model, processor = seeing(kind)
    arguments = shown(processor)
    ids, mask = arguments["input_ids"], arguments["attention_mask"]
    keys = prefix_keys(model, ids, mask, arguments)
    screenshot = keys.table[2][mask[2].bool().numpy()]
    if first == "without":
        keys.table[:], mask = keys.table[4], mask[4].expand_as(mask)

    def tool(turn, row):
        return screenshot if (turn, row) == (1, 3) else screenshot[-2:]

    special = [n for name, n in vars(model.config).items() if "token_i" in name and isinstance(n, int)]
    counts, _ = same_episode(model, (keys, mask), tool=tool, suppress_tokens=special)
    assert (counts[CONTINUED], said()) == (TURNS - 1, "")


def in_one_turn(change, turn):
    """For `between`, which is called in stock's episode and then in ours."""
    turns = itertools.cycle(range(TURNS))
    return lambda model, rows: next(turns) == turn and change(model, rows)


def retokenize(_, rows):
    for row in rows:
        row[-3:] = 9
        row[-30 if len(row) > 60 else -1] = 8


@pytest.mark.sampled(most=1)
def test_only_the_exact_prefix_is_reused(is_replayed):
    counts, _ = same_episode(tiny.model(), between=retokenize)
    assert counts[CONTINUED] == TURNS - 1


@pytest.mark.slow
@pytest.mark.parametrize("model", [lambda: hybrid("lfm2"), lambda: tiny.model("mistral", sliding_window=6)])
def test_states_that_cannot_be_rewound_are_prefilled_again(model):
    after_the_prompt = in_one_turn(lambda _, rows: rows[-1].put(WIDTH, 5 + (rows[-1][WIDTH] == 5)), 1)
    counts, _ = same_episode(model(), between=after_the_prompt)
    assert (counts[CONTINUED], counts[PREFILLED_AGAIN]) == (TURNS - 2, 1)


def up_projection(model):
    return model.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].weight


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: up_projection(model).data.neg_(),
        lambda model, _: model.base_model.model.model.layers[0].mlp.up_proj.scale_layer(2),
        lambda _, rows: rows[-1].put(0, rows[-1][0] + 1),
    ],
    ids=["a weight", "an adapter's scale", "a prompt"],
)
def test_after_a_change_the_turn_is_prefilled_again(change, is_replayed):
    counts, _ = same_episode(
        tiny.model(lora={}), stock_model=tiny.model(lora={}), between=in_one_turn(change, 1)
    )
    assert (counts[CONTINUED], counts[PREFILLED_AGAIN]) == (TURNS - 2, 1)


def test_the_probe_finds_a_model_that_cannot_go_on(monkeypatch):
    rewind = turns.rewind
    monkeypatch.setattr(
        turns, "rewind", lambda cache, turn: rewind(cache, turn) or cache.layers[0].own[0].zero_()
    )
    assert not same_episode(tiny.model())[0][CONTINUED]
    assert "each tool turn prefills its whole history again, because its logits would differ" in said()


@pytest.mark.slow
@pytest.mark.parametrize(("share", "fits"), [("0.5", True), ("0", False), ("1e-7", False)])
def test_a_gpu_frees_a_cache_beyond_its_share_while_tools_run(share, fits, as_gpu, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, share)
    held = []

    def while_tools_run(*_):
        held.append(getattr(rollouts._current.episode, "nbytes", 0))

    counts, _ = same_episode(tiny.model(), between=while_tools_run)
    assert counts["packed"] == TURNS and (memory.VARIABLE in said()) != fits
    assert (any(held), counts[CONTINUED]) == (fits, fits * (TURNS - 1))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [lambda: tiny.model(lora={}), lambda: hybrid("lfm2")], ids=["text", "hybrid"]
)
def test_on_cuda_a_graph_reads_nothing_that_was_freed_between_turns(model, references):
    on_gpu = model().cuda()
    counts, _ = same_episode(on_gpu, device="cuda")
    assert counts[CONTINUED] == TURNS - 1 and counts["replayed steps"] > 20
    before = torch.cuda.memory_allocated()
    same_episode(on_gpu, device="cuda")
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_graph_is_captured_again_after_a_tool_has_freed_its_workspace(references, simulator):
    """`torch.compile` does that whenever it records a graph."""
    clear = in_one_turn(lambda *_: torch._C._cuda_clearCublasWorkspaces(), 1)
    counts, _ = same_episode(tiny.model(num_hidden_layers=1).cuda(), between=clear, device="cuda")
    assert (counts[CONTINUED], counts["recordings"], said()) == (TURNS - 1, 2, "")


@pytest.mark.slow
def test_a_hybrid_is_prefilled_again_only_in_the_turn_that_brings_an_image(is_replayed):
    model, processor = seeing("qwen3_5")
    arguments = shown(processor)
    keys = prefix_keys(model, arguments["input_ids"], mask := arguments["attention_mask"], arguments)
    screenshot = keys.table[2][mask[2].bool().numpy()]

    def tool(turn, row):
        return screenshot if (turn, row) == (1, 3) else screenshot[-2:]

    special = [n for name, n in vars(model.config).items() if "token_i" in name and isinstance(n, int)]
    counts, _ = same_episode(model, (keys, mask), tool=tool, suppress_tokens=special)
    assert (counts[CONTINUED], counts[PREFILLED_AGAIN], said()) == (TURNS - 2, 1, "")


def test_beside_training_the_warning_names_the_prefetch(as_gpu, monkeypatch):
    monkeypatch.setattr(threads.thread, "is_background", True)
    counts, _ = same_episode(tiny.model(num_hidden_layers=1))
    (warning,) = (line for line in said().splitlines() if "prefills its whole history" in line)
    assert not counts[CONTINUED] and "async_grpo_prefetch" in warning and memory.VARIABLE not in warning


@pytest.mark.slow
def test_under_dropout_an_episode_does_not_depend_on_earlier_ones(as_gpu):
    model = tiny.model(lora={"lora_dropout": 0.3, "lora_alpha": 64}).train()
    sooner = {"sequence_bias": [[[1], 2.0]]}  # some rows end before a first generation's capture

    def ours(**arguments):
        return rollouts.generate(grpo.SPEC, TRAINER, model, **arguments)

    with mock.patch.object(rollouts.Assumptions, "hold", return_value=True):
        found = [rollouts.episode(AGENT, lambda: play(ours, *text_keys(), **sooner)) for _ in range(2)]
    assert found[0] == found[1] and notices.counts["grpo-rollouts"]["replayed steps"]
