"""A layout that is filled up to a bucket attends as the layout itself does."""

import random

import numpy as np
import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from regraft.engine.attention.bucketed import Bucket, BucketedAttention, Tables
from regraft.engine.attention.dispatch import Backend
from regraft.engine.attention.padded import PaddedSegments
from regraft.engine.packing.prefix_tree import Row, pack
from tiny import CPU, assert_near

BACKEND = Backend("sdpa", sdpa_attention_forward, torch.nn.Module(), (), {})


def random_layout(rng):
    stems = [[rng.randrange(99) for _ in range(rng.choice([0, 5, 70]))] for _ in range(rng.randint(1, 3))]
    ends = ([rng.randrange(99) for _ in range(rng.randint(1, 40))] for _ in range(rng.randint(1, 7)))
    return pack([Row(np.array(rng.choice(stems) + end)) for end in ends])


@pytest.mark.parametrize(("tokens", "taken"), [(1, 32), (65, 96), (2048, 2048), (2049, 2560), (5000, 5120)])
def test_a_bucket_has_at_most_a_quarter_of_filler_and_a_full_pack_none(tokens, taken):
    assert Bucket(tokens, 2, 0, min(tokens, 1024)).rounded(1).tokens == taken


@pytest.mark.parametrize("seed", range(13))
def test_any_layout_that_a_bucket_holds_attends_as_it_would_alone(seed, as_gpu):
    rng, window = random.Random(seed), [None, 9][seed % 2]
    full = [pack([Row(np.arange(40)), Row(np.arange(50, 74))])]
    layouts = [random_layout(rng) for _ in range(3)] if seed < 12 else full
    bucket = Bucket(*map(max, zip(*map(Bucket.of, layouts), strict=True))).rounded(1 + seed % 3 / 4)
    tables, held = Tables(bucket, CPU), [x for x in layouts if bucket.holds(Bucket.of(x))]
    assert held
    for layout in held:
        tables.load(layout)
        tokens, lengths = len(layout.tokens), torch.stack(tables.sequences.cu_seqlens).diff()
        assert lengths.sum(1).tolist() == [bucket.tokens, bucket.tokens + bucket.copies]
        assert lengths.max() <= bucket.longest and (lengths[0] <= lengths[1]).all()
        assert torch.equal(lengths[0] == 0, lengths[1] == 0)
        qkv = torch.randn(3, 1, 2, bucket.tokens, 8, requires_grad=True)
        wanted = PaddedSegments(layout, CPU)(BACKEND, *qkv[..., :tokens, :], window)
        attention = BucketedAttention(tables, lambda _: window)
        for found in (attention(BACKEND, *qkv), attention.flash(BACKEND, *qkv, window)):
            assert found.isfinite().all()
            assert_near(found[:, :tokens], wanted)
            grads = (
                torch.autograd.grad(x[:, :tokens].square().sum(), qkv, retain_graph=True)
                for x in (found, wanted)
            )
            assert_near(*(grad for (grad,) in grads))
