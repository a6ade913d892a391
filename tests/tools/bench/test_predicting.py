"""The model of an H100, on made-up counts for which the answer can be worked out by hand."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from regraft.emulation.counting import Counts
from regraft.tools.bench import shapes
from regraft.tools.bench.launches.assumptions import RANGES, Assumptions
from regraft.tools.bench.launches.predicting import Predictor
from regraft.tools.bench.launches.sides import Side
from regraft.tools.bench.launches.steps import STEPS, Rollouts

WEIGHT_BYTES = 2 * 595_984_384  # Qwen3-0.6B, without its norms
CACHE_BYTES = 28 * 2 * 8 * 128 * 2  # of a token
ROLLOUTS = Rollouts("", prompt=100, shortest=1000, longest=3000, generations=2)
# Only decoding and the host take any time.
ASSUMED = Assumptions(product_flops=np.inf, attention_flops=np.inf, memory_bytes=np.inf, kernel_seconds=0)


def seconds(side, step, token=(), assumed=ASSUMED, **host):
    counts = defaultdict(lambda: Counts(tokens=1), token=Counts(dict(token)))
    return Predictor(side, counts, defaultdict(float, host), shapes.QWEN3["0.6B"], assumed).step_seconds(step)


def test_a_replay_costs_its_kernels_the_weights_the_live_rows_cache_and_sampling():
    cached, logits = 1000 * 500 + 3000 * (100 + 1500), 48 * 2 * 151936
    wanted = 3000 * 825 * 4e-6 + (3000 * (WEIGHT_BYTES + logits) + cached * CACHE_BYTES) / 2.3e12
    token = {"launches": 26, "kernels": 825}
    assert seconds(Side.PATCHED, ROLLOUTS, token) == pytest.approx(wanted)
    prefill_and_captures = (1 + 5) * 2000 * 10.6e-6
    assert seconds(Side.PATCHED, ROLLOUTS, token, no_grad=2000) == pytest.approx(
        wanted + prefill_and_captures
    )


def test_a_replay_takes_at_least_as_long_as_the_host_samples():
    slow_host = replace(ASSUMED, sampling_seconds=1.0)
    assert seconds(Side.PATCHED, ROLLOUTS, {"launches": 26, "kernels": 825}, slow_host) == 3000


def test_stock_decodes_at_the_pace_of_the_host_or_of_the_cache_that_it_copies():
    cached = 3 * 2 * sum(range(100, 3100))
    reading = (3000 * WEIGHT_BYTES + cached * CACHE_BYTES) / 2.3e12
    assert seconds(Side.STOCK, ROLLOUTS) == pytest.approx(reading)
    counts = defaultdict(lambda: Counts(tokens=1))
    slow_host = Predictor(Side.STOCK, counts, defaultdict(float, token=1613), shapes.QWEN3["0.6B"], ASSUMED)
    assert 3000 / slow_host.step_seconds(ROLLOUTS) == pytest.approx(58.6, abs=0.2)  # as Qwen published


def test_vllm_takes_as_long_on_every_side_and_about_what_was_published():
    step = Rollouts("", prompt=1, shortest=256, longest=256, generations=1, vllm=True)
    (token,) = {seconds(side, step) / 256 for side in Side}
    assert token == pytest.approx(2.4e-3, rel=0.05)
    assert seconds(Side.TUNED, replace(step, vllm=False)) / 256 == token


def test_a_step_that_waits_for_the_host_takes_the_measured_time_and_not_that_of_its_launches():
    found = seconds(Side.PATCHED, STEPS["sft"], packed_sft=9000, between=1000)
    assert found == pytest.approx(10_000 * 18e-6)


def test_small_passes_are_replayed_and_joined_only_with_memory_to_spare():
    host = {"dpo": 9000, "replayed_dpo": 500, "joined_dpo": 100}
    full = replace(ASSUMED, gpu_bytes=0)
    assert seconds(Side.PATCHED, STEPS["dpo-batch-2"], **host) == pytest.approx(500 * 18e-6)
    assert seconds(Side.PATCHED, STEPS["dpo-batch-2"], assumed=full, **host) == pytest.approx(9000 * 18e-6)
    assert seconds(Side.PATCHED, STEPS["dpo-batch-2x8"], **host) == pytest.approx((9000 + 7 * 100) * 18e-6)
    assert seconds(Side.STOCK, STEPS["dpo-batch-2x8"], **host) == pytest.approx(8 * 9000 * 18e-6)


@pytest.mark.parametrize(
    ("side", "tokens", "pairs"),
    [
        (Side.STOCK, 2 * 16, 2 * 16**2),
        (Side.TUNED, 2 * 16, (12**2 + 16**2) / 2),
        (Side.PATCHED, 10 + 2 + 6, (12**2 + 16**2 - 10**2) / 2),
    ],
)
def test_each_side_computes_its_own_share_of_a_batch(side, tokens, pairs):
    predictor = Predictor(side, {}, {}, shapes.TINY, ASSUMED)
    assert np.ravel(predictor.batches(np.array([[[10.0]]]), np.array([[[2.0, 6.0]]]))).tolist() == [
        tokens,
        pairs,
        8,
    ]


def test_each_range_holds_its_likeliest_value():
    likeliest = Assumptions()
    assert all(low < getattr(likeliest, name) < high for name, (low, high) in RANGES.items())
    assert len(set(likeliest.extremes())) == 2 ** len(RANGES)
