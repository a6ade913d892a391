"""RLOO takes each of GRPO's optimizations."""

import pytest
from transformers import TrainerCallback

import regraft
from parity.checks import TRAINERS, same_run
from regraft.trials import Case, build, train

pytestmark = pytest.mark.skipif("rloo" not in TRAINERS, reason="RLOO is stock on this release")


def test_small_micro_batches_are_regrouped_and_share_their_passes():
    _, patched = same_run(Case("rloo", prompt=(30, 40), completion=(1, 6), batch=2, accumulation=4))
    assert patched.report["rloo-regroup"].counts["regrouped"] == 2
    assert patched.report["rloo"].counts["passes shared by micro-batches"] > 0
    assert patched.report["rloo-rollouts"].counts["packed"] == 2


def test_a_group_with_equal_rewards_has_no_backward_pass():
    def first_group_alike(completions, **_):
        return [1.0] * 4 + [float(index) for index in range(len(completions) - 4)]

    case = Case("rloo", rewards=[first_group_alike], batch=8, accumulation=1, steps=1)
    _, patched = same_run(case)
    assert patched.report["rloo"].counts["rows without a backward pass"] == 4


def test_off_policy_the_clip_ratios_are_those_of_trls_micro_batches():
    options = {"num_iterations": 2, "learning_rate": 0.2, "epsilon": 0.02}
    stock, patched = same_run(Case("rloo", options=options))
    assert stock.logs[1]["clip_ratio/region_mean"] > 0 and patched.report["rloo-regroup"].counts
    for name in (name for name in stock.logs[1] if name.startswith(("clip_ratio", "entropy"))):
        assert patched.logs[1][name] == pytest.approx(stock.logs[1][name], abs=1e-5)


def test_in_half_precision_only_a_step_off_policy_is_clipped():
    options = {"num_iterations": 2, "learning_rate": 0.2, "epsilon": 1e-4}
    run = train(Case("rloo", dtype="bfloat16", completion=(1, 24), options=options), patched=True)
    on_policy, off_policy = (entry["clip_ratio/region_mean"] for entry in run.logs)
    assert on_policy == 0 < off_policy and run.report["rloo"].counts["exact ratios"]


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("way", ["evaluate", "predict", "from a callback"])
def test_evaluation_is_not_taken_for_a_loop_of_the_users(tmp_path, way):
    trainer = build(Case("rloo", dtype="bfloat16", evaluate=True, steps=1), tmp_path, patched=True).trainer

    class Evaluating(TrainerCallback):
        def on_train_end(self, *_, **__):
            trainer.evaluate()

    if way == "from a callback":
        trainer.add_callback(Evaluating)
        trainer.train()
    else:
        getattr(trainer, way)(trainer.eval_dataset)
    report = regraft.report()["rloo"]
    assert not [note for note in report.notes if "because of" in note]
    assert report.counts["exact ratios"] == report.counts["packed"] // 2 > 0


def test_a_loop_of_the_users_is_one_in_evaluation_mode_too(tmp_path):
    trainer = build(Case("rloo", dtype="bfloat16"), tmp_path, patched=True).trainer
    trainer.model.eval()
    trainer.compute_loss(trainer.model, trainer._prepare_inputs([trainer.train_dataset[0]] * 4))
    report = regraft.report()["rloo"]
    assert any("runs the steps itself" in note for note in report.notes)
    assert "exact ratios" not in report.counts
