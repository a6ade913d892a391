import random

import pytest
import torch

from engine.heads import EXTRAS, linear_head, transformed
from regraft.engine.cpu import lm_head
from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.scoring.lm_head import with_candidates
from tiny import assert_near


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(lm_head, "ROWS", 8)
    monkeypatch.setattr(lm_head, "COLUMNS", 16)


@pytest.fixture(autouse=True)
def tiles(monkeypatch):
    """The rows of each tile that was read in blocks."""
    seen, tile = [], lm_head._tile
    monkeypatch.setenv("REGRAFT_AS_GPU", "0")
    monkeypatch.setattr(lm_head, "_tile", lambda *a: seen.append(len(a[1])) or tile(*a))
    return seen


def head(hidden, weight, bias, targets, transform=None, request=None):
    hidden = hidden.clone().requires_grad_()
    settings = transform or LogitTransform(), request or Request(extras=EXTRAS)
    pair, values = linear_head(hidden, weight, bias, targets, *settings)
    return values | {"gradient": torch.autograd.grad(pair[:, 0].sum(), hidden)[0]}


def plain(hidden, weight, bias, targets, transform=None, temperature=1.0):
    hidden = hidden.clone().requires_grad_()
    raw = torch.nn.functional.linear(hidden, weight, bias)
    logits = transformed(raw, transform or LogitTransform()) / temperature
    log_probs = logits.log_softmax(1)
    picked = log_probs.gather(1, targets[:, None])[:, 0]
    return {
        "log_probs": picked,
        "log_normaliser": logits.logsumexp(1),
        "entropy": torch.special.entr(log_probs.exp()).sum(1),
        "mean_logits": logits.mean(1),
        "top_token": logits.argmax(1),
        "is_top1": logits.argmax(1) == targets,
        "log_sum_sq_probs": (2 * log_probs).logsumexp(1),
        "gradient": torch.autograd.grad(picked.sum(), hidden)[0],
    }


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_and_request_gives_the_values_of_the_full_logits(seed, small_blocks, tiles):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, vocabulary = rng.choice([1, 8, 9, 21]), rng.choice([17, 32, 33, 47, 100])
    hidden, weight = torch.randn(rows, 6).double(), torch.randn(vocabulary, 6).double() * rng.choice([0.1, 3])
    bias = rng.choice([None, torch.randn(vocabulary).double()])
    inputs = hidden, weight, bias, torch.randint(vocabulary, (rows,))
    transform = rng.choice([LogitTransform(), LogitTransform(0.25), LogitTransform(1.5, cap=30.0)])
    request = Request(rng.choice([1.0, 0.7]), frozenset(x for x in sorted(EXTRAS) if rng.random() < 0.5))
    found, wanted = head(*inputs, transform, request), plain(*inputs, transform, request.temperature)
    assert found.keys() == request.extras | {"log_probs", "log_normaliser", "gradient"}
    torch.testing.assert_close(found, {name: wanted[name] for name in found}, atol=1e-11, rtol=1e-11)
    assert sum(tiles) == rows and max(tiles) <= 8


@pytest.mark.parametrize("top", [1.0, torch.inf])
def test_of_logits_that_tie_across_blocks_only_the_first_is_the_top_one(top, small_blocks, tiles):
    bias = torch.zeros(50).index_fill_(0, torch.tensor([20, 25, 40]), 1.0)
    bias[20] = top
    inputs = torch.ones(4, 2), torch.zeros(50, 2), bias, torch.tensor([0, 20, 25, 40])
    for name, wanted in ("top_token", [20] * 4), ("is_top1", [False, True, False, False]):
        assert head(*inputs, request=Request(extras=frozenset({name})))[name].tolist() == wanted
    assert tiles == [4, 4]


@pytest.mark.parametrize("token", [0, 20, 49])
def test_a_logit_that_is_no_number_shows_in_every_value(token, small_blocks, tiles):
    bias = torch.zeros(50).index_fill_(0, torch.tensor(token), torch.nan)
    found = head(torch.ones(1, 2), torch.ones(50, 2), bias, torch.tensor([30]))
    assert all(value.isnan().all() for value in found.values() if value.is_floating_point()) and tiles == [1]


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("masked", [slice(0, 16), slice(16, 32), slice(48, 50)])
def test_a_block_may_be_wholly_masked(masked, mask, small_blocks, tiles):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(5, 6), torch.randn(50, 6), torch.zeros(50)
    bias[masked] = mask
    inputs = hidden, weight, bias, torch.arange(35, 40)
    torch.testing.assert_close(head(*inputs), plain(*inputs), atol=2e-5, rtol=1e-5)
    assert tiles == [5]


@pytest.mark.parametrize("target", [-1, 50, 64])
def test_a_target_outside_the_vocabulary_is_refused(target, small_blocks, tiles):
    with pytest.raises(IndexError), torch.no_grad():
        inputs = torch.ones(1, 2), torch.ones(50, 2), None, torch.tensor([target])
        linear_head(*inputs)
    assert tiles == [1]


@pytest.mark.parametrize("sure", [False, True])
def test_half_precision_weights_may_be_projected_in_float32(sure, tiles):
    torch.manual_seed(0)
    weight, bias = (torch.randn(20000, 64) / 8).bfloat16(), torch.randn(20000).bfloat16()
    targets = torch.randint(20000, (64,))
    hidden = weight[targets].float() * 18 if sure else torch.randn(64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        found = head(hidden, weight, bias, targets, request=Request(float32=True))
    wanted = plain(hidden.double(), weight.double(), bias.double(), targets)
    torch.testing.assert_close(found, {x: wanted[x].float() for x in found}, atol=1e-5, rtol=1e-6)
    assert tiles == [64]


def test_a_trained_head_gets_its_gradient(small_blocks, tiles):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(9, 6), torch.randn(50, 6).requires_grad_(), torch.arange(9) * 5
    ours = linear_head(hidden, weight, None, targets)[0][:, 0]
    theirs = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_near(*(torch.autograd.grad(side.exp().sum(), weight)[0] for side in (ours, theirs)))
    assert tiles == [8, 1]


def test_nothing_as_wide_as_the_vocabulary_is_made(tiles):
    hidden, weight = torch.randn(300, 4), torch.randn(100_000, 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        head(hidden, weight, None, torch.arange(300))
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 256 * 8192 * 4
    assert tiles == [256, 44]


@pytest.mark.parametrize("case", ["gpu", "half", "candidates", "narrow"])
def test_other_heads_take_whole_rows(case, small_blocks, tiles, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(case == "gpu")))
    vocabulary, targets = 16 if case == "narrow" else 50, torch.arange(3)
    if case == "candidates":
        targets = with_candidates(targets, torch.arange(6).view(3, 2), vocabulary)
    with torch.autocast("cpu", torch.bfloat16, enabled=case == "half"):
        found = head(torch.randn(3, 6), torch.randn(vocabulary, 6), None, targets)
    assert found["log_probs"].shape == (3,) and not tiles
