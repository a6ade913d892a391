"""A few mutants of TRL. `nox -s mutants` draws 200."""

import ast
import random
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Its forks must be the first to import TRL, so it gets a process of its own.
SCRIPT = """
import contextlib, os, shutil, sys
from pathlib import Path
from tools.mutation import __main__ as tester
from tools.mutation.mutants import Mutant

with contextlib.suppress(SystemExit):
    tester.main([*(f"--only={number}" for number in range(1, 5)), "--trainer", "dpo"])

# Had run time trusted this edit, the judge must say so.
os.environ["REGRAFT_TRUST_UNTRAINED"] = "1"
root, path = Path(sys.argv[1]), "trl/trainer/grpo_trainer.py"
shutil.copytree(tester.installed() / "trl", root / "trl")
loss = "return self._compute_loss(model, inputs)"
(root / path).write_text((root / path).read_text().replace(loss, loss + ' / inputs["completion_mask"].sum()'))
mutant = Mutant("edit", "", {}, "grpo")
print(tester.fault(mutant, "unknown", tester.trained(mutant, root, 0)))
"""

FUNCTION = """
def total(self, items, rate=2):
    weighted = [item * rate for item in items]
    if weighted:
        result = sum(map(lambda item: item + 1, weighted))
    else:
        result = -1
    self._metrics["train"]["total"].append(result)
    return result
"""


def test_no_mutant_is_misjudged_and_another_run_would_show(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path.resolve()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "seed 0: 0 of 4 misjudged" in done.stdout, done.stdout + done.stderr
    assert "cosmetic: green, packed\n" in done.stdout
    assert "refactoring: unknown, packed after a trial\n" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("another run: "), done.stdout + done.stderr


def test_each_refactoring_changes_the_source_and_not_the_result(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from tools.mutation.refactorings import REFACTORINGS, refactored

    class Trainer:
        _metrics = {"train": {"total": [], "calls": []}}  # noqa: RUF012

    [function], seen = ast.parse(FUNCTION).body, set()
    for seed in range(60):
        draw, names = random.Random(seed), {}
        name, text = refactored(function, draw.choice(function.body), draw)
        exec(text, names)
        assert text != ast.unparse(function)
        assert (names["total"](Trainer(), [1, 2]), names["total"](Trainer(), [])) == (8, -1), text
        seen.add(name)
    assert seen == set(REFACTORINGS)
