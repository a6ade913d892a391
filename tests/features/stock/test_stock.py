"""Changing `from trl import` to `from regraft import` breaks no script, and hides no stock trainer."""

import subprocess
import sys

import pytest
import transformers
import trl

import regraft
from regraft.trainers import TRAINERS
from regraft.trials import Case, build
from regraft.trials.models import load_model


def test_another_name_is_trls_own_and_patches_nothing(caplog):
    from regraft import ModelConfig, TrlParser, get_peft_config

    assert (ModelConfig, TrlParser, get_peft_config) == (trl.ModelConfig, trl.TrlParser, trl.get_peft_config)
    assert {outcome.state for outcome in regraft.report().values()} <= {"not applied", "not needed"}
    assert not caplog.text
    with pytest.raises(ImportError, match="cannot import name 'NoSuchTrainer' from 'regraft'"):
        from regraft import NoSuchTrainer  # noqa: F401


def test_regrafts_own_modules_import_without_trl():
    light = "import sys; from regraft import core, features, tools; assert 'trl' not in sys.modules"
    subprocess.run([sys.executable, "-c", light], check=True)


def test_an_uncovered_trainer_says_once_that_it_is_stock(monkeypatch, caplog, tmp_path):
    kind = type("OtherTrainer", (transformers.Trainer,), {"__module__": "trl.trainer.other_trainer"})
    monkeypatch.setattr(trl, "OtherTrainer", kind, raising=False)
    arguments = load_model(Case("dpo")), transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    regraft.patch()
    transformers.Trainer(*arguments)
    assert "stock" not in caplog.text
    type("Mine", (kind,), {})(*arguments)
    assert "regraft: stock: OtherTrainer is stock TRL's: regraft has no patch for it" in caplog.text
    assert regraft.OtherTrainer is kind and caplog.text.count("OtherTrainer") == 1


@pytest.mark.parametrize("name", ["rloo", "sft", "reward"])
def test_before_its_first_release_a_trainer_is_stock_and_says_so(name, monkeypatch, caplog):
    spec = TRAINERS[name]
    monkeypatch.setitem(vars(spec), "version_range", ">=99")
    assert getattr(regraft, spec.config_class) is getattr(trl, spec.config_class) and not caplog.text
    for _ in range(2):
        assert getattr(regraft, spec.trainer_class) is getattr(trl, spec.trainer_class)
    assert caplog.text.count(f"{spec.trainer_class} is stock TRL's: regraft speeds it up on trl>=99") == 1
    assert regraft.report()[name].state == "not applied"


def test_a_covered_trainer_is_not_called_stock(caplog, tmp_path):
    build(Case("dpo"), tmp_path, patched=True)
    assert regraft.report()["stock"].state == "applied" and "is stock" not in caplog.text
