import pytest
import torch

from regraft.engine.devices import transfers


@pytest.mark.parametrize(("free", "staying"), [(0, 0), (200, 2), (240, 3)])
def test_spare_copies_stay_on_a_gpu_only_well_below_its_peak(free, staying, monkeypatch):
    monkeypatch.setattr(transfers, "is_cuda", lambda _: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 1000 + free)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 1000)
    sent = []
    monkeypatch.setattr(torch.Tensor, "to", lambda x, to, non_blocking: sent.append(to) or x.clone())
    states = [torch.full((10,), float(place)) for place in range(3)]
    assert all(map(torch.equal, transfers.spare_copies(states), states))
    assert sent == ["cpu"] * (3 - staying)
