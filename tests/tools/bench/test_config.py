"""`regraft bench --config`, on a folder as the `trl` command takes it."""

import json

import pytest
from click.testing import CliRunner

import projects
from regraft.tools.bench import comparing, isolation
from regraft_compat.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(comparing, "apart", lambda _, function, *given: isolation.guarded(function, given))


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "--config", "run.yaml", "--format", "json", *arguments])


def test_the_users_rewards_lora_and_controls_are_measured_and_nothing_is_saved(tmp_path, in_this_process):
    projects.make(tmp_path, "grpo", use_peft=True, advantage_clip=0.5, max_steps=900, push_to_hub=True)
    result = bench()
    assert result.exit_code == 0, result.output
    [found] = json.loads(result.stdout)["workloads"]
    assert (found["trainer"], found["agree"]) == ("grpo", True) and not (tmp_path / "out").exists()
    assert found["patched"]["layer_tokens"] < 0.7 * found["stock"]["layer_tokens"]
    notes = " ".join(found["notes"])  # TRL's default LoRA has dropout
    assert "optimizations are off" not in notes
    assert "controls too" in notes and "set lora_dropout=0" in notes and "judged on two more steps" in notes


@pytest.mark.slow
def test_the_data_tells_the_trainer(tmp_path):
    projects.make(tmp_path, "dpo")
    [found] = json.loads(bench().stdout)["workloads"]
    assert (found["trainer"], found["agree"]) == ("dpo", True) and found["speedup"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "telling"),
    [
        ("sft", {}),
        ("reward", {"center_rewards_coefficient": 0.01}),
        ("rloo", {"normalize_advantages": True}),
        ("kto", {}),
        ("distillation", {}),
    ],
)
def test_the_other_trainers(tmp_path, in_this_process, trainer, telling):
    projects.make(tmp_path, trainer, **telling)
    result = bench()
    assert result.exit_code == 0, result.output
    [found] = json.loads(result.stdout)["workloads"]
    assert (found["trainer"], found["agree"]) == (trainer, True)
    assert f"{trainer}: tier: packed" in found["notes"]


@pytest.mark.slow
def test_another_run_is_exit_1(tmp_path, in_this_process):
    projects.make(tmp_path, "grpo", reward_funcs=["restless.drawn"])
    reward = "import os\ndef drawn(completions, **_): return [float(b) for b in os.urandom(len(completions))]"
    (tmp_path / "restless.py").write_text(reward)
    result = bench()
    assert result.exit_code == 1 and json.loads(result.stdout)["workloads"][0]["differences"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set advantage_clip=-1", "advantage_clip must be a finite number above 0"),
        ("--set lora_rank=4", "has no setting 'lora_rank'"),
        ("--set max_steps=1", "at least 2"),
        ("--model other", "--config names the model and the data"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(tmp_path, arguments, message):
    projects.make(tmp_path, "grpo")
    result = bench(*arguments.split())
    assert result.exit_code == 2 and message in result.stderr
