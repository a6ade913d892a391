"""Sequence classifiers: in the reward trainer, and as the reward models of GRPO and RLOO."""

import types

import pytest
import torch

import regraft
from parity.checks import TRAINERS, same_run, tier
from regraft.trials import Case, differences, train, train_both, update_error
from regraft.trials.data import make_rows
from regraft.trials.models import load_model
from regraft.trials.training import with_reward_model

needs_rules = pytest.mark.skipif("reward" not in TRAINERS, reason="the trainer is stock on this release")

REWARD = Case("reward", steps=1)


@needs_rules
def test_a_pairs_prompt_is_computed_once():
    _, patched = same_run(REWARD.but(prompt=(20, 20), completion=(3, 3), accumulation=1))
    assert patched.report["reward"].counts["computed tokens"] == 4 * (20 + 2 * 4)  # each text has an end


@needs_rules
def test_margins_and_the_metrics_predictions_are_stocks():
    rows = [row | {"margin": index / 2} for index, row in enumerate(make_rows(REWARD, 8, seed=0))]
    seen = []

    def metrics(prediction):
        seen.append(torch.as_tensor(prediction.predictions))
        return {}

    case = REWARD.but(rows=rows, evaluate=True, arguments={"compute_metrics": metrics})
    stock, _ = same_run(case)
    assert update_error(stock, train(REWARD, patched=False)) > 0.01
    torch.testing.assert_close(seen[:1], seen[1:], rtol=1e-4, atol=1e-5)


@needs_rules
@pytest.mark.parametrize(
    ("model_type", "traits"),
    [
        ("mistral", {"sliding_window": 6}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}),
    ],
    ids=["window", "dynamic rotary"],
)
def test_what_depends_on_length_holds(model_type, traits):
    same_run(REWARD.but(model_type=model_type, traits=traits))


@needs_rules
def test_an_encoder_is_found_out():
    _, patched = same_run(REWARD.but(model_type="bert", lora=False), "stock")
    assert "tier: stock, because" in patched.report["reward"].notes[0]


@needs_rules
def test_a_head_that_starts_at_zero_cannot_hide_an_encoder():
    runs = []
    for patched in (False, True):
        model = load_model(REWARD.but(model_type="bert"))
        torch.nn.init.zeros_(model.classifier.weight)
        runs.append(train(REWARD.but(lora=False, steps=2, arguments={"model": model}), patched=patched))
    assert differences(*runs) == [] and "one score for all texts" in runs[1].report["reward"].notes[0]


def test_a_groups_prompt_is_computed_once_by_its_reward_model():
    stock, patched = same_run(with_reward_model(Case("grpo", prompt=(30, 30), completion=(1, 4), steps=1)))
    counts = patched.report["grpo-reward-models"].counts
    assert counts["packed"] == 1 and counts["computed tokens"] <= 2 * 30 + 8 * 4
    assert not stock.report["grpo-reward-models"].counts


@pytest.mark.parametrize("kind", ["an encoder", "hooked"])
def test_another_reward_model_is_called_as_it_is_even_in_a_strict_run(kind, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    model, shapes = load_model(Case("reward", "bert" if kind == "an encoder" else "qwen2")), []
    if kind == "hooked":
        model.score.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    stock, patched = train_both(with_reward_model(Case("grpo", steps=1), model))
    assert differences(stock, patched) == [] and shapes[:1] == shapes[1:]
    assert patched.report["grpo-reward-models"].counts == {"stock": 1}
    said = " ".join(note for name in ("grpo", "grpo-reward-models") for note in patched.report[name].notes)
    assert ("optimizations are off: packing for a reward model." if shapes else "scores padded rows") in said
    assert set(patched.report["grpo"].counts) >= {"packed"}


@needs_rules
@pytest.mark.parametrize(
    ("home", "declared"),
    [("script", False), ("transformers_modules.a", False), ("transformers_modules.a", True)],
)
def test_a_forward_that_transformers_did_not_write_gets_whole_texts(home, declared):
    def forward(self, input_ids, **options):
        output = self.plain(input_ids, **options)
        return type(output)(logits=output.logits - (input_ids == self.shunned).sum(1, keepdim=True))

    runs = []
    for patched in (False, True):
        model = load_model(REWARD)
        members = {"plain": type(model).forward, "shunned": -1 if declared else 5}  # which ends a prompt
        members["forward"] = types.FunctionType(forward.__code__, {"__name__": home})
        model.__class__ = type("Penalising", (type(model),), members | {"__module__": type(model).__module__})
        if declared:
            regraft.harmless(type(model))
        runs.append(train(REWARD.but(chat=True, lora=False, arguments={"model": model}), patched=patched))
    assert differences(*runs) == [] and tier(runs[1]) == ("packed" if declared else "stock")
    assert declared or "may read any token of a text" in runs[1].report["reward"].notes[0]
