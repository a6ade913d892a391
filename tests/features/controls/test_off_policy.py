"""tis_threshold, off_policy_mask_threshold and ref_model_ema_alpha."""

from itertools import compress

import pytest
import torch
from packaging.version import Version

import regraft
from features.controls.oracle import (
    FLAT,
    OTHER,
    RELEASE,
    TOKENIZER,
    VARIED,
    assert_update,
    error,
    expected_update,
    group_advantages,
    logps,
    observe,
    policy,
    prepare,
    scripted,
    z_scores,
)
from regraft.features.controls.reference import MovingAverage


def test_tis_truncates_the_ratio_to_an_older_policy(tmp_path):
    case = scripted([VARIED, FLAT, FLAT, OTHER], steps=2, replay_buffer_size=1, tis_threshold=1.01, beta=0.1)
    case = case.with_options(learning_rate=0.1)  # so that the policies differ enough
    _, record = observe(case, tmp_path)
    then, now = (policy(case, weights) for weights in record.weights[:2])
    rows = record.calls[0][:4] + record.calls[1][4:]
    ratios = [(logps(now, row) - logps(then, row)).detach().exp() for row in rows[:4]] + [torch.ones(1)] * 4
    wanted = expected_update(case, record.weights[1], rows, factors=[r.clamp(max=1.01) for r in ratios])
    assert_update(
        record.update(1), wanted, unlike=expected_update(case, record.weights[1], rows, factors=ratios)
    )


@pytest.mark.skipif(Version("0.29.1") > RELEASE, reason="rollout_func needs vLLM on this release")
def test_tis_truncates_the_ratio_to_a_custom_sampler(tmp_path):
    claimed = [-9.0, -2.0, -5.0]

    def rollout(prompts, trainer):
        completions = [[10 + index, 20 + index, 1] for index in range(len(prompts))]
        ids = TOKENIZER(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": [claimed] * len(prompts)}

    case = scripted([VARIED, OTHER], tis_threshold=2.0).but(arguments={"rollout_func": rollout})
    _, record = observe(case, tmp_path)
    start, rows = record.weights[0], record.calls[0]
    ratios = [(logps(policy(case, start), row).detach() - torch.tensor(claimed)).exp() for row in rows]
    wanted = expected_update(case, start, rows, factors=[ratio.clamp(max=2) for ratio in ratios])
    assert_update(record.update(0), wanted, unlike=expected_update(case, start, rows, factors=ratios))


def test_tis_is_refused_when_the_trainer_is_the_sampler(tmp_path):
    with pytest.raises(ValueError, match="tis_threshold needs a sampler that differs"):
        observe(scripted([VARIED, OTHER], tis_threshold=2.0), tmp_path)


def test_the_off_policy_mask_drops_drifted_rows_with_a_negative_advantage(tmp_path):
    case = scripted([VARIED, OTHER], steps=2, num_iterations=2, off_policy_mask_threshold=0.01, beta=0.1)
    case = case.with_options(learning_rate=0.1)
    _, record = observe(case, tmp_path)
    (rows,), (then, now) = record.calls, (policy(case, weights) for weights in record.weights[:2])
    old = [logps(then, row) for row in rows]
    drifts = [(before - logps(now, row)).mean().item() for before, row in zip(old, rows, strict=True)]
    kept = [float(a >= 0 or drift <= 0.01) for a, drift in zip(group_advantages(rows), drifts, strict=True)]
    wanted = expected_update(case, record.weights[1], rows, old=old, factors=kept)
    assert_update(record.update(1), wanted, unlike=expected_update(case, record.weights[1], rows, old=old))


def averaged(history, alpha):
    average = history[0]
    for weights in history[1:]:
        average = {name: alpha * weights[name] + (1 - alpha) * average[name] for name in average}
    return average


@pytest.mark.parametrize("lora", [True, False])
def test_the_reference_follows_the_policy(tmp_path, lora):
    case = scripted([VARIED, OTHER] * 3, steps=3, ref_model_ema_alpha=0.25, beta=2.0).but(lora=lora)
    _, record = observe(case, tmp_path)
    weights, rows = record.weights[2], record.calls[2]
    wanted, other_side = (
        expected_update(case, weights, rows, reference=averaged(record.weights[:3], alpha))
        for alpha in (0.25, 0.75)
    )
    assert_update(record.update(2), wanted, unlike=other_side)


@pytest.mark.slow
def test_replayed_rows_meet_the_present_reference(tmp_path):
    case = scripted(
        [VARIED, OTHER, FLAT, FLAT], steps=2, replay_buffer_size=2, ref_model_ema_alpha=0.5, beta=2.0
    )
    _, record = observe(case, tmp_path)
    rows, behaviour = record.calls[0], policy(case, record.weights[0])
    old, reference = [logps(behaviour, row) for row in rows], averaged(record.weights[:2], 0.5)
    assert (
        error(record.update(1), expected_update(case, record.weights[1], rows, old=old, reference=reference))
        < 1e-3
    )


def test_scoring_rows_again_is_not_taken_for_the_users_code(tmp_path):
    run, _ = observe(scripted([VARIED] * 4, steps=2, async_grpo_prefetch=True, tis_threshold=2.0), tmp_path)
    assert [note for note in run.report["grpo"].notes if "because of" in note] == []
    assert run.report["grpo"].counts.keys() & {"packed", "rows", "stock"} == {"packed"}


def test_a_small_alpha_moves_a_bfloat16_reference():
    trained, reference = (torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16) for _ in range(2))
    torch.nn.init.constant_(trained.weight, 2.0)
    torch.nn.init.constant_(reference.weight, 1.0)
    average = MovingAverage(trained, reference, alpha=0.001)
    for _ in range(1000):
        average.step()
    assert reference.weight.item() == pytest.approx(2 - 0.999**1000, abs=0.01)


def test_a_reference_without_a_trained_weight_is_refused():
    with pytest.raises(ValueError, match="ref_model_ema_alpha cannot average weight"):
        MovingAverage(torch.nn.Embedding(3, 1), torch.nn.Embedding(2, 1), alpha=0.5)


@pytest.mark.parametrize("iterations", [1, 2])
def test_an_off_policy_mask_that_cannot_act_is_announced(tmp_path, iterations):
    prepare(scripted([VARIED, OTHER], off_policy_mask_threshold=0.1, num_iterations=iterations), tmp_path)
    assert ("will mask nothing" in str(regraft.report()["controls"])) == (iterations == 1)


def test_the_controls_act_together(tmp_path):
    case = scripted(
        [VARIED, FLAT, FLAT, FLAT],
        steps=2,
        beta=0.5,
        learning_rate=0.1,
        decoupled_rewards=True,
        advantage_clip=1.5,
        skip_zero_advantage=True,
        replay_buffer_size=1,
        tis_threshold=1.01,
        ref_model_ema_alpha=0.25,
        async_grpo_prefetch=True,
        mask_truncated_completions=True,
    ).but(completion=(1, 6))
    _, record = observe(case, tmp_path)
    rows, (then, now) = record.calls[0][:4], (policy(case, weights) for weights in record.weights[:2])
    advantages = [max(-1.5, min(1.5, z)) for z in z_scores(group_advantages(rows) + [0.0] * 4)[:4]]
    ended = [row.completion[-1] == 1 for row in rows]
    ratios = [(logps(now, row) - logps(then, row)).detach().exp().clamp(max=1.01) for row in rows]
    wanted = expected_update(
        case,
        record.weights[1],
        [*compress(rows, ended)],
        [*compress(advantages, ended)],
        reference=averaged(record.weights[:2], 0.25),
        factors=[*compress(ratios, ended)],
    )
    assert error(record.update(1), wanted * sum(ended) / 4) < 1e-3  # a truncated row still counts, as in TRL
