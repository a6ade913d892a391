"""On a TRL whose relied-on code no validated release has, the optimizations that rely on it are off."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    metadata.version("trl") not in ("1.20.0", "1.21.0"), reason="the edits are of these releases"
)

SERVED = "            inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]\n"
CENTRED = (
    '            inputs = {**inputs, "advantages": inputs["advantages"] - inputs["advantages"].mean()}\n'
)
BALANCED = "        if self.aux_loss_enabled:\n            aux_loss = outputs.aux_loss"
EDITS = {
    "grpo_trainer.py": (SERVED, SERVED + CENTRED),
    "dpo_trainer.py": (BALANCED, "        loss = loss - outputs.entropy.mean()\n" + BALANCED),
    "kto_trainer.py": ("calculate_KL", "calculate_kl"),
}
TRAIN = """
import json
from regraft.trials import Case, differences, train_both
found = {}
for name in ("grpo", "dpo", "kto"):
    stock, patched = train_both(Case(name, steps=1, batch=2, accumulation=4))
    found[name] = {"differences": differences(stock, patched)}
    found[name] |= {key: str(patch) for key, patch in patched.report.items()}
print(json.dumps(found))
"""


def test_each_edit_costs_the_optimizations_that_rely_on_it_and_the_run_is_stocks(tmp_path):
    shutil.copytree(Path(util.find_spec("trl").origin).parent, tmp_path / "trl")
    for name, (old, new) in EDITS.items():
        file = tmp_path / "trl" / "trainer" / name
        assert old in file.read_text("utf-8")
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("REGRAFT_")}
    done = subprocess.run(
        [sys.executable, "-c", TRAIN], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    grpo, dpo, kto = json.loads(done.stdout.splitlines()[-1]).values()
    assert grpo["differences"] == dpo["differences"] == kto["differences"] == []

    assert "refused" in grpo["grpo-regroup"] and "GRPOTrainer._prepare_inputs" in grpo["grpo-regroup"]
    assert "packed: 4" in grpo["grpo"] and "sharing a pass between micro-batches is off" in grpo["grpo"]
    assert "packed: 1" in grpo["grpo-rollouts"]
    assert "refused" in dpo["dpo"] and "DPOTrainer._compute_loss" in dpo["dpo"]
    assert done.stderr.count("has not validated") == 3  # one for each run
    assert "the patch grpo-regroup; sharing a pass between micro-batches in GRPO" in done.stderr
    assert "_compute_loss" not in done.stderr and "_prepare_inputs" not in done.stderr
    assert "refused (this TRL has no KTOTrainer.calculate_KL)" in kto["kto"]
