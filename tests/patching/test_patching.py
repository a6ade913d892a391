import dataclasses
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import packaging
import pytest
import trl
from packaging.specifiers import SpecifierSet

import regraft
from regraft import patching
from regraft.core import caps
from regraft.patching import PATCHES
from regraft.trainers import TRAINERS
from regraft.trials import Case, build, measure, train


def methods():
    classes = (getattr(trl, spec.trainer_class) for spec in TRAINERS.values())
    members = ((cls, *member) for cls in classes for member in inspect.getmembers(cls, inspect.isfunction))
    return {f"{cls.__name__}.{name}": inspect.unwrap(function) for cls, name, function in members}


def code():
    return {name: function.__code__ for name, function in methods().items()}


def states():
    return {name: outcome.state for name, outcome in regraft.report().items()}


@pytest.fixture
def broken_dpo(monkeypatch):
    """The DPO patch, with one more rule whose anchor no release has."""
    dpo = next(patch for patch in PATCHES if patch.name == "dpo")
    last = dpo.rules_for(patching.installed_versions())[-1]
    missing = dataclasses.replace(last, name="dpo-missing", anchor="self.no_such()", replacement="0", hits=1)
    broken = dataclasses.replace(dpo, rules=(*dpo.rules, missing))
    monkeypatch.setattr(patching, "PATCHES", tuple(broken if patch is dpo else patch for patch in PATCHES))
    return broken.rules_for(patching.installed_versions())


def test_patching_twice_is_patching_once_and_unpatch_gives_all_back():
    stock, signatures = code(), {name: inspect.signature(method) for name, method in methods().items()}
    assert {states()[name] for name in TRAINERS} == {"not applied"}
    regraft.patch()
    once = code()
    assert {name.partition("T")[0] for name in stock if once[name] is not stock[name]} >= {"GRPO", "DPO"}
    assert {name: inspect.signature(method) for name, method in methods().items()} == signatures
    assert {regraft.patch()[name].state for name in TRAINERS} == {"applied"}
    assert code() == once
    regraft.unpatch()
    assert code() == stock
    assert {states()[name] for name in TRAINERS} == {"not applied"}


def test_importing_a_trainer_gives_trls_own_class_and_patches_only_it():
    assert regraft.DPOTrainer is trl.DPOTrainer and regraft.DPOConfig is trl.DPOConfig
    assert {name for name in TRAINERS if states()[name] != "not applied"} == {"dpo"}
    assert states()["dpo"] == "applied"


def test_a_trainer_made_earlier_from_a_subclass_gains_too(tmp_path):
    run = build(Case("dpo", steps=1), tmp_path, patched=False)
    run.trainer.__class__ = type("Mine", (trl.DPOTrainer,), {})
    regraft.patch()
    assert measure(run).report["dpo"].counts["packed"]


@pytest.mark.parametrize(
    ("value", "disabled"), [("dpo", {"dpo"}), (" kto , grpo,", {"kto", "grpo"}), ("all", set(TRAINERS))]
)
def test_disable(monkeypatch, value, disabled):
    monkeypatch.setenv("REGRAFT_DISABLE", value)
    regraft.patch()
    assert {name for name in TRAINERS if states()[name] == "disabled"} == disabled
    assert all(states()[name] == "disabled" for name in states() if name.partition("-")[0] in disabled)


def test_a_disabled_trainer_does_stocks_work(monkeypatch):
    monkeypatch.setenv("REGRAFT_DISABLE", "dpo")
    stock, disabled = (train(Case("dpo", steps=1), patched=side) for side in (False, True))
    assert (disabled.tokens, disabled.report["dpo"].counts) == (stock.tokens, {})


def test_a_misspelt_name_is_an_error(monkeypatch):
    monkeypatch.setenv("REGRAFT_DISABLE", "grop")
    with pytest.raises(ValueError, match=r"REGRAFT_DISABLE names no patch 'grop'\. Did you mean grpo\?"):
        regraft.patch()
    monkeypatch.undo()


def test_a_miss_refuses_its_whole_patch_and_says_so_once(broken_dpo, caplog):
    stock = code()
    regraft.patch()
    outcome = regraft.patch()["dpo"]
    assert {name: states()[name] for name in TRAINERS} == dict.fromkeys(TRAINERS, "applied") | {
        "dpo": "refused"
    }
    fitting = {f"DPOTrainer.{rule.target.rpartition('.')[2]}" for rule in broken_dpo[:-1]}
    assert fitting and all(code()[name] is stock[name] for name in fitting)
    assert "rule dpo-missing does not fit trl." in outcome.reason
    assert f"in trl {trl.__version__}" in outcome.reason and "nearest source" in outcome.reason
    assert caplog.text.count("stock code runs in place of: the patch dpo.") == 1
    assert "dpo-missing" not in caplog.text


@pytest.mark.parametrize("value", ["1", "true"])
def test_strict_makes_a_refusal_an_error(broken_dpo, monkeypatch, value):
    monkeypatch.setenv("REGRAFT_STRICT", value)
    with pytest.raises(regraft.RegraftError, match=r"the patch dpo.*regraft doctor.*unset it"):
        from regraft import DPOTrainer  # noqa: F401


def test_above_the_cap_patches_apply_with_one_warning(monkeypatch, caplog):
    ranges = caps.supported() | {"trl": SpecifierSet(">=0.1,<=0.18.1")}
    monkeypatch.setattr(caps, "supported", lambda: ranges)
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    outcome = regraft.patch()["grpo"]
    assert outcome.state == "applied" and "above regraft's cap" in outcome.reason
    assert caplog.text.count(f"trl {trl.__version__} is above regraft's cap") == 1


def test_the_report_prints_and_pickles():
    report = train(Case("dpo", steps=1), patched=True).report
    assert "\ndpo: applied\n  " in repr(report) and "packed: " in str(report["dpo"])
    assert pickle.loads(pickle.dumps(report)) == report


def test_patched_classes_and_methods_pickle_by_trls_names():
    for thing in (regraft.GRPOTrainer, regraft.DPOTrainer.compute_loss):
        assert b"regraft" not in pickle.dumps(thing) and pickle.loads(pickle.dumps(thing)) is thing


@pytest.mark.parametrize("module", [regraft, patching.Hooks()])
def test_an_unknown_name_is_an_attribute_error(module):
    assert not hasattr(module, "no_such_name") and not hasattr(module, "not.a name")


def test_without_the_train_extra_the_error_says_what_to_install(tmp_path):
    for package in (regraft, packaging):
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    script = "import regraft; print(regraft.report()['grpo']); from regraft import GRPOTrainer"
    done = subprocess.run(
        [sys.executable, "-S", "-E", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "grpo: not applied\n"
    assert done.stderr.splitlines()[-1] == (
        "ImportError: regraft's trainers need trl, transformers, torch, which this environment lacks. "
        'Install regraft with its "train" extra: in a checkout, pip install ".[train]"'
    )
