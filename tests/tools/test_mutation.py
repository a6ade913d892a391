"""An edit, a rename and a harmless change. `nox -s mutants` draws 200."""

import subprocess
import sys
from pathlib import Path

# Its forks must be the first to import TRL, so it gets a process of its own.
SCRIPT = """
import contextlib, os, shutil, sys
from pathlib import Path
from tools.mutation import __main__ as tester
from tools.mutation.mutants import Mutant

with contextlib.suppress(SystemExit):
    tester.main(["--count", "3", "--trainer", "grpo"])

# Had `check` passed this edit, and run time too, the judge must say so.
os.environ["REGRAFT_TRUST_UNTRAINED"] = "1"
root, path = Path(sys.argv[1]), "trl/trainer/grpo_trainer.py"
shutil.copytree(tester.installed() / "trl", root / "trl")
loss = "return self._compute_loss(model, inputs)"
(root / path).write_text((root / path).read_text().replace(loss, loss + ' / inputs["completion_mask"].sum()'))
print(tester.judge(Mutant("edit", "", {}, ["grpo"]), "green", root)[1])
"""


def test_no_mutant_is_misjudged_and_a_false_green_would_show(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path.resolve()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "seed 0: 0 of 3 misjudged" in done.stdout, done.stdout + done.stderr
    assert "harmless: green" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("false green: grpo: "), done.stdout + done.stderr
