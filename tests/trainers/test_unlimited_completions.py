"""With `max_completion_length=None`, the model's own limits end a completion, or else transformers'."""

import pytest

from parity.checks import each_trainer, held_to
from regraft.trials import Case, train
from regraft.trials.data import EOS
from regraft.trials.models import load_model

LIMITS = [{"max_new_tokens": 26}, {"max_length": 160}, {}]


@each_trainer(nightly=["rloo", "distillation"], without=["dpo", "kto", "sft", "reward"])
@pytest.mark.parametrize("limit", LIMITS, ids=str)
@pytest.mark.usefixtures("as_gpu")  # whose KV cache is allocated for the longest completion
def test_completions_end_where_stocks_do(trainer, limit):
    options = {"max_completion_length": None, "generation_kwargs": {"suppress_tokens": [EOS]}}
    case = Case(trainer, steps=1, accumulation=1, layers=1, prompt=(6, 12), options=options)

    def limited():
        model = load_model(case)
        model.generation_config.update(**limit)
        return case.but(arguments={"model": model})

    _, patched = held_to(train(limited(), patched=False), limited(), "packed", {})
    assert patched.logs[0]["completions/min_length"] >= limit.get("max_new_tokens", 20)
    assert patched.report[f"{trainer}-rollouts"].counts["packed"] == 1
