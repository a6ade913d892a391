"""On every release, GRPO samples as if checkpointing were off and the model had saved no settings.

Only old releases need the repairs: nox -s smoke -- 0.20.0 --tests tests/features/repairs/test_sampling.py
"""

import pytest
from packaging.version import Version

from parity.checks import TRANSFORMERS, TRL
from regraft.trials import Case, build, measure, train

CASE = Case("grpo", steps=1, accumulation=1)


@pytest.mark.parametrize("disabled", ["", "grpo"], ids=["fast", "stock decoder"])
def test_checkpointing_changes_no_completion_and_stays_on(disabled, monkeypatch):
    monkeypatch.setenv("REGRAFT_DISABLE", disabled)
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    run = train(CASE.with_options(**options), patched=True)
    assert run.completions == train(CASE, patched=False).completions
    assert run.trainer.model.is_gradient_checkpointing
    assert ("packed" in run.report["grpo-rollouts"].counts) == (not disabled)
    assert bool(run.report["repair-sampling-context"].notes) == (Version("0.22") > TRL)


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("saved", [{"temperature": 0.01}, {"top_p": 0.1, "repetition_penalty": 5.0}])
def test_saved_settings_change_no_completion_and_stay_saved(saved, lora, tmp_path):
    run = build(CASE.but(lora=lora), tmp_path, patched=True)
    config = run.trainer.model.generation_config
    config.update(do_sample=True, **saved)
    notes = measure(run).report["repair-sampling-settings"].notes
    assert run.completions == train(CASE.but(lora=lora), patched=False).completions
    assert {name: getattr(config, name) for name in saved} == saved
    would_win = Version("0.26.2") > TRL and TRANSFORMERS.major < 5
    assert [all(f"{name}={value}" in note for name, value in saved.items()) for note in notes] == (
        [True] if would_win else []
    )
