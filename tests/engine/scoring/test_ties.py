import pytest
import torch

import tiny
from regraft.engine.head import tiled_head
from regraft.engine.head.softmax import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from tiny import CPU, assert_near


@pytest.mark.parametrize("idle", [None, torch.tensor([True, False, False, True, False])])
def test_rows_that_begin_alike_get_the_same_bits_there(idle, monkeypatch):
    """Agreements of one or two tokens are too short to be shared, and tiles differ in their rounding."""
    monkeypatch.setattr(tiled_head, "tile_rows", lambda *_: 7)
    model, prompt = tiny.model(), tiny.words(9, 0)
    starts = [[5, 6, 7], [5, 6, 8], [9, 6, 7], [5, 4, 7], [5, 6, 7]]
    batch = tiny.padded([prompt] * 5, [s + tiny.words(3 + n, n) for n, s in enumerate(starts)], idle=idle)
    request = Request(extras=frozenset(["entropy"]))
    scores, own = (
        scorer.score(model, planner.plan_for(model, CPU), batch, request),
        tiny.own_log_probs(model, batch),
    )
    assert scores.tier == "packed"
    for column in range(8, 12):
        for name, seen in (("entropy", column + 1), ("log_probs", column + 2)):
            alike = (batch.input_ids[:, None, :seen] == batch.input_ids[:, :seen]).all(-1)
            values = scores[name][:, column]
            assert torch.equal(values[:, None] == values, alike)
    weights = torch.linspace(1, 2, 5) * (1 if idle is None else ~idle)
    assert_near(scores["log_probs"], own)
    assert_near(tiny.gradient(model, scores["log_probs"], weights), tiny.gradient(model, own, weights))
