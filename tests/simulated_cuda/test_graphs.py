"""CUDA graphs on the simulated device."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytestmark = pytest.mark.gpu(gpus=2, memory="64MiB")


def captured(step, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(**options)
        try:
            result = step()
        finally:
            graph.capture_end()
    return graph, result


@pytest.fixture
def state():
    return torch.ones(4, device="cuda")


def test_a_capture_computes_nothing_and_a_replay_reads_the_present_values(state, simulator):
    with simulator.counting() as counts:
        graph, result = captured(lambda: state.add_(1) * 10)
    assert (counts.kernels, counts.captures) == (0, 1)
    assert state.tolist() == [1] * 4 and result.isnan().all()
    state.fill_(5)
    with simulator.counting() as counts:
        graph.replay()
        graph.replay()
    assert state.tolist() == [7] * 4 and result.tolist() == [70] * 4
    assert (counts.kernels, counts.launches, counts.replays) == (4, 2, 2)


def test_a_number_on_the_host_is_frozen_and_pinned_memory_is_read_again(state):
    number, pinned = torch.tensor(2.0), torch.ones(4).pin_memory()
    graph, result = captured(lambda: state * number + pinned.to("cuda", non_blocking=True))
    number.fill_(100)
    pinned.fill_(3)
    graph.replay()
    assert result.tolist() == [5] * 4


def test_replays_draw_what_eager_calls_would(state):
    torch.manual_seed(0)
    wanted = [torch.rand_like(state).tolist() for _ in range(2)]
    torch.manual_seed(0)
    graph, result = captured(lambda: torch.rand_like(state))
    assert [graph.replay() or result.tolist() for _ in range(2)] == wanted


def test_a_backward_pass_is_captured():
    layer, given = torch.nn.Linear(3, 1, bias=False, device="cuda"), torch.zeros(1, 3, device="cuda")
    graph, (grad,) = captured(lambda: torch.autograd.grad(layer(given).sum(), layer.weight))
    given.fill_(4)
    graph.replay()
    assert grad.tolist() == [[4, 4, 4]]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.ones(1).to("cuda", non_blocking=True),
        lambda x: x.to("cuda:1"),
        lambda x: torch.cuda.synchronize(),
    ],
    ids=["item", "mask", "upload", "pageable upload", "another GPU", "synchronize"],
)
def test_a_host_sync_spoils_a_capture_even_if_it_is_caught(step, state, simulator):
    def hiding():
        state.add_(1)
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            step(state)

    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(hiding)
    assert state.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="Offset increment outside graph capture"):
        torch.rand_like(state)


@pytest.mark.parametrize(("mode", "fails"), [("global", True), ("thread_local", False)])
def test_another_threads_sync_spoils_only_a_global_capture(mode, fails, state):
    outcome = pytest.raises(RuntimeError, match="during capture") if fails else contextlib.nullcontext()
    with ThreadPoolExecutor(1) as pool, outcome:
        assert captured(lambda: pool.submit(state.tolist).result(), capture_error_mode=mode)[1] == [1] * 4


def test_the_default_stream_cannot_be_captured():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


@pytest.mark.parametrize(
    "free", [list.clear, lambda held: held[0].resize_(1000), lambda held: held[0].set_()]
)
def test_a_replay_that_reads_freed_memory_is_fatal(free, simulator):
    held = [torch.ones(4, device="cuda")]
    graph, _ = captured(lambda: (held[0][1:] + 1) * 2)
    graph.replay()
    free(held)
    with pytest.raises(RuntimeError, match="aten::add uses freed memory"):
        graph.replay()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("cause", ["all are cleared", "another graph of the stream ends"])
def test_a_replayed_matmul_whose_workspace_was_freed_is_fatal(cause, state, simulator):
    graphs, square = [torch.cuda.CUDAGraph() for _ in range(3)], state.view(2, 2)
    for graph, step in zip(graphs, [lambda: square @ square, state.neg, state.neg], strict=True):
        with torch.cuda.graph(graph):
            step()
    graphs[0].replay()
    (torch._C._cuda_clearCublasWorkspaces if cause == "all are cleared" else graphs[2].reset)()
    graphs[1].replay()
    with pytest.raises(RuntimeError, match="freed cuBLAS workspace"):
        graphs[0].replay()


def test_an_index_out_of_range_is_fatal_in_a_replay(state, simulator):
    index = torch.zeros(1, dtype=torch.int64, device="cuda")
    graph, _ = captured(lambda: state[index])
    index.fill_(4)
    with pytest.raises(RuntimeError, match="device-side assert"):
        graph.replay()


def test_a_pool_stays_reserved_at_its_peak_and_can_be_shared():
    torch._C._cuda_clearCublasWorkspaces()
    large, reserved = torch.ones(2**18, device="cuda"), torch.cuda.memory_reserved()
    allocated = torch.cuda.memory_allocated()
    first = captured(lambda: large.neg().neg().neg() is None)[0]
    second = captured(lambda: large.neg() is None, pool=first.pool())[0]
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() == allocated
    first.reset()
    assert torch.cuda.memory_reserved() == reserved + 2**21
    del second
    assert torch.cuda.memory_reserved() == reserved
