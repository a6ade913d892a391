"""Decoding where CUDA's own rules count."""

import threading

import pytest
import torch

from parity.checks import same_run
from regraft.engine.devices import recording
from regraft.engine.devices.vetting import Unrecordable
from regraft.tools.trials import Case

ON_A100 = pytest.mark.gpu(capability="8.0", kernels="reference")


@ON_A100
def test_experts_are_replayed_before_hopper():
    case = Case("grpo", "qwen3_moe", lora=False, completion=(30, 40), steps=1, accumulation=1, batch=8)
    _, patched = same_run(case)
    assert patched.report["grpo-rollouts"].counts["replayed steps"]


@ON_A100
def test_another_thread_may_sync_while_a_step_is_vetted():
    numbers, read = torch.ones(4, device="cuda"), []

    def step():
        if not read:
            thread = threading.Thread(target=lambda: read.append(numbers.sum().item()))
            thread.start()
            thread.join()
        return numbers * 2

    graph, _ = recording.record(step, numbers.device)
    assert (read, graph.replay().tolist(), torch.cuda.get_sync_debug_mode()) == ([4], [2] * 4, 0)


@ON_A100
def test_a_sync_inside_an_operator_is_refused_before_the_capture():
    rows, weights = torch.ones(16, 8, device="cuda"), torch.ones(2, 8, 8, device="cuda")
    ends = torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    with pytest.raises(Unrecordable, match="waits for the device"):
        recording.record(lambda: torch._grouped_mm(rows, weights, ends), rows.device)
