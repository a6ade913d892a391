"""What the docs say was trained, was."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from parity.checks import is_named, tier_on
from parity.options import LOSS_TIERS, VARIANTS
from regraft.core import caps
from regraft_compat.checks import training
from regraft_compat.project.config import for_project

ROOT = Path(__file__).parents[2]
LOCKS = sorted((ROOT / "matrix" / "locks").glob("trl-*.txt"))
RESULTS = {path: json.loads(path.read_text()) for path in (ROOT / "matrix" / "training").rglob("*.json")}


def test_the_tables_and_the_shipped_digests_are_those_of_the_results():
    done = subprocess.run(
        [sys.executable, "-m", "tools.tables", "--check"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_recorded_run_passed():
    assert [str(path) for path, result in RESULTS.items() if not result["passed"]] == []


def stated(case):
    """The tier and the refusal that the tests ask of a recorded case."""
    trainer, name = case["trainer"], case["name"]
    if name == "loss_type":
        return LOSS_TIERS.get(json.loads(case["value"]), "packed"), None
    variant = next(each for each in VARIANTS[trainer][name] if json.dumps(each.value) == case["value"])
    return variant.tier, variant.refusal


def test_the_stated_tiers_and_refusals_of_options_are_the_recorded_ones():
    results = [result for path, result in RESULTS.items() if path.parent.name == "options"]
    assert results
    for result in results:
        release = result["versions"]["trl"]
        for case in (case for case in result["cases"] if case.get("tier", "absent") != "absent"):
            tier, refusal = stated(case)
            if case["tier"] == "refused":
                assert is_named(case["notes"][0], refusal), (release, case)
            else:
                assert case["tier"] == tier_on(release, tier), (release, case)


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_each_cap_has_the_sweeps_that_raising_it_demands(package):
    [cap] = (Version(spec.version) for spec in caps.supported()[package] if spec.operator == "<=")
    swept = training.read(for_project(ROOT), package, pytest.fail).by_suite
    assert swept and all(cap in versions for versions in swept.values())


def test_every_lock_is_plain_and_was_trained_as_it_stands():
    assert len(LOCKS) >= 47
    for lock in LOCKS:
        lines = lock.read_text().splitlines()
        assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", line) for line in lines), lock.name
        versions = RESULTS[ROOT / "matrix" / "training" / f"{lock.stem}.json"]["versions"]
        assert {f"{name}=={version}" for name, version in versions.items() if name != "python"} <= set(lines)


@pytest.mark.parametrize("package", ["trl", "transformers", "peft", "accelerate", "torch"])
def test_each_cap_was_trained(package):
    [cap] = (Version(spec.version) for spec in caps.supported()[package] if spec.operator == "<=")
    assert cap in {Version(result["versions"][package]) for result in RESULTS.values() if result["passed"]}
