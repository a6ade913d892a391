"""Triton kernels on the simulated device."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

pytestmark = pytest.mark.gpu(gpus=2, memory="64MiB")


@triton.jit
def triple(source, target, SIZE: tl.constexpr):
    places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(target + places, (tl.load(source + places).to(tl.float32) * 3).to(target.dtype.element_ty))


@triton.jit
def square(source, target):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    matrix = tl.load(source + places)
    tl.store(target + places, tl.dot(matrix, matrix + matrix))


def tripled(source):
    target = torch.empty_like(source)
    triple[lambda named: (len(source) // named["SIZE"],)](source, target, SIZE=4, num_warps=1)
    return target


def test_a_launch_is_one_kernel_that_autograd_does_not_see(simulator):
    source = torch.ones(8, device="cuda", requires_grad=True)
    with simulator.counting() as counts:
        target = tripled(source)
    assert counts.kernels_by_name == {f"{__name__}.triple": 1} and counts.syncs == 0
    assert target.tolist() == [3] * 8 and target.grad_fn is None and source._version == 0


def test_a_kernel_is_replayed_and_does_not_keep_its_input_alive(simulator):
    source, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tripled(tripled(source) + 1)
    source.fill_(2)
    graph.replay()
    assert result.tolist() == [21] * 8
    del source
    with pytest.raises(RuntimeError, match="triple uses freed memory"):
        graph.replay()


@pytest.mark.parametrize(("device", "message"), [("cpu", "cpu tensor"), ("cuda:1", "current device")])
def test_a_tensor_must_be_on_the_current_gpu(device, message):
    with pytest.raises(ValueError, match=message):
        tripled(torch.ones(8, device=device))


@pytest.mark.parametrize("lengths", [(7, 8), (8, 7)], ids=["load", "store"])
def test_an_access_out_of_bounds_is_fatal(lengths, simulator):
    with pytest.raises(RuntimeError, match="triple accesses memory outside"):
        triple[2,](*(torch.ones(length, device="cuda") for length in lengths), 4)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.ones(1, device="cuda")


def test_bfloat16_is_rounded_and_multiplied_as_on_a_gpu():
    source, target = torch.randn(16, 16, device="cuda").bfloat16(), torch.empty(16, 16, device="cuda")
    assert torch.equal(tripled(source.flatten()), source.flatten() * 3)
    square[1,](source, target)
    torch.testing.assert_close(target, 2 * source.float() @ source.float())
