"""An update that runs out of spare memory ends as stock's does."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import TrainerCallback

import regraft
from parity.checks import TRAINERS, tier
from parity.failing import running_out
from regraft.engine import memory
from regraft.engine.scoring import buckets, headroom, replayed
from regraft.trainers.shared import calls, joining, steps
from regraft.trainers.shared.backward import Accumulated
from regraft.trainers.shared.optimizations import SHARED_PROMPTS
from regraft.trials import Case, build, differences, measure, train
from tiny import CPU

CHECKPOINTED = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
OUT_OF_MEMORY = Mock(side_effect=torch.OutOfMemoryError)
DPO = Case("dpo", batch=2, accumulation=3, options=CHECKPOINTED)
CASES = {
    "dpo": DPO,
    "kto": DPO.but(trainer="kto", lora=False),
    "reward": DPO.but(trainer="reward"),
    "one micro-batch": DPO.but(trainer="sft", accumulation=1, lora=False),
    "experts": DPO.but(
        model_type="mixtral", traits={"output_router_logits": True, "router_aux_loss_coef": 0.5}
    ),
    "grpo": Case("grpo", batch=2, accumulation=4, reward_levels=2, options=CHECKPOINTED),
    "grpo with a reference": Case("grpo", batch=2, accumulation=4, options={"beta": 0.1}),
}


def has_recovered(run):
    return any("an update ran out of memory" in note for note in run.report["gpu"].notes)


@pytest.mark.sampled(most=3)
@pytest.mark.parametrize("where", ["backward", "forward", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_running_out_in_a_pass(name, where, as_gpu, tmp_path):
    case = CASES[name]
    if where == "reference" and name in ("reward", "one micro-batch", "grpo"):
        pytest.skip("it has no reference")
    stock, run = train(case, patched=False), build(case, tmp_path, patched=True)
    running_out(run.trainer, where)
    assert differences(stock, measure(run)) == []
    assert has_recovered(run) and memory.share(run.trainer.accelerator.device) == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_running_out_while_a_prompt_collects_gradients(skipped, as_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.engine.scoring.headroom.most_tokens", lambda _, tokens: tokens)
    monkeypatch.setattr("regraft.trainers.shared.prompts._pays", lambda *_: True)
    case = Case("grpo", batch=1, accumulation=4, prompt=(40, 48), completion=(1, 16), reward_levels=1000)
    stock, run = train(case, patched=False), build(case, tmp_path, patched=True)
    running_out(run.trainer, "backward", skipped)
    assert differences(stock, measure(run)) == []
    assert has_recovered(run) and run.report["grpo"].counts[SHARED_PROMPTS] == 2


def test_a_weight_that_may_have_got_only_a_part_of_its_gradient_is_an_error():
    layer, hidden = torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)

    def twice():
        output = checkpoint(layer, checkpoint(layer, hidden, use_reentrant=True), use_reentrant=True)
        yield [(output, torch.ones(2))]

    accumulated = Accumulated([layer._parameters])
    layer(hidden).sum().backward()
    with pytest.raises(torch.OutOfMemoryError, match="use_reentrant=False"):
        accumulated.complete(twice())


def test_running_out_without_spare_memory_is_the_users_error(tmp_path):
    run = build(DPO, tmp_path, patched=True)

    def fail(_):
        raise torch.OutOfMemoryError("out of memory, in a test")

    trained = (weight for weight in run.trainer.model.parameters() if weight.requires_grad)
    next(trained).register_hook(regraft.harmless(fail))
    with pytest.raises(torch.OutOfMemoryError):
        measure(run)


@pytest.fixture
def free_captures(as_gpu, monkeypatch):
    monkeypatch.setattr(buckets, "CAPTURE_COST", 0.1)


def refusing(monkeypatch, run, at):
    """Send the policy's pass to TRL's own code, at this step and micro-batch."""
    refuse = calls.refuse_together

    def refuse_once(model, reason):
        step = steps.in_loss(run.trainer)
        is_due = step and (run.trainer.state.global_step, step.index) == at
        refuse(model, "of a test" if is_due and torch.is_grad_enabled() else reason)

    monkeypatch.setattr(calls, "refuse_together", refuse_once)
    monkeypatch.setattr(joining, "foreseen", lambda *_: None)


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("trainer", ["sft", "reward", "dpo"])
@pytest.mark.parametrize("refused", [0, 1])  # the step's first micro-batch, or one that a joined pass holds
def test_a_stock_pass_with_gradients_gets_all_the_memory(
    trainer, refused, free_captures, tmp_path, monkeypatch
):
    """Its backward pass is the loss's own, and could not be repeated."""
    case = DPO.but(trainer=trainer, steps=4)
    stock, run = train(case, patched=False), build(case, tmp_path, patched=True)
    in_use, captures = [], []

    def stock_pass(trainer, call, own=steps.stock_pass):
        def watched():
            in_use.append(
                memory._accounts[CPU].held + sum(len(x._outputs) for x in steps.of(trainer).pending)
            )
            return call()

        in_use.append(memory._accounts[CPU].held)
        captures.append(regraft.report()[headroom.TOPIC].counts[replayed.CAPTURES])
        return own(trainer, watched)

    refusing(monkeypatch, run, at=(2, refused))
    monkeypatch.setattr(steps, "stock_pass", stock_pass)
    assert differences(stock, measure(run)) == []
    assert in_use[0] > 0 and in_use[1:] == [0]
    assert [run.report[headroom.TOPIC].counts[replayed.CAPTURES]] == captures
    assert any("a micro-batch ran TRL's own code" in note for note in run.report[headroom.TOPIC].notes)


def test_a_callback_that_runs_out_beside_graphs_is_told_the_way_out(free_captures, tmp_path):
    class Failing(TrainerCallback):
        def on_step_begin(self, _, state, *__, **___):
            if state.global_step == 2:
                raise torch.OutOfMemoryError("out of memory, in a test")

    run = build(CASES["one micro-batch"].but(steps=4), tmp_path, patched=True)
    run.trainer.add_callback(Failing)
    with pytest.raises(torch.OutOfMemoryError, match="Set REGRAFT_SPARE_MEMORY=0"):
        measure(run)


def test_spare_memory_is_not_blamed_once_it_has_been_given_up(free_captures, tmp_path, monkeypatch):
    run = build(DPO.but(steps=3), tmp_path, patched=True)
    refusing(monkeypatch, run, at=(2, 1))
    monkeypatch.setattr(calls.Call, "stock", lambda _: steps.stock_pass(run.trainer, OUT_OF_MEMORY))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        measure(run)
    assert not hasattr(caught.value, "__notes__")


def test_a_stock_pass_before_any_capture_leaves_graphs_on(free_captures, tmp_path, monkeypatch):
    run = build(DPO.but(steps=3), tmp_path, patched=True)
    refusing(monkeypatch, run, at=(0, 0))
    report = measure(run).report
    assert report["dpo"].counts["stock"] == 1 and report[headroom.TOPIC].counts[replayed.REPLAYS]


def test_graphs_are_given_up_for_a_hook_that_comes_during_the_run(free_captures, tmp_path):
    """With the hook a pass uses no spare memory, so its backward pass is the loss's own."""
    run, held = build(CASES["one micro-batch"].but(steps=3), tmp_path, patched=True), []

    class Hooking(TrainerCallback):
        def on_step_begin(self, _, state, *__, model, **___):
            if state.global_step == 2:
                held.append(memory._accounts[CPU].held)
                model.model.norm.register_forward_hook(lambda *_: held.append(memory._accounts[CPU].held))

    run.trainer.add_callback(Hooking)
    measure(run)
    assert held[0] > 0 and held[1:] == [0]


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("trainer", ["grpo", "dpo"])  # it is scored before the loss, or in it
def test_graphs_are_given_up_for_a_stock_reference(trainer, free_captures, tmp_path, monkeypatch):
    case = Case(trainer, accumulation=1, steps=3, lora=False, reward_levels=100, options={"beta": 0.1})
    stock, run = train(case, patched=False), build(case, tmp_path, patched=True)
    reference, refuse = run.trainer.ref_model, calls.refuse_together
    monkeypatch.setattr(
        calls, "refuse_together", lambda model, why: refuse(model, "of a test" if model is reference else why)
    )
    reference.register_forward_pre_hook(
        regraft.harmless(lambda *_: OUT_OF_MEMORY() if memory._accounts[CPU].held else None)
    )
    assert differences(stock, measure(run)) == [] and has_recovered(run)


def test_a_stock_pass_that_one_rank_repeats_broadcasts_buffers_once(monkeypatch):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
        model._sync_buffers = Mock()
        model.module.forward = Mock(side_effect=[torch.OutOfMemoryError(), "scores"])
        monkeypatch.setattr(steps, "of", lambda _: steps.Step(CPU, [], spends=True))
        with torch.no_grad():
            assert steps.stock_pass(Mock(model_wrapped=model), lambda: model(torch.ones(2, 2))) == "scores"
    finally:
        torch.distributed.destroy_process_group()
    assert model._sync_buffers.call_count == 1


PEAKING_IN_THE_HEAD = {
    "sft": {"hidden": 256, "vocabulary": 40960, "prompt": (2, 2), "completion": (127, 127)},
    "distillation": {"hidden": 256, "prompt": (24, 64), "completion": (4, 16)},
}


def peak_of(case, folder, patched):
    run = build(case, folder, patched=patched)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return measure(run), torch.cuda.max_memory_allocated() - before


@pytest.mark.slow
@pytest.mark.gpu(kernels="reference")
@pytest.mark.parametrize("name", [name for name in PEAKING_IN_THE_HEAD if name in TRAINERS])
def test_the_last_layer_does_not_lift_a_peak_in_the_head(name, tmp_path, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, "0")
    case = Case(name, "qwen3", accumulation=1, steps=1, options=CHECKPOINTED, **PEAKING_IN_THE_HEAD[name])
    (stock, needed), (run, used) = (peak_of(case, tmp_path, patched) for patched in (False, True))
    assert differences(stock, run) == [] and tier(run) == "packed"
    assert used <= needed


@pytest.mark.gpu(kernels="reference")
@pytest.mark.parametrize("trainer", ["dpo", pytest.param("sft", marks=pytest.mark.slow)])
def test_memory_that_shrinks_once_a_step_is_planned(trainer, tmp_path, monkeypatch):
    """Another process leaves no more than stock needs, just after the budget has been read."""
    case = Case(trainer, batch=2, accumulation=8, prompt=(30, 40), hidden=64, options=CHECKPOINTED)
    stock = build(case, tmp_path, patched=False)
    torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    measure(stock)
    needed = torch.cuda.max_memory_allocated() - before
    run, spend = build(case, tmp_path, patched=True), memory.spend
    fraction = (torch.cuda.memory_allocated() + needed) / total

    def shrink(*arguments):
        torch.cuda.set_per_process_memory_fraction(fraction)
        spend(*arguments)

    monkeypatch.setattr(memory, "spend", shrink)
    try:
        assert differences(stock, measure(run)) == []
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert has_recovered(run) and memory.share(torch.device("cuda:0")) == 0.25
