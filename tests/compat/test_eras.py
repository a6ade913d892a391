"""The releases that `nox -s smoke` trains on by default."""

import runpy
from pathlib import Path

from packaging.version import Version

from regraft.patching import PATCHES

ROOT = Path(__file__).parents[2]
LOCKED = sorted((path.stem.removeprefix("trl-") for path in ROOT.glob("matrix/locks/trl-*.txt")), key=Version)
SELECTION = runpy.run_path(str(ROOT / "tools" / "selection.py"))  # here, `tools` is the folder of tests


def test_every_rule_for_trl_applies_on_one_of_a_few_releases():
    releases = SELECTION["eras"](LOCKED)
    rules = [rule for patch in PATCHES for rule in patch.rules if rule.package == "trl"]
    assert rules
    assert [rule.name for rule in rules if not any(map(rule.covers, releases))] == []
    assert len(releases) < len(LOCKED) / 3


def test_a_new_lock_becomes_the_newest_anchor():
    before, after = (SELECTION["anchors"](locked) for locked in (LOCKED, [*LOCKED, "99.0.0"]))
    assert set(before) <= set(LOCKED)
    assert after == [*before[:-1], "99.0.0"]
