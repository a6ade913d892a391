"""Training passes as CUDA graphs: emulated, and on the simulated device."""

import threading

import pytest
import torch

import regraft
import tiny
from engine.scoring import spare
from engine.scoring.spare import assert_is_own, batch, checkpointed, counts, log_probs
from regraft.core import notices
from regraft.engine import memory
from regraft.engine.attention import bucketed
from regraft.engine.graphs import passes
from regraft.engine.model.settings import Settings
from regraft.engine.scoring import cost_model
from regraft.engine.scoring.replayed import CAPTURES, REPLAYS
from tiny import assert_near

MODELS = {
    "lora": {"lora": {}},
    "plain": {},
    "tied embeddings": {"kind": "llama", "tie_word_embeddings": True},
    "window": {"kind": "mistral", "sliding_window": 6},
    "scaled embeddings": {"kind": "gemma3_text", "sliding_window": 6, "lora": {}},
    "absolute positions": {"kind": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "dora": {"lora": {"use_dora": True}},
}


@pytest.fixture(autouse=True)
def long_run(as_gpu):
    spare.start(steps_to_hold=1000)


@pytest.fixture
def model():
    return checkpointed(tiny.model(lora={}))


def move_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.02 if weight.requires_grad else 1)


@pytest.mark.sampled(most=3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # one mask, and flash attention
@pytest.mark.parametrize("name", MODELS)
def test_replays_follow_the_batch_and_the_weights(name, dtype):
    model = checkpointed(tiny.model(**MODELS[name]).to(dtype))
    for seed in range(4):
        assert_is_own(model, batch(seed), 2e-5 if dtype == torch.float32 else 1e-2)
        move_weights(model)
    assert counts()[REPLAYS] == 4 and counts()[CAPTURES] <= 2


def test_no_layer_runs_from_python_in_a_replay(model):
    assert_is_own(model, batch(0))
    with tiny.forwards_run() as classes:
        spare.gradient(model, log_probs(model, batch(0)))
    assert not any("Layer" in kind.__name__ or "Attention" in kind.__name__ for kind in classes)
    assert counts() == {CAPTURES: 1, REPLAYS: 2}


def test_passes_may_wait_for_their_backward_passes_and_gradients_accumulate(model):
    batches = [batch(0), batch(0, longest=9), batch(1, longest=30)]
    found = [log_probs(model, rows) for rows in batches]
    with torch.no_grad(), model.disable_adapter():
        assert_is_own(model, batches[0])
    for values in (*found, found[2]):
        values.sum().backward(retain_graph=True)
    total = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    own = [tiny.own_log_probs(model, rows).sum() for rows in batches]
    assert_near(total, tiny.gradient(model, (sum(own) + own[2]).view(1, 1), torch.ones(1)))
    assert counts()[REPLAYS] == 4


def test_a_weights_hooks_fire_once_for_each_backward_pass(model):
    weight, heard = next(weight for weight in model.parameters() if weight.requires_grad), []
    log_probs(model, batch(0), spends=False)
    weight.register_hook(lambda grad: heard.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: heard.append("accumulated"))
    log_probs(model, batch(0)).sum().backward()
    assert heard == ["gradient", "accumulated"] and counts()[REPLAYS] == 1


def test_a_weight_that_no_pass_reaches_gets_no_gradient():
    model = checkpointed(tiny.model())
    model.model.layers[0].unused = torch.nn.Parameter(torch.ones(3))
    log_probs(model, batch(0)).sum().backward()
    assert model.model.layers[0].unused.grad is None and counts()[REPLAYS] == 1


def test_dropout_draws_anew_and_a_late_backward_pass_finds_its_masks():
    model, rows = checkpointed(tiny.model(lora={"lora_dropout": 0.5})), batch(0)
    torch.manual_seed(1)
    at_once = spare.gradient(model, log_probs(model, rows))
    torch.manual_seed(1)
    first, second = log_probs(model, rows), log_probs(model, rows)
    state = torch.get_rng_state()
    assert torch.equal(spare.gradient(model, first), at_once) and not torch.allclose(first, second)
    assert torch.equal(state, torch.get_rng_state()) and counts()[REPLAYS] == 3


def layer_of(model):
    return model.base_model.model.model.layers[0]


def replace_weight(model):
    weight = layer_of(model).mlp.up_proj.base_layer.weight
    weight.data = weight.data * 2


CHANGES = {
    "a number": lambda model: setattr(layer_of(model).self_attn, "scaling", 0.9),
    "an adapter's scale": lambda model: layer_of(model).mlp.up_proj.scale_layer(3),
    "a frozen factor": lambda model: layer_of(model).mlp.up_proj.lora_A.requires_grad_(False),
    "a moved weight": replace_weight,
    "a module in a container": lambda model: layer_of(model).mlp.up_proj.lora_dropout.update(
        {"default": torch.nn.Tanh()}
    ),
    "a container's table": lambda model: setattr(
        layer_of(model).mlp.up_proj.lora_dropout, "_modules", {"default": torch.nn.Tanh()}
    ),
    "a buffer": lambda model: setattr(
        rotary := model.base_model.model.model.rotary_emb, "inv_freq", rotary.inv_freq / 2
    ),
}


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_not_replayed_as_it_was(change, model):
    assert_is_own(model, batch(0))
    CHANGES[change](model)
    assert_is_own(model, batch(0))
    assert counts()[CAPTURES] == 2


def test_a_scalar_weight_that_is_replaced_by_an_equal_one_is_a_change(model):
    layer_of(model).gain = torch.nn.Parameter(torch.ones(1))
    settings = Settings(model.get_base_model())
    assert settings.is_current()
    layer_of(model).gain = torch.nn.Parameter(torch.ones(1))
    assert not settings.is_current()


def test_turning_checkpointing_off_and_on_is_no_change(model):
    log_probs(model, batch(0))
    model.gradient_checkpointing_disable()
    assert_is_own(checkpointed(model), batch(0))
    assert counts() == {CAPTURES: 1, REPLAYS: 2}


@pytest.mark.slow
def test_settings_that_keep_changing_end_the_captures(model):
    for step in range(12):
        layer_of(model).self_attn.scaling = 0.1 + step / 100
        assert_is_own(model, batch(0))
    assert counts()[CAPTURES] == 8 and "keep changing" in spare.notes()
    assert not memory._accounts[tiny.CPU].held


def test_a_harmless_hook_is_called_in_every_pass(model):
    calls = []
    layer_of(model).register_forward_hook(regraft.harmless(lambda *_: calls.append(1)))
    log_probs(model, batch(0)), log_probs(model, batch(0))
    assert len(calls) == 2 and not counts()[REPLAYS] and "runs in its layers" in spare.notes()


@pytest.mark.parametrize(
    ("traits", "reason"),
    [
        ({"attention": "eager"}, "eager attention"),
        ({"kind": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "reads a tensor"),
    ],
)
def test_what_cannot_be_captured_runs_from_python(traits, reason):
    model = checkpointed(tiny.model(**traits))
    assert_is_own(model, batch(0))
    assert not counts()[REPLAYS] and reason in spare.notes()


@pytest.mark.parametrize("fault", ["frozen mask", "lost gradient"])
def test_a_wrong_graph_is_never_used(fault, model, monkeypatch):
    if fault == "frozen mask":
        masks, mask = [], bucketed.Tables.mask

        def as_captured(*arguments):
            masks.append(mask(*arguments))
            return masks[0] if len(masks) == 2 else masks[-1]

        monkeypatch.setattr(bucketed.Tables, "mask", as_captured)
    else:
        store = passes.Pool.store
        monkeypatch.setattr(passes.Pool, "store", lambda pool, grads: store(pool, [0 * grads[0], *grads[1:]]))
    assert_is_own(model, batch(0))
    assert not counts()[REPLAYS] and "the error in a replay's" in spare.notes()
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    if fault == "lost gradient":
        with pytest.raises(notices.RegraftError, match="without CUDA graphs"):
            log_probs(checkpointed(tiny.model(lora={})), batch(0))


@pytest.mark.parametrize("obstacle", ["short run", "busy device", "no memory", "deterministic"])
def test_nothing_is_captured_that_would_not_repay_it(obstacle, model, monkeypatch, request):
    if obstacle == "short run":
        spare.start(steps_to_hold=5)
    elif obstacle == "busy device":
        monkeypatch.setattr(cost_model, "_FLOPS", 1e8)
    elif obstacle == "no memory":
        monkeypatch.setenv(memory.VARIABLE, "0.0001")
    else:
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert_is_own(model, batch(0))
    assert not counts()[CAPTURES]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_cuda_a_pass_is_two_launches_of_graphs_and_its_memory_is_given_back(dtype, simulator, references):
    spare.start(steps_to_hold=1000)
    model = checkpointed(tiny.model(lora={}, num_hidden_layers=3).to("cuda:0"))
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        log_probs(model, batch(0, "cuda:0"), spends=False)
        before = torch.cuda.memory_allocated()
        for seed in range(3):
            assert_is_own(model, batch(seed, "cuda:0"), 2e-5 if dtype == torch.float32 else 0.05)
            move_weights(model)
            torch.clear_autocast_cache()
        with simulator.counting() as counted:
            log_probs(model, batch(2, "cuda:0")).sum().backward()
    assert counts()[REPLAYS] == 4 and (counted.replays, counted.captures) == (2, 0)
    assert counted.launches < counted.kernels / 3
    model.zero_grad()
    held = torch.cuda.memory_allocated() - before
    memory.end_run()
    assert torch.cuda.memory_allocated() - before < held


@pytest.mark.gpu
def test_autograds_own_thread_sees_whether_the_workspace_was_freed(references, monkeypatch):
    """cuBLAS has a handle for each thread, and torch a workspace for each handle and stream."""
    handle, others = torch.cuda.current_blas_handle, {}

    def of_this_thread():
        if threading.current_thread() is threading.main_thread():
            return handle()
        if (key := (threading.get_ident(), torch.cuda.current_stream())) not in others:
            others[key] = torch.empty(1, device="cuda")

    monkeypatch.setattr(torch.cuda, "current_blas_handle", of_this_thread)
    spare.start(steps_to_hold=1000)
    model, rows = checkpointed(tiny.model(lora={}).to("cuda:0")), batch(0, "cuda:0")
    assert_is_own(model, rows)
    loss = log_probs(model, rows).sum()
    assert others and counts() == {CAPTURES: 1, REPLAYS: 2}
    torch._C._cuda_clearCublasWorkspaces(), others.clear()
    with pytest.raises(MemoryError, match="workspace"):
        loss.backward()


@pytest.mark.gpu
def test_a_capture_that_is_dropped_does_not_count_as_stocks_peak(references, monkeypatch):
    monkeypatch.setattr(passes.CapturedPass, "check", lambda *_: passes.Timing(1.0, 1.0))
    model, rows = checkpointed(tiny.model(lora={}, num_hidden_layers=6).to("cuda:0")), batch(0, "cuda:0")
    log_probs(model, rows, spends=False).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    memory.start_step(0, 1000)
    log_probs(model, rows).sum().backward()
    peak = torch.cuda.max_memory_allocated()
    memory.start_step(1, 1000)
    log_probs(model, rows).sum().backward()
    memory.start_step(2, 1000)
    counted = memory._accounts[rows.input_ids.device].stock_peak
    assert "saves no time" in spare.notes()
    assert counted - peak < (torch.cuda.max_memory_allocated() - peak) / 4


@pytest.mark.parametrize("steps_to_hold", [0, 1000])  # fused LoRA from Python, and a replay
def test_each_gradient_counts_its_own_changes(steps_to_hold, model):
    """By them a backward pass that runs out of memory tells which weights it has reached."""
    spare.start(steps_to_hold)
    with torch.autocast("cpu", torch.float16):
        log_probs(model, batch(0)).sum().backward()
    grads = [weight.grad for weight in model.parameters() if weight.requires_grad]
    before = [grad._version for grad in grads]
    for grad in grads:
        grad.add_(1)
    assert [grad._version - 1 for grad in grads] == before and counts()[REPLAYS] == bool(steps_to_hold)


def test_a_model_may_go_on_to_a_longer_run(model):
    spare.start(steps_to_hold=4)
    log_probs(model, batch(0))
    for steps in (5, 1000):
        spare.start(steps_to_hold=steps)
        assert_is_own(model, batch(0))
    assert counts()[REPLAYS] == 1
