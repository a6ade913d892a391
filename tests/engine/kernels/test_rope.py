"""The fused rotation replaces a function that all models of a family share."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from transformers.models.qwen2 import modeling_qwen2

import tiny
from regraft.engine.kernels import fusion, rope

PLAN = fusion.FusionPlan(frozenset({fusion.ROPE}))


@pytest.fixture
def own_rotations(monkeypatch):
    """Counts the tensors that the family's own function rotates."""
    with fusion.fused(tiny.model(), PLAN):  # the first use tries that function
        pass
    monkeypatch.setattr(modeling_qwen2, "rotate_half", spy := mock.Mock(wraps=modeling_qwen2.rotate_half))
    return spy


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_another_threads_model_keeps_its_own_rotation(own_rotations):
    model, other, batch = tiny.model(), tiny.model(), tiny.two_groups()
    with fusion.fused(model, PLAN):
        fused = tiny.own_log_probs(model, batch)
        assert own_rotations.call_count == 0
        theirs = in_another_thread(tiny.own_log_probs, other, batch)
        assert own_rotations.call_count == 4
    assert torch.equal(theirs, tiny.own_log_probs(other, batch))
    tiny.assert_near(fused, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_autograds_thread_recomputes_is_fused_again(reentrant, own_rotations):
    model, batch = tiny.model().train(), tiny.two_groups()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with fusion.fused(model, PLAN):
        log_probs = tiny.own_log_probs(model, batch)
    found = in_another_thread(tiny.gradient, model, log_probs)
    assert own_rotations.call_count == 0
    assert not isinstance(modeling_qwen2.apply_rotary_pos_emb, rope.FusedRope)
    tiny.assert_near(found, tiny.gradient(model, tiny.own_log_probs(model, batch)))


def test_each_pair_of_tables_gets_its_own_matrices():
    stock, states = modeling_qwen2.apply_rotary_pos_emb, torch.randn(2, 1, 4, 3, 8).unbind()
    fused, (cos, sin, other) = rope.FusedRope(stock), torch.randn(3, 1, 3, 8)
    for tables in [(cos, sin), (cos, other), (other, sin)] * 2:
        torch.testing.assert_close(fused(*states, *tables), stock(*states, *tables))
