"""Capture and replay, on the simulated CUDA device."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from regraft.engine.graphs import capture, replay
from regraft.engine.graphs.host_syncs import NotCapturable


@pytest.fixture
def buffer():
    return torch.ones(4, 4, device="cuda")


def is_capturing():
    """Unlike the function in `torch.cuda`, it is false in the pass before the capture."""
    return torch._C._cuda_isCurrentStreamCapturing()


@pytest.mark.gpu
def test_a_step_runs_once_and_is_then_replayed_in_one_launch(buffer, simulator):
    graph, first = replay.capture(lambda: buffer.add_(1) @ buffer, buffer.device)
    assert buffer.eq(2).all() and first.eq(16).all()
    with simulator.counting() as counts:
        replayed = graph.replay()
    assert replayed.eq(36).all() and (counts.launches, counts.kernels, counts.syncs) == (1, 2, 0)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
def test_closing_gives_the_memory_back(buffer):
    before = torch.cuda.memory_reserved()
    graph = replay.capture(lambda: buffer @ buffer, buffer.device)[0]
    assert torch.cuda.memory_reserved() > before
    graph.close()
    del graph
    assert torch.cuda.memory_reserved() == before


@pytest.mark.gpu
def test_a_graph_takes_over_the_pool_of_a_closed_one(buffer):
    first = replay.capture(buffer.neg, buffer.device)[0]
    pool = first._graph.pool()
    first.close()
    second = replay.capture(lambda: buffer @ buffer, buffer.device, first)[0]
    del first
    assert second._graph.pool() == pool and second.replay().eq(4).all()


@pytest.mark.gpu
def test_no_graph_is_destroyed_while_a_later_one_may_be_replayed(buffer):
    """Torch would free the cuBLAS workspace that both use."""
    graph, destroyed = None, []
    for number in range(4):
        before = destroyed.copy()
        graph = replay.capture(lambda: buffer @ buffer, buffer.device, graph)[0]
        weakref.finalize(graph._graph, destroyed.append, number)
        assert graph.replay().eq(4).all() and destroyed == before
        graph.close()
    del graph
    assert destroyed == [1, 2, 3, 0]


@pytest.mark.gpu
def test_a_replay_ahead_runs_on_another_stream_which_is_joined_on_demand(buffer):
    graph, events = replay.capture(buffer.neg, buffer.device)[0], []
    main, run = torch.cuda.current_stream(), graph._graph.replay
    graph._graph.replay = lambda: events.append(("replay", torch.cuda.current_stream() == main)) or run()
    with mock.patch.object(torch.cuda.Stream, "wait_stream", lambda s, _: events.append(("wait", s == main))):
        join = graph.replay_ahead()
        assert events == [("wait", False), ("replay", False)]
        assert join().eq(-1).all() and events[2:] == [("wait", True)]


def grouped_matmul(buffer):
    """In float32 it reads its offsets on the host, inside the operator."""
    return torch._grouped_mm(buffer, buffer[None], buffer.new_full((1,), 4, dtype=torch.int32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step", [lambda x: x * x.sum().item(), lambda x: x + torch.ones(4).cuda(), grouped_matmul]
)
def test_a_host_sync_never_reaches_a_capture(step, buffer):
    passes = []
    with pytest.raises(NotCapturable):
        replay.capture(lambda: passes.append(is_capturing()) or step(buffer), buffer.device)
    assert passes == [False] and torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.gpu
def test_another_thread_may_make_a_host_sync_meanwhile(buffer):
    with ThreadPoolExecutor(1) as pool:
        graph, _ = replay.capture(lambda: buffer * len(pool.submit(buffer.tolist).result()), buffer.device)
    assert graph.replay().eq(4).all()


@pytest.mark.gpu
def test_a_failed_capture_gives_back_the_stream_and_the_generator(buffer):
    torch.manual_seed(0)
    wanted = torch.rand_like(buffer)
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="during capture"):
        replay.capture(lambda: is_capturing() and buffer.sum().item(), buffer.device)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.equal(torch.rand_like(buffer), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("least_free", "sweeps"), [(0, 2), (2**40, 64)], ids=["memory is free", "it is short"]
)
def test_the_allocators_cache_is_seldom_emptied(least_free, sweeps, buffer, monkeypatch):
    monkeypatch.setattr(capture, "_LEAST_FREE_BYTES", least_free)
    with mock.patch.object(torch.cuda, "empty_cache", wraps=torch.cuda.empty_cache) as empty_cache:
        for _ in range(64):
            replay.capture(buffer.neg, buffer.device)[0].close()
    assert empty_cache.call_count == sweeps


@pytest.mark.gpu
@pytest.mark.parametrize("purpose", ["decoding", "scoring", "training"])
def test_a_pass_is_not_captured_while_most_unused_memory_is_cached(purpose, buffer, monkeypatch):
    monkeypatch.setattr(capture, "_LEAST_FREE_BYTES", 0)
    monkeypatch.setattr(capture, "_pools", iter([1]))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2**40)
    with mock.patch.object(torch.cuda, "empty_cache") as empty_cache:
        replay.capture(buffer.neg, buffer.device, purpose=purpose)
    assert empty_cache.called == (purpose != "decoding")


@pytest.mark.gpu
def test_a_weight_that_autocast_has_cached_outlives_the_cache(buffer):
    layer = torch.nn.Linear(4, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        wanted = layer(buffer)
        with torch.no_grad():
            graph, _ = replay.capture(lambda: layer(buffer), buffer.device)
    assert torch.equal(graph.replay(), wanted.detach())


@pytest.mark.gpu
def test_nothing_is_compiled_during_a_capture(buffer):
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    graph, _ = replay.capture(lambda: double(buffer), buffer.device)
    assert graph.replay().eq(2).all() and not graphs
    double(buffer)
    assert len(graphs) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; the tests above simulate one")
def test_a_real_graph_replays_and_a_failed_one_leaves_sampling_alive():
    buffer = torch.ones(4, 4, device="cuda")
    graph, _ = replay.capture(lambda: buffer @ buffer, buffer.device)
    buffer.fill_(2)
    assert graph.replay().eq(16).all()
    graph.close()
    with pytest.raises(RuntimeError):
        replay.capture(
            lambda: torch._C._cuda_isCurrentStreamCapturing() and buffer.sum().item(), buffer.device
        )
    assert torch.multinomial(buffer, 1).shape == (4, 1)
