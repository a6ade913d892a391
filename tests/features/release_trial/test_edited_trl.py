"""Whole runs on edited copies of TRL, as on a release that came out after regraft's."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import pytest

from launching import torchrun

pytestmark = pytest.mark.skipif(
    metadata.version("trl") not in ("1.20.0", "1.21.0"), reason="the edits are of these releases"
)

SERVED = "            inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]\n"
CENTRED = (
    '            inputs = {**inputs, "advantages": inputs["advantages"] - inputs["advantages"].mean()}\n'
)
LOSS = "    def _compute_loss(self, model, inputs):\n"
COUNTED = '        self._metrics["train"]["rows"].append(float(len(inputs["prompt_ids"])))\n'
BALANCED = "        if self.aux_loss_enabled:\n            aux_loss = outputs.aux_loss"
BONUS = "        if self.use_weighting:\n            loss = loss - outputs.entropy.mean()\n"

TRAIN = """
import json, os, sys
from regraft.trials import Case, differences, train_both
from regraft.trials.models import model_folder
runs = json.loads(sys.argv[1])
cases = [Case(name, steps=1, batch=2, accumulation=4, options=options) for name, options in runs]
list(map(model_folder, cases))
found = []
for case in cases:
    stock, patched = train_both(case)
    report = {name: str(entry) for name, entry in patched.report.items()}
    found.append({"differences": differences(stock, patched)} | report)
with open(f"rank-{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump(found, file)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    shutil.copytree(Path(util.find_spec("trl").origin).parent, tmp_path / "trl")
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REGRAFT_TRUST_UNTRAINED", raising=False)
    monkeypatch.setenv("REGRAFT_CACHE_DIR", str(tmp_path / "cache"))

    def replace(trainer, old, new):
        file = tmp_path / "trl" / "trainer" / f"{trainer}_trainer.py"
        assert old in file.read_text("utf-8")
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")

    return replace


def train(*runs):
    done = subprocess.run([sys.executable, "train.py", json.dumps(runs)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(Path("rank-0.json").read_text())
    assert [run["differences"] for run in found] == [[]] * len(runs)
    return found, done.stderr


def test_an_edit_costs_only_the_optimizations_that_it_breaks(edit):
    edit("grpo", SERVED, SERVED + CENTRED)
    edit("grpo", LOSS, LOSS + COUNTED)
    edit("kto", "calculate_KL", "calculate_kl")
    (grpo, again, kto), said = train(("grpo", {}), ("grpo", {"learning_rate": 0.1}), ("kto", {}))

    assert "refused" in grpo["grpo-regroup"] and "GRPOTrainer._prepare_inputs" in grpo["grpo-regroup"]
    assert "passed the release trial" in grpo["grpo"] and "packed: 4" in grpo["grpo"]
    assert "packed: 1" in grpo["grpo-rollouts"] and "packed: 4" in again["grpo"]
    assert said.count("a trial now trains GRPO") == 1  # the second run reads the stored verdict
    assert "turned off in GRPO: regrouping (in the trial" in said
    assert "_compute_loss" not in said and "_prepare_inputs" not in said
    assert "refused (this TRL has no KTOTrainer.calculate_KL)" in kto["kto"]


@pytest.mark.slow
def test_the_trial_has_the_runs_own_options(edit):
    edit("dpo", BALANCED, BONUS + BALANCED)
    (plain, weighted), said = train(("dpo", {}), ("dpo", {"use_weighting": True}))
    assert "packed: " in plain["dpo"] and "so these are on in DPO" in said
    assert "refused" in weighted["dpo"] and "packed: " not in weighted["dpo"]


@pytest.mark.slow
def test_two_ranks_share_one_trial_without_a_store(edit, tmp_path):
    edit("grpo", SERVED, SERVED + CENTRED)
    (tmp_path / "cache").write_text("a file, where a folder should be")
    job = torchrun("train.py", json.dumps([("grpo", {})]), timeout=600)
    assert job.returncode == 0 and job.stdout.count("a trial now trains GRPO") == 1, job.stdout
    for rank in (0, 1):
        [run] = json.loads(Path(f"rank-{rank}.json").read_text())
        assert run["differences"] == [] and "refused" in run["grpo-regroup"] and "packed: " in run["grpo"]


@pytest.mark.slow
def test_the_doctor_runs_the_trial_ahead_of_time(edit, tmp_path):
    edit("grpo", LOSS, LOSS + COUNTED)
    (tmp_path / "grpo.yaml").write_text("use_peft: true\nloss_type: dr_grpo\nlearning_rate: 1.0e-5\n")
    command = [sys.executable, "-m", "regraft_compat", "doctor", "--config", "grpo.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0 and "with LoRA, keeps: the tiled head, packing" in done.stdout, done.stdout
    [run], said = train(("grpo", {"loss_type": "dr_grpo"}))
    assert "packed: 4" in run["grpo"] and "trial" not in said
