import pytest
import torch

import tiny
from engine.generation.test_generate import both_ways, inputs
from regraft.engine.cpu import decoding


@pytest.mark.parametrize(
    ("dtype", "options", "merged"),
    [(torch.float32, {}, 14), (torch.bfloat16, {}, 0), (torch.float32, {"lora_dropout": 0.1}, 0)],
)
def test_lora_is_merged_only_in_float32_without_dropout_and_never_in_place(dtype, options, merged):
    model = tiny.model(lora=options).to(dtype).train()
    before = [weight.clone() for weight in model.parameters()]
    with torch.no_grad():
        assert sum(hasattr(layer, "lora_A") for layer, _, _ in decoding.linear_overrides(model)) == merged
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_p": 0.8, "top_k": 20}], ids=str)
def test_the_fast_draw_is_taken_and_is_torchs(settings, monkeypatch):
    draws, draw = [], decoding.sample
    assert decoding._matches_torch()
    monkeypatch.setattr(decoding, "sample", lambda *arguments: draws.append(1) or draw(*arguments))
    new, _ = both_ways(tiny.model(), inputs(**settings))
    assert len(draws) == new.shape[1] - 1  # no row has ended at the first token


def test_broken_probabilities_raise_torchs_error():
    with pytest.raises(RuntimeError, match="probability tensor"):
        decoding.sample(torch.full((2, 5), torch.nan), torch.arange(2))
