import torch

import tiny
from engine.kernels.test_decode_attention import example
from regraft.engine.graphs import replay
from regraft.engine.kernels import decode_attention
from regraft.engine.kernels.decode_attention import LayerCache


def test_replayed_decode_attention_follows_the_rows_and_their_lengths(as_gpu):
    (qkv, cache, groups, lengths, scoring), *_ = example("cpu", torch.float32, 0.0, window=40)
    own_cache = LayerCache(*(buffer.clone() for buffer in cache))
    lengths.clamp_(max=3)

    def step():
        return decode_attention.decode_attention(qkv, cache, groups, lengths, scoring)

    step()
    graph, _ = replay.capture(step, tiny.CPU)
    for now in range(60):
        tiny.assert_near(graph.replay(), decode_attention.reference(qkv, own_cache, groups, lengths, scoring))
        for states in qkv:
            states.normal_()
        lengths += lengths >= 0
        lengths[0] = -1 if now > 20 else lengths[0]
