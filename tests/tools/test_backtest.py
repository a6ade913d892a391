"""Single rows of the back-test, and what the recorded one must show."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def rows(*arguments):
    """Each release's cells for GRPO, DPO and KTO."""
    done = subprocess.run(
        [sys.executable, "-m", "tools.backtest", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    cells = (line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| 1."))
    return {row[0]: row[1:4] for row in cells}


@pytest.mark.slow
def test_a_release_gets_neither_its_own_rules_nor_its_own_digests():
    assert rows("1.5.1", "1.6.0", "--source-only") == {
        "1.5.1": ["known", "known", "known"],
        "1.6.0": ["new", "new", "refused"],
    }


@pytest.mark.slow
def test_training_gets_neither_of_them_either():
    found = rows("1.6.0", "--trainer", "dpo", "--trainer", "kto")
    assert found == {"1.6.0": ["new", "new: packed", "refused: stock"]}


def test_a_run_that_differs_or_is_no_longer_packed_fails_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from tools.backtest.table import losses

    def row(run, tier):
        return {"1.2.0": {"trained": {"dpo": {"run": run, "tier": tier}}}}

    packed, stock = row("same", "packed"), row("same", "stock")
    assert losses(stock, packed) == losses(row("void", ""), packed) == ["dpo on 1.2.0"]
    assert losses(row("differs", "packed"), {}) == ["dpo on 1.2.0"]
    assert losses(packed, stock) == losses(stock, stock) == losses(stock, {}) == []


def test_in_the_recorded_back_test_most_minor_releases_stay_packed_and_none_differs():
    recorded = json.loads((ROOT / "matrix" / "backtest.json").read_text())["releases"]
    assert all(run["run"] != "differs" for row in recorded.values() for run in row["trained"].values())
    minors = [
        row
        for name, row in recorded.items()
        if Version("1.1") <= Version(name) <= Version("1.21") and not Version(name).micro
    ]
    tiers = [{row["trained"][trainer]["tier"] for trainer in ("grpo", "dpo", "kto")} for row in minors]
    assert len(minors) == 18 and tiers.count({"packed"}) >= 14
    for row in minors:  # new source is packed only by a trial's verdict
        for trainer, run in row["trained"].items():
            assert run["had_trial"] or row["trainers"][trainer] != "new source"
