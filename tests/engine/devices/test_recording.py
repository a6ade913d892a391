"""The contract of a recording, on the list of operators that a CPU replays."""

import contextlib

import pytest
import torch

from regraft.engine.devices import recording
from regraft.engine.devices.vetting import Unrecordable
from tiny import CPU

STEPS = {
    "products": lambda x: torch.addmm(x[0], x, x.T.contiguous(), alpha=2).softmax(-1),
    "written after it is made": lambda x: torch.zeros(4, 4).add_(x).mul_(2) + torch.arange(4),
    "reshaped in place": lambda x: (x * 2).unsqueeze_(0).transpose_(1, 2) + 1,
    "several results": lambda x: torch.cat([part.float() for part in x.topk(2)]) + x.sort().values[0, 0],
    "casts": lambda x: x.bfloat16().square().double().clone(),
    "indices": lambda x: x[x.argmax(0)].index_put_((torch.arange(2),), x[:2] * 3),
    "a view of the input": lambda x: x.T[1:],
    "random": lambda x: torch.nn.functional.dropout(x, 0.5) + torch.rand(4),
    "a number made a tensor": lambda x: x * torch.tensor(3.0),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_replay_computes_what_the_step_would(name):
    buffer = torch.randn(4, 4)
    recorded, _ = recording.record(lambda: STEPS[name](buffer), CPU)
    for seed in range(3):
        buffer.normal_()
        torch.manual_seed(seed)
        wanted = STEPS[name](buffer).clone()
        torch.manual_seed(seed)
        assert torch.equal(recorded.replay(), wanted)


def test_python_is_frozen_and_a_replaced_tensor_is_not_seen():
    state = {"tensor": torch.ones(3), "number": 2}
    recorded, first = recording.record(lambda: state["tensor"] * state["number"], CPU)
    state.update(tensor=torch.zeros(3), number=5)
    assert recorded.replay() is first and first.tolist() == [2, 2, 2]
    assert recorded.operators == [torch.ops.aten.mul.Tensor]


def test_a_weight_that_autocast_has_cached_is_cast_in_the_recording():
    layer, buffer = torch.nn.Linear(4, 4), torch.ones(1, 4)
    with torch.autocast("cpu", torch.bfloat16):
        layer(buffer)
        with torch.no_grad():
            recorded, _ = recording.record(lambda: layer(buffer), CPU)
    with torch.no_grad():
        layer.weight.zero_()
    assert torch.equal(recorded.replay()[0], layer.bias.bfloat16())


def caught(x):
    with contextlib.suppress(Exception):
        x.sum().item()
    return x


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads"),
        (lambda x: x if x.any() else -x, "reads"),
        (lambda x: x * x.tolist()[0], "reads"),
        (lambda x: x * x.numpy()[0], "reads"),
        (lambda x: x.cpu(), "reads"),
        (lambda x: x[x > 0], "reads"),
        (lambda x: torch.where(x > 0)[0], "reads"),
        (lambda x: x.unique(), "reads"),
        (lambda x: x.repeat_interleave(x.long()), "reads"),
        (caught, "reads"),
        (lambda x: x + torch.tensor([1.0, 2.0]), "uploads"),
        (lambda x: x + torch.tensor(1.0, device=x.device), "uploads"),
        (lambda x: x + x.new_tensor(1.0), "uploads"),
        (lambda x: x[[1, 0]], "uploads"),
    ],
)
def test_the_host_may_neither_read_nor_upload(step, reason):
    buffer = torch.ones(2)
    with pytest.raises(Unrecordable, match=reason):
        recording.record(lambda: step(buffer), CPU)


def test_a_list_does_not_hold_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_HELD_BYTES", 100)
    with pytest.raises(Unrecordable, match="would hold"):
        recording.record(lambda: torch.ones(26), CPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; test_cuda_graphs.py simulates one")
def test_a_real_graph_replays_and_a_failed_one_leaves_sampling_alive():
    buffer = torch.ones(4, 4, device="cuda")
    recorded, _ = recording.record(lambda: buffer @ buffer, buffer.device)
    buffer.fill_(2)
    assert recorded.replay().eq(16).all()
    recorded.close()
    with pytest.raises(RuntimeError):
        recording.record(
            lambda: torch._C._cuda_isCurrentStreamCapturing() and buffer.sum().item(), buffer.device
        )
    assert torch.multinomial(buffer, 1).shape == (4, 1)
