"""The examples, on the real model, which they download."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from parity.checks import each_trainer


@pytest.mark.slow
@each_trainer(without=["rloo"])
def test_the_example_learns_on_the_fast_path(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    script = Path(__file__).parents[2] / "examples" / f"{trainer}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"-?\d+\.\d+", done.stdout.splitlines()[-1]))
    assert last > first + 0.3
    assert "tier: packed" in done.stdout
