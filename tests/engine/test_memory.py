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


class Held:
    def __init__(self, device, mebibytes):
        self.tensor, self.nbytes = allocate(mebibytes), mebibytes * MIB
        memory.hold(device, self)

    def release(self):
        self.tensor, self.nbytes = None, 0


def second_step(peak):
    device = torch.device("cuda:0")
    torch.cuda.reset_peak_memory_stats()
    memory.start_step(0)
    allocate(peak)
    assert for_training(device) == 0
    memory.start_step(1)
    return device


def for_training(device):
    with memory.recoverable():
        return round(memory.for_training(device) / MIB)


@small_gpu
def test_what_training_spends_does_not_count_as_stocks_peak_but_what_comes_to_stay_does():
    device = second_step(peak=24)
    assert for_training(device) == 20 and memory.for_training(device) == 0
    memory.spend(device, 20 * MIB)
    allocate(44)
    memory.start_step(2)
    assert for_training(device) == 20
    staying = allocate(10)
    memory.start_step(3)
    assert for_training(staying.device) == 15


@small_gpu
@pytest.mark.parametrize(("activations", "peak"), [(24, 24 + 20), (8, 12 + 20)])
def test_the_second_steps_passes_come_on_top_of_the_optimizers_state(activations, peak):
    device = torch.device("cuda:0")
    torch.cuda.reset_peak_memory_stats()
    memory.start_step(0)
    for_training(device), allocate(activations)
    memory.end_backward()
    state, _ = allocate(20), len(allocate(12))  # the optimizer's step has temporaries too
    memory.start_step(1)
    assert for_training(state.device) == (64 - peak) / 2


@small_gpu
def test_what_is_held_goes_when_less_is_free_and_before_the_first_evaluation():
    device = second_step(peak=24)
    held = Held(device, 12)
    assert for_training(device) == 0  # it was allocated in this step, as a pass's activations are
    memory.start_evaluation()
    assert held.tensor is None
    held = Held(device, 12)
    memory.start_evaluation()
    assert for_training(device) == 8
    allocate(50)
    assert for_training(device) < 12 and held.tensor is None


@pytest.mark.parametrize("text", ["50%", "2", "-0.1", "nan"])
def test_a_setting_that_is_no_share_is_refused(text, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, text)
    with pytest.raises(ValueError, match="must be a number from 0 to 1"):
        memory.share(CPU)
