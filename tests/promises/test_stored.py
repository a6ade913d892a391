"""What a release's training stored opens whole."""

import json
import pickle
import shutil
from importlib import metadata
from pathlib import Path

import pytest
import torch
import trl
from packaging.version import Version

import regraft
from promises import surface, training


@pytest.fixture
def recorded(release, tmp_path, monkeypatch):
    """What the release itself did after the checkpoint. The working directory has a copy of its files."""
    recorded = json.loads((release / "resumed.json").read_text())
    if Version(metadata.version("trl")) < Version(recorded["versions"]["trl"]):
        pytest.skip("the files are of a newer TRL")
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGRAFT_AS_GPU", "0")
    return recorded


def test_training_goes_on_from_the_checkpoint_as_it_did_then(recorded):
    run = training.resume()
    assert run.report["controls"].notes == run.report["guards-checkpoints"].notes == ()
    found = training.outcome(run)
    assert set(recorded["counts"]) - surface.WITHDRAWN <= set(found["counts"])
    if any(
        Version(metadata.version(name)).public != Version(then).public
        for name, then in recorded["versions"].items()
    ):
        pytest.skip("it resumed, but other libraries may sample and log otherwise")
    assert set(recorded["metrics"]) <= set(found["metrics"])
    assert found["completions"] == recorded["completions"]
    assert found["weights"] == pytest.approx(recorded["weights"], abs=1e-5)


@pytest.mark.parametrize("part", ["replay", "averages"])
def test_each_stored_control_shows_in_the_weights(recorded, part):
    """Or a reader that dropped it would pass the test above."""
    path = Path(training.CHECKPOINT, "regraft_controls_state.pt")
    state = torch.load(path, weights_only=True)
    whole = training.outcome(training.resume())
    state[part] = [] if part == "replay" else {name: 0 * value for name, value in state[part].items()}
    torch.save(state, path)
    assert training.outcome(training.resume())["weights"] != pytest.approx(whole["weights"], abs=1e-3)


def test_the_stored_settings_are_compared(recorded):
    run = training.resume(training.ON_BASE.with_options(advantage_clip=None))
    assert f"advantage_clip was 1.5 in {training.CHECKPOINT} and is now off" in run.report["controls"].notes


def test_the_marker_refuses_another_base_model(recorded):
    shutil.rmtree("base")  # so that only the marker can tell
    with pytest.raises(ValueError, match="trained on another base model, 'base'"):
        training.resume(training.CASE.but(seed=1))


def test_the_checkpoints_arguments_are_trls_own(recorded):
    arguments = torch.load(Path(training.CHECKPOINT, "training_args.bin"), weights_only=False)
    assert type(arguments) is trl.GRPOConfig


def test_a_pickled_config_loads_and_pickles_again(recorded):
    config = pickle.loads(Path("config.pickle").read_bytes())
    again = pickle.dumps(config)
    assert regraft.report()["grpo"].state == "not applied"
    assert type(config) is regraft.GRPOConfig
    assert {name: getattr(config, name) for name in training.CONTROLS} == training.CONTROLS
    assert type(pickle.loads(again)) is regraft.GRPOConfig
