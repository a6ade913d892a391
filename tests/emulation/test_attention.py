import torch

import tiny
from engine.kernels.test_decode_attention import buffer_before, by_definition, history
from regraft.engine.graphs import replay
from regraft.engine.kernels import decode_attention


def test_replayed_decode_attention_follows_the_rows_and_the_column(as_gpu):
    queries, keys, values = history(8, 170, "cpu")
    buffers = [buffer_before(120, states, torch.float32) for states in (keys, values)]
    new = tuple(states[:, :, 120:121].clone() for states in (queries, keys, values))
    column, firsts, ends = (
        torch.tensor([120]),
        torch.tensor([30, 50, 100, 120]),
        torch.tensor([150, 125, 170, 135]),
    )
    graph, _ = replay.capture(lambda: decode_attention.attend(new, buffers, firsts, column, 0.2), tiny.CPU)
    for now in range(121, 170):
        for place, states in zip(new, (queries, keys, values), strict=True):
            place.copy_(states[:, :, now : now + 1])
        column.fill_(now)
        firsts.masked_fill_(ends <= now, now + 1)
        found, seen = graph.replay(), slice(now + 1)
        wanted = by_definition(new[0], keys[:, :, seen], values[:, :, seen], firsts)
        tiny.assert_near(found[ends > now], wanted[ends > now])
        assert found.isfinite().all()
