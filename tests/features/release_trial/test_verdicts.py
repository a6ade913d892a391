"""What becomes of a run on source that no validated release has, by what the trial finds."""

import dataclasses
import sys

import numpy as np
import pytest
import trl

import regraft
from parity.checks import TRAINERS, each_trainer
from parity.vision import with_images
from regraft.features.release_trial import child, settings, store
from regraft.features.release_trial.settings import Settings
from regraft.trainers.shared.verdict import Verdict
from regraft.trials import Case, differences, release, train, train_both
from regraft.upstream import releases

DPO = Case("dpo", steps=1, accumulation=1)
EVERYTHING = Verdict(["the tiled head", "packing"])


@pytest.fixture(autouse=True)
def unvalidated(monkeypatch, tmp_path):
    monkeypatch.setattr("regraft.upstream.sources.unvalidated", lambda *_: ["compute_loss"])
    monkeypatch.setenv("REGRAFT_CACHE_DIR", str(tmp_path))


def test_patches_wait_for_the_trial_without_a_word(caplog):
    outcome = regraft.patch()["dpo"]
    assert outcome.state == "not applied" and "release trial" in outcome.reason
    assert caplog.messages == []


def test_without_the_trial_they_are_refused(monkeypatch, caplog):
    monkeypatch.setenv("REGRAFT_DISABLE", "release-trial")
    assert regraft.patch()["dpo"].state == "refused"
    [message] = caplog.messages
    assert all(name in message for name in TRAINERS) and "compute_loss" not in message


@each_trainer(nightly=set(TRAINERS) - {"grpo"})
def test_the_cases_exercise_every_optimization(trainer):
    wanted = {each.name for each in TRAINERS[trainer].optimizations if releases.has(each.version_range)}
    if trainer == "rloo":  # its default has a KL term inside the advantage, so no group's are all zero
        wanted.remove("skipping rows with no advantage")
    verdict = release.judge(Settings(trainer))
    assert set(verdict.kept) >= wanted and not verdict.off


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        Settings("dpo", {"loss_type": "ipo", "precompute_ref_log_probs": True}, adapter="IA3"),
        Settings("dpo", {"sync_ref_model": True}, adapter=None, has_experts=True),
        Settings("grpo", {"beta": 0.1, "num_iterations": 2}, adapter="IA3", has_experts=True),
        Settings("sft", {"packing": True, "pad_to_multiple_of": 512}, adapter=None),
        Settings("reward", {"center_rewards_coefficient": 0.1}, adapter="IA3"),
    ],
    ids=lambda chosen: f"{chosen.trainer}-{chosen.adapter}",
)
def test_other_adapters_experts_and_options_are_tried(chosen):
    verdict = release.judge(chosen)
    assert "packing" in verdict.kept and not verdict.off


@pytest.mark.slow
def test_under_vllm_what_relies_on_the_terms_of_the_loss_stays_off():
    verdict = release.judge(Settings("grpo", untried="vLLM"))
    assert "packing" in verdict.kept and verdict.off["regrouping"] == "the trial cannot try vLLM"


def test_a_stored_verdict_is_obeyed(monkeypatch, caplog):
    monkeypatch.setattr(store, "read", lambda _: Verdict(["the tiled head"], {"packing": "it differs"}))
    stock, patched = train_both(DPO)
    assert differences(stock, patched) == []
    assert patched.report["dpo"].counts["rows"] and "packed" not in patched.report["dpo"].counts
    [message] = caplog.messages
    assert "turned off in DPO: packing (it differs)" in message

    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(regraft.RegraftError, match="it differs"):
        train(DPO, patched=True)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (child, "TIME_LIMIT", 0.01, "did not end within"),
        (sys, "executable", "no-such-python", "could not be run"),
        (sys, "path", None, "crashed (RuntimeError: broken)"),
    ],
)
def test_a_trial_that_does_not_finish_means_stock(owner, name, value, reason, monkeypatch, tmp_path, caplog):
    (tmp_path / "regraft.py").write_text("raise RuntimeError('broken')")
    monkeypatch.setattr(owner, name, value or [str(tmp_path), *sys.path])
    run = train(DPO, patched=True)
    assert run.report["dpo"].state == "refused" and not run.report["dpo"].counts
    [message] = caplog.messages
    assert reason in message and not (tmp_path / "release-trials").exists()


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00",
        b'{"schema": 1, "kept"',
        b"[]",
        b'{"schema": 2, "kept": [], "off": {}}',
        b'{"schema": 1, "kept": [1], "off": {}}',
    ],
)
def test_a_damaged_verdict_is_none(damage, tmp_path):
    store.write(Settings("dpo"), EVERYTHING)
    assert store.read(Settings("dpo")) == EVERYTHING and store.read(Settings("dpo", {"beta": 1})) is None
    next(tmp_path.glob("release-trials/*")).write_bytes(damage)
    assert store.read(Settings("dpo")) is None


def test_only_what_can_change_the_run_is_copied(tmp_path):
    options = {"temperature": 0.7, "loss_type": "dr_grpo"}
    others = {"learning_rate": 0.5, "max_completion_length": 9, "log_completions": True, "seed": 3}
    args = regraft.GRPOConfig(tmp_path, use_cpu=True, bf16=False, **options, **others)
    copied = settings.of(TRAINERS["grpo"], args).options
    assert copied.items() >= options.items() and not copied.keys() & others.keys()


def test_an_option_of_a_new_release_is_copied_or_named(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Newer(trl.GRPOConfig):
        normalize_by_length: bool = False
        schedule: dict | None = None

    monkeypatch.setattr(trl, "GRPOConfig", Newer)
    new = {"normalize_by_length": True, "schedule": {"a": 1}, "num_iterations": np.int64(2)}
    chosen = settings.of(TRAINERS["grpo"], Newer(tmp_path, use_cpu=True, bf16=False, **new))
    assert chosen.options["normalize_by_length"] and type(chosen.options["num_iterations"]) is int
    assert chosen.untried == "schedule" and "schedule" not in chosen.options


def test_a_run_with_images_is_not_tried(caplog):
    run = train(with_images(DPO.but(model_type="llava", lora=False)), patched=True)
    assert not run.report["dpo"].counts and "the trial cannot try images" in caplog.text
