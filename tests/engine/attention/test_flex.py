"""Flex attention under real Dynamo. A backend that counts graphs takes the compiler's place."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint
from transformers.integrations import flex_attention as upstream

import regraft
import tiny
from engine.attention import layouts
from engine.attention.test_packed import assert_equals_loop, reusing, said, windows
from regraft import RegraftError
from regraft.engine import isolation
from regraft.engine.attention import flex
from regraft.engine.probe import planner, readings

BACKEND = functools.partial(layouts.backend, "flex_attention")


class Compiler(list):
    is_broken = False

    def __call__(self, graph, inputs):
        if self.is_broken:
            raise RuntimeError("no compiler")
        self.append(graph)
        return graph.forward


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    # Only the compiled kernel lacks gradients on a CPU.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    compiler = Compiler()
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compiler))
    monkeypatch.setattr(flex, "_compile", functools.cache(flex._compile.__wrapped__))
    monkeypatch.setattr(upstream.WrappedFlexAttention, "_instance", None)
    yield compiler
    torch.compiler.reset()


def long_tree(seed=0, longest=40, **more):
    layout = layouts.tree(seed, longest=longest, **more)
    assert len(layout.tokens) > flex.BLOCK
    return layout


def attend(layout, backend=None):
    with torch.no_grad():
        inputs = [x.detach() for x in layouts.states(layout)]
        return layouts.selected(layout)(backend or BACKEND(), *inputs, None)


def test_the_compiled_call_is_checked_and_exact(graphs):
    assert_equals_loop(long_tree(reuses=True), BACKEND(softcap=1.5), 7)
    assert graphs and said() == "block-sparse flex attention passed its self-check"


@windows
@reusing
def test_the_reference_kernel_is_exact_and_is_named(window, reuses, as_gpu, graphs):
    assert_equals_loop(long_tree(reuses=reuses), BACKEND(softcap=1.5), window)
    assert not graphs and "runs unfused" in said()


def test_no_length_needs_a_graph_of_its_own(graphs):
    attend(long_tree())
    first = len(graphs)
    for seed in range(1, 11):
        attend(long_tree(seed, longest=30 + 9 * seed))
    attend(long_tree(reuses=True))
    assert len(graphs) == first <= 2


def test_graphs_that_others_have_spent_are_not_missed(graphs):
    with torch._dynamo.config.patch(cache_size_limit=0):
        attend(long_tree())
    assert graphs and "padded segments" not in said()


@pytest.mark.sampled
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("limit", "more graphs than"), ("compiler", "BackendCompilerFailed"), ("stance", "NotCompiled")],
)
def test_what_would_run_unfused_steps_aside(fault, reason, softcap, graphs, monkeypatch):
    monkeypatch.setattr(flex, "MOST_GRAPHS", 0 if fault == "limit" else 32)
    graphs.is_broken = fault == "compiler"
    with torch.compiler.set_stance("force_eager" if fault == "stance" else "default"):
        assert_equals_loop(long_tree(), BACKEND(softcap=softcap), None)
    assert "runs on padded segments" in said() and reason in said()


def test_a_limit_that_is_hit_in_a_pass_leaves_checkpointing_sound(graphs, monkeypatch):
    layout, layers = long_tree(), [BACKEND(), BACKEND(scaling=0.3)]

    def gradients(recomputes):
        form, (query, key, value) = layouts.selected(layout), layouts.states(layout)
        hidden = query
        for backend in layers:
            layer = functools.partial(form, backend, key=key, value=value, window=None)
            hidden = checkpoint(layer, hidden, use_reentrant=False) if recomputes else layer(hidden)
            hidden = hidden.transpose(1, 2)
            monkeypatch.setattr(flex, "MOST_GRAPHS", len(graphs))
        with ThreadPoolExecutor(1) as pool:  # as on a GPU, where the backward pass has a thread of its own
            return pool.submit(torch.autograd.grad, hidden.square().sum(), (query, key, value)).result()

    found = gradients(recomputes=True)
    assert "could not be compiled: it needs more graphs than Dynamo allows" in said()
    torch.testing.assert_close(found, gradients(recomputes=False), atol=1e-4, rtol=1e-4)
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(RegraftError, match="padded segments"):
        attend(layout)


def test_probes_and_trials_spend_no_graph(graphs):
    model, stock = (
        tiny.model("gemma2", "flex_attention", sliding_window=20),
        upstream.compile_friendly_flex_attention,
    )
    model.gradient_checkpointing_enable()
    assert planner.plan_for(model, tiny.CPU).tier == "packed"
    with readings.undisturbed(model, tiny.CPU):
        model.generate(tiny.two_groups().input_ids, max_new_tokens=3, disable_compile=True)
    assert not graphs
    regraft.unpatch()
    assert upstream.compile_friendly_flex_attention is stock


def test_another_threads_trial_does_not_unfuse_training(graphs):
    with isolation.dynamo_paused(), ThreadPoolExecutor(1) as pool:
        pool.submit(attend, long_tree()).result()
        assert isolation.is_dynamo_paused()
    assert graphs and said() == "block-sparse flex attention passed its self-check"


def test_pauses_can_end_in_any_order(graphs):
    first, second, double = (
        isolation.dynamo_paused(),
        isolation.dynamo_paused(),
        torch.compile(lambda x: 2 * x),
    )
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        double(torch.ones(2))
        assert not graphs
    double(torch.ones(2))
    assert graphs
