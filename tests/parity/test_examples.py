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
    assert (first - last if trainer == "distillation" else last - first) > 0.3  # it prints a divergence
    assert "tier: packed" in done.stdout


@pytest.mark.slow
def test_the_agent_keeps_its_kv_cache_and_samples_what_stock_samples(tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5.13")
    script, printed = Path(__file__).parents[2] / "examples" / "agent.py", []
    for variable, value in ("REGRAFT_STRICT", "1"), ("REGRAFT_DISABLE", "all"):
        monkeypatch.setenv(variable, value)
        done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout)
    assert ["turns that kept their KV cache" in text for text in printed] == [True, False]
    assert printed[0].splitlines()[-1] == printed[1].splitlines()[-1]
