import pytest
import torch

import regraft
import tiny
from parity.checks import TRAINERS
from regraft.engine import models, structure
from regraft.features.walks import hooks
from regraft.tools.trials import Case, build, measure


def scored(**options):
    model = tiny.model(**options)
    structure.of(models.language_model(model))
    return model


def mlp(model):
    return models.language_model(model).model.layers[0].mlp


class Frozen(torch.nn.Dropout):
    def train(self, mode=True):
        self.p /= 2
        return super().train(False)


def halve_at_each_call(model):
    def train(mode=True):
        dropout.p /= 2

    mlp(model).extra = dropout = torch.nn.Dropout()
    hooks.train(model)
    dropout.train = train


def tie(model):
    mlp(model).up_proj.base_layer.weight = mlp(model).gate_proj.base_layer.weight


def compile_a_part(model):
    """Its wrapper has no flag of its own."""
    mlp(model).act_fn = torch.compile(mlp(model).act_fn, backend="eager")


CHANGES = {
    "nothing": lambda model: None,
    "one part evaluates": lambda model: mlp(model).eval(),
    "all evaluates": lambda model: model.eval(),
    "a class with its own train": lambda model: mlp(model).add_module("extra", Frozen()),
    "an instance with its own train": halve_at_each_call,
    "a compiled part": compile_a_part,
    "a new embedding": lambda model: mlp(model).add_module("extra", torch.nn.Embedding(3, 5).eval()),
    "a first weight": lambda model: mlp(model).register_parameter("w", torch.nn.Parameter(torch.ones(7))),
    "a tied weight": tie,
    "a larger vocabulary": lambda model: model.resize_token_embeddings(999, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_modes_and_counts_are_stocks(change):
    def history(train):
        model, seen = scored(lora={}), []
        for turn in range(4):
            change(model) if turn == 2 else None
            train(model)
            modes = [(part.training, vars(part).get("p"), "train" in vars(part)) for part in model.modules()]
            counts = [
                model.num_parameters(*flags) for flags in ((False, False), (True, False), (False, True))
            ]
            seen.append((modes, counts))
        return seen

    stock = history(lambda model: model.train())
    regraft.patch()
    assert history(hooks.train) == stock
    counts = regraft.report()["walks"].counts
    assert counts["parts that trained already"] and counts["weights listed without a walk"] >= 4


def test_a_model_that_regraft_never_scored_is_left_alone():
    regraft.patch()
    model = tiny.model()
    hooks.train(model)
    assert model.training and model.num_parameters() == sum(w.numel() for w in model.parameters())
    assert not regraft.report()["walks"].counts


@pytest.mark.skipif("sft" not in TRAINERS, reason="SFT is stock on this release")
def test_a_run_logs_stocks_operations(tmp_path):
    runs = [build(Case("sft"), tmp_path, patched=False)]
    measure(runs[0])
    runs.append(build(Case("sft"), tmp_path, patched=True))
    counts = measure(runs[1]).report["walks"].counts
    assert runs[1].trainer.state.total_flos == runs[0].trainer.state.total_flos > 0
    assert counts["parts that trained already"] and counts["weights listed without a walk"]
