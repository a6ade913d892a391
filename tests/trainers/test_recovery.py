"""An update that runs out of spare memory ends as stock's does."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import regraft
from parity.failing import running_out
from regraft.engine import memory
from regraft.trainers.shared.backward import Accumulated
from regraft.trainers.shared.optimizations import SHARED_PROMPTS
from regraft.trials import Case, build, differences, measure, train

CHECKPOINTED = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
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
