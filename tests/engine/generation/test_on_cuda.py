"""Decoding where CUDA's own rules count."""

import pytest

from parity.checks import same_run
from regraft.trials import Case


@pytest.mark.parametrize(
    "gpu",
    [
        pytest.param("H100", marks=pytest.mark.gpu),
        pytest.param("A100", marks=[pytest.mark.gpu(capability="8.0"), pytest.mark.slow]),
    ],
)
def test_experts_are_replayed_where_their_grouped_matmul_makes_a_host_sync(gpu, references):
    """It does so in float32, and before Hopper in every type."""
    case = Case("grpo", "qwen3_moe", lora=False, completion=(30, 40), steps=1, accumulation=1, batch=8)
    _, patched = same_run(case)
    assert patched.report["grpo-rollouts"].counts["replayed steps"]
