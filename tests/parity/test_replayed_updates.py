"""Whole runs whose passes are replayed as graphs make stock's update."""

import pytest

from parity.checks import each_trainer, same_run
from regraft.engine import memory
from regraft.engine.scoring import buckets, headroom, replayed
from regraft.trials import Case


@pytest.fixture(autouse=True)
def free_captures(monkeypatch):
    monkeypatch.setattr(buckets, "CAPTURE_COST", 0.1)


def assert_replayed(case):
    _, run = same_run(case.but(steps=4).with_options(gradient_checkpointing=True))
    counts = run.report[headroom.TOPIC].counts
    assert counts[replayed.REPLAYS] >= 3 and counts[replayed.CAPTURES] < counts[replayed.REPLAYS]
    assert not memory.is_spending()


@each_trainer(nightly=["kto", "rloo", "dpo", "grpo"], without=["distillation"])
def test_with_lora(trainer, as_gpu):
    assert_replayed(Case(trainer, reward_levels=100))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["dpo", "sft", "grpo"])
def test_with_all_weights_and_evaluation(trainer, as_gpu):
    case = Case(trainer, lora=False, reward_levels=100, evaluate=True)
    assert_replayed(case.with_options(eval_strategy="steps", eval_steps=2))


@pytest.mark.slow
@pytest.mark.gpu
def test_on_cuda_beside_the_graphs_of_decoding(references):
    assert_replayed(Case("grpo", reward_levels=100, options={"beta": 0.04, "use_cpu": False}))
