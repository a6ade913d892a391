"""Decoding where CUDA's own rules count."""

import pytest

from parity.checks import same_run
from regraft.trials import Case


@pytest.mark.gpu(capability="8.0", kernels="reference")
def test_experts_are_replayed_before_hopper():
    case = Case("grpo", "qwen3_moe", lora=False, completion=(30, 40), steps=1, accumulation=1, batch=8)
    _, patched = same_run(case)
    assert patched.report["grpo-rollouts"].counts["replayed steps"]
