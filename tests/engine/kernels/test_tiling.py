"""The MLP in tiles, at a tile size that makes the tests' rows long."""

import gc

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tiny
from engine.kernels.test_fusion import DeepSpeedEngine, Matmuls, assert_as_its_own, score, trained
from parity.checks import tier
from regraft.core import notices
from regraft.engine.kernels import tiling
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from regraft.trials import Case, differences, train
from tiny import CPU, assert_near

pytestmark = pytest.mark.usefixtures("as_gpu")

INNER = 40  # the MLP's width, which no other matrix has


@pytest.fixture(autouse=True)
def short_tiles(monkeypatch):
    monkeypatch.setenv("REGRAFT_SPARE_MEMORY", "0")
    monkeypatch.setattr(tiling, "TILE", 17)
    monkeypatch.setattr(tiling, "LONG_ROW", 34)


def checkpointed(kind="qwen3", lora=None, reentrant=False):
    model = trained(tiny.model(kind, "eager", lora, intermediate_size=INNER, num_hidden_layers=3)).train()
    if reentrant == "wrapper":
        layers = model.get_decoder().layers
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer)
    elif reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


class Widest(Matmuls):
    """Counts tokens, not calls: those that go into the MLP's width, and the most in one matmul."""

    tokens = most = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm_") and args[-1].shape == (32, INNER):
            self.tokens, self.most = self.tokens + len(args[-2]), max(self.most, len(args[-2]))
        elif operator.overloadpacket.__name__ in ("mm", "addmm_") and args[-1].shape == (INNER, 32):
            self.tokens += len(args[-2])
        return operator(*args, **kwargs or {})


def weighed(model):
    with Widest() as seen:
        score(model).sum().backward()
    return seen


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "lora", "reentrant"),
    [
        ("qwen3", None, False),
        ("qwen3", {}, False),
        ("qwen3", {"use_dora": True}, False),
        ("qwen3", {}, True),
        ("qwen3", {}, None),
        ("qwen3", {}, "wrapper"),
        ("gemma2", {}, False),  # a norm follows its MLP
    ],
    ids=str,
)
def test_gradients_are_the_models_own_and_no_matmul_is_added(kind, lora, reentrant, monkeypatch):
    model = checkpointed(kind, lora, reentrant)
    assert "RMSNorm" not in assert_as_its_own(model)
    assert "in a pass of 34 tokens or more, the MLPs run in tiles" in notices.notes["layers"]
    tiled = weighed(model)
    monkeypatch.setattr(tiling, "LONG_ROW", 1000)
    whole = weighed(model)
    assert tiled.tokens == whole.tokens and tiled.most < whole.most / 2


@pytest.mark.parametrize("gpu", "01")
def test_the_last_layer_is_tiled_too(gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    model, batch = checkpointed(lora={}), tiny.padded([[5]], [tiny.words(50, 0)])
    plan, widths = planner.plan_for(model, CPU), []
    assert plan.trims_last_layer
    with torch.autograd.graph.saved_tensors_hooks(lambda x: widths.append(x.shape[-1:]) or x, lambda x: x):
        found = scorer.score(model, plan, batch, Request())["log_probs"]
    assert (32,) in widths and (INNER,) not in widths
    assert_near(tiny.gradient(model, found), tiny.gradient(model, tiny.own_log_probs(model, batch)))


def test_a_tile_is_recomputed_with_its_own_dropout_masks():
    grads = []
    for reentrant in (None, False):
        model = checkpointed(lora={"lora_dropout": 0.5}, reentrant=reentrant)
        score(model)
        torch.manual_seed(0)
        grads.append(tiny.gradient(model, score(model)))
    assert_near(*grads)


def test_a_graph_that_is_retained_can_be_run_again_and_then_holds_no_tile():
    model = checkpointed(lora={})
    weights, loss = [x for x in model.parameters() if x.requires_grad], score(model).sum()
    first, second = (torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    loss.backward()
    nodes = [x for x in gc.get_objects() if type(x).__name__ == "_SavedTilesBackward"]
    assert nodes and all(node.tiles is None for node in nodes)


def test_an_mlp_whose_projection_has_a_hook_is_called_once():
    model, calls = checkpointed(lora={}), []
    score(model)
    model.get_decoder().layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    score(model)
    assert len(calls) == 1


def test_under_zero_two_gradients_come_in_the_order_of_a_rank_with_a_short_row():
    model, order = DeepSpeedEngine(checkpointed(lora={})), []
    plan = planner.plan_for(model, CPU)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: order[-1].append(name))
    for length in (20, 50):
        order.append([])
        scorer.score(model, plan, tiny.padded([[5]], [tiny.words(length, 0)]), Request())[
            "log_probs"
        ].sum().backward()
    assert order[0] == order[1] != []


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("trainer", "lora", "checkpoints"), [("sft", True, True), ("dpo", False, True), ("kto", True, False)]
)
def test_trls_activation_offloading_keeps_the_fast_path_and_its_saving(
    trainer, lora, checkpoints, references, simulator, monkeypatch
):
    monkeypatch.delenv("REGRAFT_SPARE_MEMORY")
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    monkeypatch.setattr(tiling, "TILE", 48)
    case = Case(trainer, "qwen3", lora=lora, layers=3, accumulation=1, batch=4, steps=3, prompt=(30, 40))
    case, runs, peaks = (
        case.with_options(activation_offloading=True, gradient_checkpointing=checkpoints),
        [],
        [],
    )
    for patched in (False, True):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with simulator.counting() as counts:
            runs.append(train(case, patched=patched))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    report = runs[1].report
    assert differences(*runs) == [] and tier(runs[1]) == "packed"
    assert "fused: norms" in report["layers"].notes[0] and "run in tiles" in report["layers"].notes[1]
    # At least the input of each layer but the last has left the GPU, and spare memory kept nothing more.
    assert counts.bytes_downloaded >= 2 * report[trainer].counts["computed tokens"] // 3 * case.hidden * 4
    assert "spare-memory" not in report or not report["spare-memory"].counts
    assert peaks[1] <= peaks[0], peaks
