"""Spare memory, on the simulated CUDA device."""

import pytest
import torch

from regraft.core import notices
from regraft.engine import memory
from tiny import CPU

MIB = 2**20
small_gpu = pytest.mark.gpu(gpus=2, memory="64MiB")


@pytest.fixture(autouse=True)
def fresh_share(monkeypatch):
    monkeypatch.delenv(memory.VARIABLE, raising=False)


def allocate(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda:0")


def spare(device):
    return memory.spending(device, "the test", memory.Budget.spare_bytes)


@small_gpu
def test_the_budget_is_a_share_of_what_was_free_at_the_peak(monkeypatch):
    torch.cuda.reset_peak_memory_stats()
    device = allocate(24).device
    assert spare(device) == pytest.approx(20 * MIB, abs=MIB)
    monkeypatch.setenv(memory.VARIABLE, "0.1")
    assert spare(device) == pytest.approx(4 * MIB, abs=MIB)
    held = allocate(8)
    assert not memory.can_hold(device, held.nbytes) and memory.can_hold(device, held.nbytes // 2)
    monkeypatch.setenv(memory.VARIABLE, "0")
    assert spare(device) == 0 and not memory.can_hold(device, 1)


def test_a_cpu_has_none_unless_it_emulates_a_gpu(monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "0")
    assert spare(CPU) == 0
    monkeypatch.setenv("REGRAFT_AS_GPU", "1")
    assert spare(CPU) > 0


@small_gpu
def test_running_out_repeats_the_work_with_the_same_random_numbers_and_halves_the_share():
    device, draws = torch.device("cuda:0"), []

    def work(budget):
        held = allocate(40)
        draws.append(torch.rand(1, device=device).item())
        return len(held) + len(allocate(40 if budget.share else 1))

    assert memory.spending(device, "the test", work) == 41 * MIB
    assert draws[0] == draws[1] and memory.share(device) == 0.25
    assert any("the test ran out of memory and was repeated" in note for note in notices.notes["gpu"])
    with pytest.raises(torch.OutOfMemoryError):
        memory.spending(device, "the test", lambda _: allocate(65))


@pytest.mark.parametrize("text", ["50%", "2", "-0.1", "nan"])
def test_a_setting_that_is_no_share_is_refused(text, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, text)
    with pytest.raises(ValueError, match="must be a number from 0 to 1"):
        memory.share(CPU)
