"""In half precision two right answers differ, so each is measured against float32."""

import statistics

import pytest
import torch

from parity.checks import each_trainer, tier
from regraft.trials import Case, build, measure, update_error
from regraft.trials.data import EOS


def fixed_completions(trainer):
    """Rounding would change what GRPO samples, so every run gets the same tokens."""

    def generate(input_ids=None, **_):
        draw = torch.Generator().manual_seed(0)
        tokens = torch.randint(10, 100, (len(input_ids), 10), generator=draw)
        tokens[torch.arange(len(tokens)), torch.randint(2, 10, (len(tokens),), generator=draw)] = EOS
        return torch.cat([input_ids, tokens], dim=1)

    trainer.model.generate = generate


def run(case, patched, tmp_path):
    built = build(case, tmp_path, patched=patched)
    fixed_completions(built.trainer)
    return measure(built)


@pytest.mark.sampled(most=1)
@each_trainer(nightly=["rloo", "sft"])
@pytest.mark.parametrize(
    "precision",
    [
        {"dtype": "bfloat16"},
        pytest.param({"dtype": "float16"}, marks=pytest.mark.slow),
        pytest.param({"options": {"bf16": True}}, marks=pytest.mark.slow),
    ],
    ids=["bfloat16", "float16", "autocast"],
)
def test_patched_is_no_further_from_float32_than_stock(trainer, precision, tmp_path):
    ratios = []
    for seed in range(3):
        case = Case(trainer, steps=1, seed=seed, options={"learning_rate": 1.0})
        half = case.but(dtype=precision.get("dtype", "float32")).with_options(**precision.get("options", {}))
        exact, stock = run(case, False, tmp_path), run(half, False, tmp_path)
        patched = run(half, True, tmp_path)
        assert tier(patched) == "packed"
        assert 1e-4 < update_error(exact, stock) < 0.5
        ratios.append(update_error(exact, patched) / update_error(exact, stock))
    # Rounding is noise: the ratio of two equally good computations scatters around 1.
    assert statistics.geometric_mean(ratios) < 1.2, ratios
