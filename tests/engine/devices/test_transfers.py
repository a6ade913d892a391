import numpy as np
import pytest
import torch

from regraft.engine.devices import transfers

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")


@pytest.mark.parametrize(("free", "staying"), [(0, 0), (5120, 2), (6144, 3)])
def test_spare_copies_stay_on_a_gpu_only_well_below_its_peak(free, staying, simulator):
    states = [torch.full((256,), float(place), device=GPU) for place in range(3)]
    torch.cuda.reset_peak_memory_stats()
    torch.empty(free, dtype=torch.uint8, device=GPU)
    peak = torch.cuda.max_memory_allocated()
    with simulator.counting() as counts:
        copies = transfers.spare_copies(states)
    assert counts.syncs == 0 and torch.cuda.max_memory_allocated() == peak
    assert [copy.is_cuda for copy in copies] == [True] * staying + [False] * (3 - staying)
    assert [copy.tolist() for copy in copies] == [state.tolist() for state in states]


def test_arrays_are_uploaded_in_one_copy_without_a_host_sync(simulator):
    arrays = np.arange(6).reshape(2, 3), np.array([7], dtype=np.int32)
    with simulator.counting() as counts:
        tensors = transfers.upload_all(GPU, *arrays)
    assert (counts.kernels, counts.syncs, counts.bytes_uploaded) == (1, 0, 7 * 8)
    assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]
