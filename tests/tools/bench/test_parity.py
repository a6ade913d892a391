"""`regraft bench parity` passes only when the runs agree and every fast path of the device ran."""

from unittest import mock

import pytest
from click.testing import CliRunner

from regraft import trials
from regraft.core import notices
from regraft.engine.graphs import replay
from regraft.engine.graphs.host_syncs import NotCapturable
from regraft.tools.bench import parity, suite
from regraft.trials import Case
from regraft_compat.cli import main

GRPO = Case("grpo", completion=(1, 24), accumulation=1, options={"gradient_checkpointing": True})
DPO = Case("dpo", steps=1, accumulation=1)


def result_of(case):
    return parity._tried(case.trainer, parity._exact, case)


def test_it_passes_with_every_fast_path(as_gpu):
    found = result_of(GRPO)
    assert (found["agree"], found["differences"]) == (True, [])


@pytest.mark.parametrize("error", [RuntimeError("capture failed"), NotCapturable("it syncs")])
def test_it_is_unknown_when_no_capture_works(error, as_gpu):
    with mock.patch.object(replay, "capture", side_effect=error) as capture:
        found = result_of(GRPO)
    assert capture.called and found["agree"] is None and found["update_error"] < 1e-4
    assert "no decoding step was replayed" in found["differences"] and str(error) in found["differences"][-1]


def test_it_is_unknown_when_no_capture_was_tried(as_gpu):
    found = result_of(GRPO.but(completion=(1, 4)))
    assert (found["agree"], found["differences"]) == (None, ["no decoding step was replayed"])


@pytest.mark.parametrize(
    ("disabled", "case", "path"),
    [("all", DPO, "the packed path"), ("grpo-rollouts", GRPO, "the faster decoder")],
)
def test_it_is_unknown_on_stock_code(disabled, case, path, monkeypatch):
    monkeypatch.setenv("REGRAFT_DISABLE", disabled)
    found = result_of(case)
    assert found["agree"] is None and found["differences"][0].startswith(f"{path} did not run")


@pytest.mark.parametrize(("topic", "agree"), [("layers", None), ("gpu", None), ("dpo", None), ("trl", True)])
def test_any_fallback_of_the_trainer_makes_it_unknown(topic, agree, monkeypatch):
    def measure(run, real=trials.measure):
        notices.fallback(topic, "slower code runs")
        return real(run)

    monkeypatch.setattr(trials, "measure", measure)
    assert result_of(DPO)["agree"] is agree


def test_half_precision_does_not_pass_when_stock_skipped_its_step(monkeypatch):
    def measure(run, real=trials.measure):
        run = real(run)
        run.update *= not run.trainer.args.bf16
        return run

    monkeypatch.setattr(trials, "measure", measure)
    assert "shows nothing" in parity._tried("dpo", parity._rounded, DPO, "sdpa")["error"]


@pytest.mark.parametrize(
    ("agree", "status", "word"), [(True, 0, "yes"), (False, 1, "NO"), (None, 3, "unknown")]
)
def test_unknown_is_no_success(agree, status, word, monkeypatch):
    monkeypatch.setattr(suite, "isolated", lambda *_: [{"name": "grpo", "agree": agree}])
    result = CliRunner().invoke(main, ["bench", "parity"])
    assert result.exit_code == status and word in result.stdout
