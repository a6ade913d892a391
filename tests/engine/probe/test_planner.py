import pytest
import torch

import tiny
from engine.generation.test_graphs import inputs, ours, said
from regraft.engine.errors import Unsupported
from regraft.engine.probe import planner


def big_bird():
    """It attends sparsely beyond 14 tokens, until it has seen a shorter batch or a cache."""
    return tiny.model("big_bird", is_decoder=True, block_size=2, num_random_blocks=1, sep_token_id=2)


def test_the_probe_leaves_sparse_attention_sparse():
    model = big_bird()
    layers = list(model.modules())
    with pytest.raises(Unsupported, match="replaces its own layers"):
        planner.plan_for(model, tiny.CPU)
    assert list(model.modules()) == layers
    assert {m.attention_type for m in layers if hasattr(m, "attention_type")} == {"block_sparse"}


def test_the_numbers_that_the_new_layers_draw_are_drawn_as_in_stock():
    stock, model, arguments = big_bird(), big_bird(), inputs(max_new_tokens=5)
    torch.manual_seed(3)
    wanted = stock.generate(**arguments)
    assert torch.equal(ours(model, arguments), wanted) and "replaces its own layers" in said()
