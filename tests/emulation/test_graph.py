"""The contract of a CUDA graph, on the list of operators that a CPU replays."""

import pytest
import torch

from regraft.emulation import graph, kernels
from regraft.engine.graphs import replay
from regraft.engine.graphs.host_syncs import NotCapturable
from regraft.engine.kernels import swiglu
from tiny import CPU

pytestmark = pytest.mark.usefixtures("as_gpu")

GELU = max(swiglu.ACTIVATIONS)
STEPS = {
    "matmuls": lambda x: torch.addmm(x[0], x, x.T.contiguous(), alpha=2).softmax(-1),
    "written after it is made": lambda x: torch.zeros(4, 4).add_(x).mul_(2) + torch.arange(4),
    "reshaped in place": lambda x: (x * 2).unsqueeze_(0).transpose_(1, 2) + 1,
    "several results": lambda x: torch.cat([part.float() for part in x.topk(2)]) + x.sort().values[0, 0],
    "casts": lambda x: x.bfloat16().square().double().clone(),
    "indices": lambda x: x[x.argmax(0)].index_put_((torch.arange(2),), x[:2] * 3),
    "a view of the input": lambda x: x.T[1:],
    "random": lambda x: torch.nn.functional.dropout(x, 0.5) + torch.rand(4),
    "a gated MLP": lambda x: torch.cat(
        [kernels.swiglu(x, x.T, 1, 0), *kernels.swiglu_backward(x, x.T, -x, 1, 0)]
    ),
    "with GELU": lambda x: torch.cat(
        [kernels.swiglu(x, x.T, *GELU), *kernels.swiglu_backward(x, x.T, -x, *GELU)]
    ),
    "a number made a tensor": lambda x: x * torch.tensor(3.0),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_replay_computes_what_the_step_would(name):
    buffer = torch.randn(4, 4)
    captured, _ = replay.capture(lambda: STEPS[name](buffer), CPU)
    for seed in range(3):
        buffer.normal_()
        torch.manual_seed(seed)
        wanted = STEPS[name](buffer).clone()
        torch.manual_seed(seed)
        assert torch.equal(captured.replay(), wanted)


def test_python_is_frozen_and_a_replaced_tensor_is_not_seen():
    state = {"tensor": torch.ones(3), "number": 2}
    captured, first = replay.capture(lambda: state["tensor"] * state["number"], CPU)
    state.update(tensor=torch.zeros(3), number=5)
    assert captured.replay() is first and first.tolist() == [2, 2, 2]
    assert captured.operators == [torch.ops.aten.mul.Tensor]


def test_a_weight_that_autocast_has_cached_is_cast_in_the_capture():
    layer, buffer = torch.nn.Linear(4, 4), torch.ones(1, 4)
    with torch.autocast("cpu", torch.bfloat16):
        layer(buffer)
        with torch.no_grad():
            captured, _ = replay.capture(lambda: layer(buffer), CPU)
    with torch.no_grad():
        layer.weight.zero_()
    assert torch.equal(captured.replay()[0], layer.bias.bfloat16())


def test_a_list_does_not_hold_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(graph, "_MOST_HELD_BYTES", 100)
    with pytest.raises(NotCapturable, match="would hold"):
        replay.capture(lambda: torch.ones(26), CPU)
