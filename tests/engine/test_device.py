import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from regraft.engine import device

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(("precision", "rounds"), [("tf32", True), ("ieee", False), ("none", False)])
def test_tf32_is_seen_when_it_is_set_as_transformers_sets_it(precision, rounds):
    with torch.backends.flags(fp32_precision=precision):
        assert device.uses_tf32(GPU) is rounds
        assert not device.uses_tf32(CPU)


@pytest.mark.parametrize(
    "is_ampere_or_newer",
    [
        pytest.param(False, marks=pytest.mark.gpu(capability="7.5"), id="T4"),
        pytest.param(True, marks=pytest.mark.gpu, id="H100"),
    ],
)
def test_only_flash_attention_needs_ampere(is_ampere_or_newer):
    pytest.importorskip("triton")
    kernels = device.kernels_of(GPU)
    assert kernels.swiglu and kernels.logprobs and kernels.capture and kernels.decode_attention
    assert bool(kernels.varlen_attention) is is_ampere_or_newer


def test_another_accelerator_gets_plain_torch_and_a_cpu_the_table_that_is_asked_for(monkeypatch):
    assert device.kernels_of(torch.device("xpu")) == device.Kernels()
    for as_gpu in (False, True, False):
        monkeypatch.setenv("REGRAFT_AS_GPU", str(int(as_gpu)))
        kernels = device.kernels_of(CPU)
        assert kernels.is_launch_bound is bool(kernels.capture) is (not kernels.looped_attention) is as_gpu


def test_cudnn_stays_on_where_the_user_has_left_no_other_kernel():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), device.without_cudnn_attention():
        assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize(("free", "staying"), [(0, 0), (5120, 2), (6144, 3)])
def test_backup_copies_stay_on_a_gpu_only_well_below_its_peak(free, staying, simulator):
    states = [torch.full((256,), float(place), device=GPU) for place in range(3)]
    torch.cuda.reset_peak_memory_stats()
    torch.empty(free, dtype=torch.uint8, device=GPU)
    peak = torch.cuda.max_memory_allocated()
    with simulator.counting() as counts:
        copies = device.backup_copies(states)
    assert counts.syncs == 0 and torch.cuda.max_memory_allocated() == peak
    assert [copy.is_cuda for copy in copies] == [True] * staying + [False] * (3 - staying)
    assert [copy.tolist() for copy in copies] == [state.tolist() for state in states]


@pytest.mark.gpu
def test_arrays_are_uploaded_in_one_copy_without_a_host_sync(simulator):
    arrays = np.arange(6).reshape(2, 3), np.array([7], dtype=np.int32)
    with simulator.counting() as counts:
        tensors = device.upload_all(GPU, *arrays)
    assert (counts.kernels, counts.syncs, counts.bytes_uploaded) == (1, 0, 7 * 8)
    assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]
