"""Kernels from the Hub, put in place by the real `kernels` package. Only the download is replaced."""

import time
from unittest import mock

import pytest
import torch
from torch import nn

import tiny
from regraft.core import notices
from regraft.engine.kernels import fusion, selfcheck
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer

kernels = pytest.importorskip("kernels")


class LigerRMSNorm(nn.Module):
    def forward(self, hidden_states):
        return torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    def forward(self, input):
        return nn.functional.silu(input)


def download(repository, _):
    if repository.layer_name not in globals():
        raise FileNotFoundError
    return globals()[repository.layer_name]


@pytest.mark.parametrize("theirs_win", [False, True])
def test_the_faster_kernel_runs_and_is_named(theirs_win, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "1")
    model, batch = tiny.model("qwen3"), tiny.two_groups()
    model._kernels_device = torch.device("cuda")
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("kernels._internals.layer.layer._get_layer_memoize", download),
    ):
        model.set_use_kernels(True, mode=kernels.Mode.TRAINING)
    race = selfcheck.is_faster
    monkeypatch.setattr(selfcheck, "is_faster", lambda *arguments: [race(*arguments), theirs_win][1])
    plan = planner.plan_for(model, tiny.CPU)
    with tiny.forwards_run() as called:
        scores = scorer.score(model, plan, batch, Request())
    tiny.assert_near(scores["log_probs"], tiny.own_log_probs(model, batch))
    assert bool(called[type(model.model.norm)]) == bool(called[type(model.model.layers[0].mlp)]) == theirs_win
    for kind in (fusion.NORMS, fusion.MLPS):
        said = f"{kind}: the kernel from the Hub " + ("runs" if theirs_win else "is replaced")
        assert any(note.startswith(said) for note in notices.notes[fusion.TOPIC])
    assert all(weight.grad is None for weight in model.parameters())


def test_only_a_clear_lead_wins_the_race(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        def kernel(hidden):
            clock[0] += seconds
            return hidden * 2

        return kernel

    inputs = [torch.ones(3, requires_grad=True)]
    assert [selfcheck.is_faster(taking(theirs), taking(1), inputs) for theirs in (0.5, 0.95, 2)] == [
        True,
        False,
        False,
    ]
