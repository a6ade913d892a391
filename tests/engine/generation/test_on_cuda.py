"""Decoding where CUDA's own rules count."""

import gc

import pytest
import torch

from parity.checks import same_run
from regraft import trials
from regraft.tools.bench import agents, workloads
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


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_that_is_just_large_enough_for_stock_trains_an_agent(references, monkeypatch):
    pytest.importorskip("transformers", "5")
    case = workloads.with_settings(workloads.rollouts()["agent-tiny"], {"max_steps": 2})
    case = agents.with_tool(
        case.with_options(max_tool_calling_iterations=3, generation_kwargs={"max_new_tokens": 8})
    )
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    trials.train(case, patched=False)
    gc.collect()
    torch.cuda.set_per_process_memory_fraction(
        torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1]
    )
    try:
        counts = trials.train(case, patched=True).report["grpo-rollouts"].counts
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert counts["replayed steps"] and counts["turns that kept their KV cache"]
