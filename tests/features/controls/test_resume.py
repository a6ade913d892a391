import datetime
import json

import numpy as np
import pandas
import pytest
import torch
import trl

from features.controls.oracle import EVERYTHING, FLAT, OTHER, VARIED, error, observe, scripted
from regraft.features.controls import storage

TABLES = [VARIED, FLAT, OTHER, FLAT, FLAT, FLAT, VARIED, FLAT, FLAT, FLAT, FLAT, OTHER]
SAVING = {"save_strategy": "steps", "save_steps": 2, "beta": 0.5}


@pytest.mark.parametrize(
    ("lora", "controls"),
    [
        pytest.param(
            True,
            {"replay_buffer_size": 2, "defer_rerolling": True, "ref_model_ema_alpha": 0.3},
            marks=pytest.mark.slow,
        ),
        pytest.param(False, {"dynamic_sampling": True, "ref_model_ema_alpha": 0.3}, marks=pytest.mark.slow),
        (True, EVERYTHING),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, lora, controls):
    case = scripted(TABLES, steps=5, **SAVING, **controls).but(lora=lora)
    _, whole = observe(case, tmp_path / "whole")
    checkpoint = str(tmp_path / "whole" / "checkpoint-2")
    _, resumed = observe(case, tmp_path / "resumed", resume_from_checkpoint=checkpoint)
    assert resumed.calls == whole.calls[-len(resumed.calls) :]
    for step in range(3):
        assert error(resumed.update(step), whole.update(2 + step)) < 1e-3


def test_a_checkpoint_holds_trls_config_and_the_controls_beside_it(tmp_path):
    case = scripted(TABLES, steps=3, **SAVING, replay_buffer_size=2, advantage_clip=1.5)
    observe(case, tmp_path)
    folder = tmp_path / "checkpoint-2"
    assert b"regraft.controls" not in (folder / "training_args.bin").read_bytes()
    assert type(torch.load(folder / "training_args.bin", weights_only=False)) is trl.GRPOConfig
    saved = json.loads((folder / "regraft_controls.json").read_text())
    assert saved == {"schema": 1, "controls": {"advantage_clip": 1.5, "replay_buffer_size": 2}}

    run, _ = observe(case.with_options(advantage_clip=None), tmp_path, resume_from_checkpoint=str(folder))
    assert f"advantage_clip was 1.5 in {folder} and is now off" in run.report["controls"].notes

    (folder / storage.STATE).write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"cannot be read. Delete it"):
        observe(case, tmp_path, resume_from_checkpoint=str(folder))
    (folder / storage.STATE).unlink()
    run, _ = observe(case, tmp_path, resume_from_checkpoint=str(folder))
    assert any("start afresh" in note for note in run.report["controls"].notes)


@pytest.mark.parametrize("change", ["batch", "generations", "beta"])
@pytest.mark.slow
def test_stored_rollouts_that_no_longer_fit_are_sampled_again(tmp_path, change):
    case = scripted([VARIED] * 12, steps=3, **SAVING, async_grpo_prefetch=True, replay_buffer_size=4)
    observe(case.with_options(beta=0.0) if change == "beta" else case, tmp_path)
    case = case.but(**{"batch": {"accumulation": 1}, "generations": {"generations": 2}, "beta": {}}[change])
    run, record = observe(case, tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [len(call) for call in record.calls] == [case.accumulation * case.batch]
    assert ("no longer fit" in str(run.report["controls"])) == (change != "batch")


def test_waiting_prompts_keep_their_columns(tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGBA", (3, 2), (1, 2, 3, 4))
    plain = {"prompt": [{"role": "user", "content": "é"}], "day": datetime.date(2020, 2, 29), "raw": b"\0"}
    plain |= {"empty": b"", "at": pandas.Timestamp("2020-02-29 12:30", tz="Asia/Kolkata")}
    storage.save_state(tmp_path, {"sampler": [plain | {"image": image, "array": np.arange(3)}]})
    (loaded,) = storage.load_state(tmp_path)["sampler"]
    assert loaded.pop("image").tobytes() == image.tobytes()
    assert loaded.pop("array").tolist() == [0, 1, 2]
    assert loaded == plain
