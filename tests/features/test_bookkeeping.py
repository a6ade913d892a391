"""A failure in a summary or in a guard's own work is a warning, and the run stays stock's."""

from importlib import import_module

import pytest

from regraft.features.bookkeeping import never_fatal, refusal
from regraft.trials import Case, differences, train


def fail(*_, **__):
    raise ValueError("head_dim is a per-layer setting")


@pytest.mark.parametrize(
    ("failing", "warnings"),
    [
        (
            ["guards.identity.of_model", "guards.settings.warn"],
            {"guards-checkpoints": 1, "guards-settings": 1},
        ),
        (["guards.checkpoints.write_marker"], {"guards-checkpoints": 1}),
        (["summary.lines.first", "summary.figures.metrics"], {"summary": 3}),
    ],
)
def test_each_failure_is_said_once_and_training_goes_on(failing, warnings, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    for function in failing:
        module, _, name = function.rpartition(".")
        monkeypatch.setattr(import_module(f"regraft.features.{module}"), name, fail)
    case = Case("dpo", layers=1, accumulation=1, options={"save_strategy": "steps", "save_steps": 1})
    stock, patched = train(case, patched=False), train(case, patched=True)
    assert differences(stock, patched) == []
    for patch, count in warnings.items():
        assert ["ValueError: head_dim" in note for note in patched.report[patch].notes] == [True] * count


@pytest.mark.parametrize("error", [refusal("another base"), KeyboardInterrupt()], ids=repr)
def test_a_refusal_and_an_interrupt_still_end_the_run(error):
    with pytest.raises(type(error)), never_fatal("guards", "check"):
        raise error
