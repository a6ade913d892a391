"""Changing `from trl import` to `from regraft import` breaks no script, and hides no stock trainer."""

import subprocess
import sys

import pytest
import transformers
import trl

import regraft
from regraft.trainers import TRAINERS
from regraft.trials import Case, build, train
from regraft.trials.data import make_dataset, make_tokenizer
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


def test_an_experimental_subclass_says_once_by_its_own_name_that_it_is_stock(caplog, capsys, tmp_path):
    gkd, case = pytest.importorskip("trl.experimental.gkd"), Case("sft", chat=True, steps=1)
    rows = make_dataset(case).map(lambda row: {"messages": row["prompt"] + row["completion"]})
    regraft.patch()
    gkd.GKDTrainer(
        model=load_model(case),
        teacher_model=load_model(case.of_teacher()),
        args=gkd.GKDConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, lmbda=0.0, report_to=[]),
        train_dataset=rows.select_columns("messages"),
        processing_class=make_tokenizer(case.vocabulary),
    ).train()
    said = [line for line in (*caplog.messages, *capsys.readouterr().err.splitlines()) if "regraft:" in line]
    assert said == [
        "regraft: stock: GKDTrainer is stock TRL's: only what it inherits from SFTTrainer is patched"
    ]


def test_one_that_inherits_the_fast_path_is_summed_up_by_its_own_name(capsys, monkeypatch):
    gmpo = pytest.importorskip("trl.experimental.gmpo")
    regraft.patch()
    monkeypatch.setattr(
        "regraft.trials.training.classes", lambda *_, **__: (gmpo.GMPOTrainer, gmpo.GMPOConfig)
    )
    train(Case("grpo", steps=1), patched=True)
    said = capsys.readouterr().err
    assert "regraft: GMPO on Qwen2ForCausalLM. On: packing" in said and "regraft: GMPO is done" in said


@pytest.mark.skipif(not hasattr(trl, "AsyncGRPOTrainer"), reason="it is experimental on this release")
def test_async_grpo_says_once_that_it_is_stock(caplog):
    assert regraft.AsyncGRPOTrainer is regraft.AsyncGRPOTrainer is trl.AsyncGRPOTrainer
    assert caplog.messages == ["regraft: stock: AsyncGRPOTrainer is stock TRL's: regraft has no patch for it"]


def test_a_covered_trainer_is_not_called_stock(caplog, tmp_path):
    build(Case("dpo"), tmp_path, patched=True)
    assert regraft.report()["stock"].state == "applied" and "is stock" not in caplog.text
