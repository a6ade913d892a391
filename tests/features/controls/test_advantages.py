"""decoupled_rewards, advantage_clip and skip_zero_advantage."""

import math

import pytest
import torch
from packaging.version import Version

from features.controls.oracle import (
    FLAT,
    LOSS_TYPES,
    OTHER,
    RELEASE,
    VARIED,
    always_sample,
    assert_update,
    error,
    expected_update,
    group_advantages,
    logged,
    observe,
    prepare,
    scripted,
    z_scores,
)
from regraft.features.controls import advantages
from regraft.trials import measure

NAN = math.nan


def each_loss_type(quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in LOSS_TYPES]


def second_reward(tables):
    def style(number, **_):
        return [tables[prompt][index % 4] for index, prompt in enumerate(number)]

    return style


def test_decoupled_rewards_are_normalised_one_by_one(tmp_path):
    style = [[100.0, 0.0, 50.0, 0.0], [5.0, None, 900.0, 0.0]]
    case = scripted([VARIED, OTHER], decoupled_rewards=True, reward_weights=[1.0, 0.5])
    case = case.but(rewards=[second_reward(style)])
    _, record = observe(case, tmp_path)

    first = [a + 0.5 * b for a, b in zip(z_scores(VARIED), z_scores(style[0]), strict=True)]
    wanted = z_scores(first + z_scores(OTHER))  # the second group's style reward has a gap, and is left out
    summed = [a + 0.5 * (b or 0) for a, b in zip(VARIED + OTHER, style[0] + style[1], strict=True)]
    start, rows = record.weights[0], record.calls[0]
    stock = expected_update(case, start, rows, z_scores(summed[:4]) + z_scores(summed[4:]))
    assert_update(record.update(0), expected_update(case, start, rows, wanted), unlike=stock)


@pytest.mark.parametrize(
    ("columns", "weights", "wanted"),
    [
        ([FLAT, [3.0, NAN, 1.0, 0.0]], [1, 2], z_scores([7.0, 1.0, 3.0, 1.0])),
        ([[1.0, NAN, 3.0, NAN], [NAN, 5.0, NAN, 0.0]], [1, 1], z_scores([1.0, 5.0, 3.0, 0.0])),
        ([[1.0, NAN, 3.0, 5.0]], [1], [-1.0, NAN, 0.0, 1.0]),
        ([VARIED, [3.0, NAN, 1.0, 0.0]], [0, 1], z_scores([3.0, 0.0, 1.0, 0.0])),
        ([[0.1] * 4, [0.7] * 4], [1, 3], [0.0] * 4),
        ([[0.1, 0.9, 0.1, 0.9], [0.9, 0.1, 0.9, 0.1]], [1, 1], [0.0] * 4),
    ],
    ids=["shared is flat", "none shared", "unscored row", "weightless", "all flat", "cancelling"],
)
def test_decoupled_rewards_fall_back_to_the_sum(columns, weights, wanted):
    signal = advantages.decoupled_signal(torch.tensor(columns).T[None], torch.tensor(weights))
    assert signal[0].tolist() == pytest.approx(wanted, abs=1e-4, nan_ok=True)
    assert advantages.is_uniform(signal).item() == (wanted == [0.0] * 4)


def test_small_rewards_differ_and_rounding_does_not():
    sums = torch.tensor([0.1, 0.7]) + torch.tensor([0.6, 0.0])
    groups = torch.stack([torch.tensor([0.0, 1e-9]), sums, torch.tensor([NAN, 1.0]), torch.full([2], NAN)])
    assert sums[0] != sums[1]
    assert advantages.is_uniform(groups).tolist() == [False, True, True, True]


@pytest.mark.parametrize("decoupled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_advantage_clip_clamps_the_final_advantages(tmp_path, decoupled):
    case = scripted([VARIED, OTHER], advantage_clip=0.75, decoupled_rewards=decoupled)
    _, record = observe(case, tmp_path)
    start, rows = record.weights[0], record.calls[0]
    free = z_scores(group_advantages(rows)) if decoupled else group_advantages(rows)
    wanted = expected_update(case, start, rows, [max(-0.75, min(0.75, value)) for value in free])
    assert_update(record.update(0), wanted, unlike=expected_update(case, start, rows, free))


@pytest.mark.parametrize("loss_type", each_loss_type(quick={"grpo", LOSS_TYPES[-1]}))
def test_a_skipped_group_leaves_the_kl_term_and_the_denominator(tmp_path, loss_type):
    case = scripted([FLAT, VARIED], skip_zero_advantage=True, beta=0.5, loss_type=loss_type)
    if loss_type == "bnpo":  # stock's own result depends on how rows fall into micro-batches
        case = case.but(batch=8, accumulation=1)
    run, record = observe(case, tmp_path)
    start, rows = record.weights[0], record.calls[0]
    assert_update(
        record.update(0), expected_update(case, start, rows[4:]), expected_update(case, start, rows)
    )
    assert (logged(run, "uniform_groups"), logged(run, "trainable_groups")) == ([1], [1])
    assert logged(run, "distinct_rewards") == [(1 + 3) / 2]


@pytest.mark.slow
def test_bnpo_does_not_count_a_micro_batch_of_skipped_rows(tmp_path):
    case = scripted([FLAT, VARIED], skip_zero_advantage=True, loss_type="bnpo").but(batch=1, accumulation=8)
    _, record = observe(case, tmp_path)
    row_means = case.with_options(loss_type="grpo")  # what bnpo is, with one row in each micro-batch
    assert error(record.update(0), expected_update(row_means, record.weights[0], record.calls[0][4:])) < 1e-3


@pytest.mark.parametrize("loss_type", each_loss_type(quick={LOSS_TYPES[-1]}))
def test_skipping_changes_nothing_while_no_group_is_uniform(tmp_path, loss_type):
    case = scripted([OTHER, VARIED], beta=0.5, loss_type=loss_type, mask_truncated_completions=True)
    case = case.but(completion=(1, 4))
    stock, record = observe(case, tmp_path, patched=False)
    assert {row.completion[-1] == 1 for row in record.calls[0]} == {True, False}
    skipping, _ = observe(case.with_options(skip_zero_advantage=True), tmp_path)
    assert error(skipping.update, stock.update) < 1e-3


def test_a_step_of_only_uniform_groups_changes_nothing_and_logs_finite_values(tmp_path):
    case = scripted([FLAT, FLAT], skip_zero_advantage=True, beta=0.5, loss_type=LOSS_TYPES[-1])
    run, _ = observe(case, tmp_path)
    assert not run.update.any()
    assert all(math.isfinite(value) for value in run.logs[0].values() if value is not None)
    assert logged(run, "trainable_groups") == [0]


@pytest.mark.slow
def test_truncated_completions_stay_masked_beside_skipped_groups(tmp_path):
    case = scripted([FLAT, VARIED], skip_zero_advantage=True, mask_truncated_completions=True)
    case = case.but(completion=(1, 4))
    _, record = observe(case, tmp_path)
    start, kept = record.weights[0], record.calls[0][4:]
    ended = [float(row.completion[-1] == 1) for row in kept]
    wanted = expected_update(case, start, kept, factors=ended)
    assert_update(record.update(0), wanted, unlike=expected_update(case, start, kept))


@pytest.mark.parametrize("control", ["skip_zero_advantage", "dynamic_sampling"])
def test_skipped_and_padded_tokens_cannot_overflow_the_loss(tmp_path, monkeypatch, control):
    monkeypatch.setenv("REGRAFT_DISABLE", "grpo")  # stock scoring gives masked tokens real log-probs
    first = FLAT if control == "skip_zero_advantage" else OTHER
    case = scripted([first, VARIED], beta=0.5, temperature=1e-3, num_iterations=2, **{control: True})
    run, _ = prepare(case.but(lora_options={"init_lora_weights": True}), tmp_path)
    always_sample(run.trainer, [[*range(10 * index + 10, 11 * index + 13), 1] for index in range(8)])
    assert measure(run).update.isfinite().all()


@pytest.mark.skipif(Version("1.0") > RELEASE, reason="these loss types came later")
@pytest.mark.parametrize("loss_type", ["sapo", "cispo", "vespo", "luspo"])
@pytest.mark.slow
def test_skipping_a_group_is_stocks_run_without_it(tmp_path, loss_type):
    level = "sequence" if loss_type == "luspo" else "token"
    case = scripted([VARIED, FLAT], beta=0.5, loss_type=loss_type, importance_sampling_level=level)
    completions = [[10 + index, 30 + index, 1] for index in range(8)]
    updates = []
    for variant, patched in (
        (case.with_options(skip_zero_advantage=True), True),
        (case.but(rows=case.rows[:1], batch=2), False),
    ):
        run, _ = prepare(variant, tmp_path, patched)
        always_sample(run.trainer, completions)
        updates.append(measure(run).update)
    assert error(*updates) < 1e-3
