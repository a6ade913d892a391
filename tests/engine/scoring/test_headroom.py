"""Checkpointed layers keep their activations as far as spare memory holds them."""

import dataclasses

import pytest
import torch

import tiny
from engine.scoring import spare
from engine.scoring.spare import assert_is_own, batch, checkpointed, counts, log_probs
from regraft.engine import memory
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import cost_model, headroom, scorer
from regraft.engine.scoring.headroom import KEPT, RECOMPUTED


def layer_runs(model, rows, spends=True):
    with tiny.forwards_run() as classes:
        log_probs(model, rows, spends).sum().backward()
    return sum(times for kind, times in classes.items() if kind.__name__ == "Qwen2Attention")


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_fit_are_not_recomputed(reentrant, as_gpu, monkeypatch):
    model, rows = checkpointed(tiny.model(lora={}, num_hidden_layers=5), reentrant), batch(0)
    memory.start_step(0)
    log_probs(model, rows)
    assert layer_runs(model, rows) == 5 + 4  # the first step is measured; the last layer is never recomputed
    memory.start_step(1)
    assert layer_runs(model, rows) == 5 and layer_runs(model, rows, spends=False) == 5 + 4
    two_layers = (
        2.5 * headroom._measured(model.base_model.model).stock_tokens * cost_model.of(model).layer_bytes
    )
    monkeypatch.setenv(memory.VARIABLE, str(two_layers / 2**32))
    counts().clear()
    assert_is_own(model, rows)
    assert counts() == {KEPT: 2, RECOMPUTED: 2}
    monkeypatch.setenv(memory.VARIABLE, "0")
    assert layer_runs(model, rows) == 5 + 4


def test_a_reentrant_checkpoint_that_gives_stock_no_gradient_stays(as_gpu):
    model = tiny.model(lora={}, num_hidden_layers=3).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    spare.start(steps_to_hold=0)
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        log_probs(model, batch(0))
    assert counts() == {RECOMPUTED: 2}


def test_a_pass_grows_with_spare_memory_and_never_shrinks(as_gpu, monkeypatch):
    model = checkpointed(tiny.model(lora={}))
    assert headroom.most_tokens(model, 100) == 100
    spare.start(steps_to_hold=0)
    found = []
    for share in ("0", "0.0001", "0.001", "0.5"):
        monkeypatch.setenv(memory.VARIABLE, share)
        with memory.recoverable():
            found.append(headroom.most_tokens(model, 100))
    assert found[0] == 100 and found == sorted(set(found))


@pytest.mark.gpu(gpus=2, memory="64MiB")
def test_layers_are_weighed_as_they_run(references, monkeypatch):
    """Eager attention keeps its scores, which no config tells of."""
    model = checkpointed(tiny.model(attention="eager", lora={}, num_hidden_layers=6).to("cuda:0"))
    rows = batch(0, "cuda:0", longest=100)
    log_probs(model, rows).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    memory.start_step(0)
    log_probs(model, rows).sum().backward()
    peak, share = torch.cuda.max_memory_allocated(), 0.1
    monkeypatch.setenv(memory.VARIABLE, str(share))
    memory.start_step(1)
    log_probs(model, rows).sum().backward()
    assert counts()[KEPT] and counts()[RECOMPUTED]
    assert peak < torch.cuda.max_memory_allocated() <= peak + share * (64 * 2**20 - peak)


@pytest.mark.parametrize(
    ("prompt", "options", "is_recomputed"),
    [
        (1, {}, True),
        (60, {}, False),  # few logits, and few tokens in its MLP
        (1, {"vocab_size": tiny.VOCABULARY}, False),
        (60, {"attention": "eager"}, True),
        (60, {"is_sharded": True}, True),
    ],
    ids=str,
)
def test_the_last_layer_is_recomputed_only_where_it_would_lift_the_peak(
    prompt, options, is_recomputed, as_gpu
):
    settings = {"vocab_size": 1024, **options}
    is_sharded = settings.pop("is_sharded", False)
    model = checkpointed(tiny.model(lora={}, **settings))
    rows = tiny.padded([tiny.words(prompt, 0), tiny.words(prompt, 1)], [tiny.words(8, 2), tiny.words(8, 3)])
    plan = dataclasses.replace(planner.plan_for(model, tiny.CPU), is_sharded=is_sharded)
    values = scorer.score(model, plan, rows, Request(spare_bytes=0))["log_probs"]
    with tiny.forwards_run() as classes:
        values.sum().backward()
    again = sum(times for kind, times in classes.items() if kind.__name__ == "Qwen2Attention")
    assert plan.trims_last_layer and again == 1 + is_recomputed
