"""dynamic_sampling, defer_rerolling and replay_buffer_size."""

from collections import Counter

import pytest
from datasets import Dataset
from packaging.version import Version

from features.controls.oracle import (
    FLAT,
    LOSS_TYPES,
    OTHER,
    RELEASE,
    VARIED,
    assert_update,
    error,
    expected_update,
    group_advantages,
    logged,
    logps,
    observe,
    policy,
    scripted,
    z_scores,
)
from features.guards.conversations import byte_tokenizer, needs_tools
from regraft.features.controls import prompts
from regraft.features.controls.sampling import MOST_REFILLS
from regraft.trials import Case, build, measure


def first_informative(calls):
    groups = (call[at : at + 4] for call in calls for at in range(0, len(call), 4))
    return next(group for group in groups if len({row.reward for row in group}) > 1)


@pytest.mark.parametrize("loss_type", [pytest.param("grpo", marks=pytest.mark.slow), LOSS_TYPES[-1]])
def test_dynamic_sampling_trains_on_a_fresh_group_instead(tmp_path, loss_type):
    case = scripted([FLAT, VARIED, FLAT, FLAT, OTHER], dynamic_sampling=True, loss_type=loss_type, beta=0.1)
    run, record = observe(case, tmp_path)
    start, scheduled = record.weights[0], record.calls[0]
    wanted = expected_update(case, start, first_informative(record.calls[1:]) + scheduled[4:])
    assert_update(record.update(0), wanted, unlike=expected_update(case, start, scheduled))
    tried = [number for call in record.prompts for number in call]
    assert len(set(tried[:5])) == len(tried[:5])
    assert [logged(run, name) for name in ("refilled_groups", "trainable_groups")] == [[1], [2]]
    assert run.logs[0]["reward"] == pytest.approx(sum(FLAT + VARIED) / 8)


@pytest.mark.slow
def test_a_refilled_batch_is_normalised_as_it_is_trained(tmp_path):
    case = scripted([FLAT, VARIED, OTHER], dynamic_sampling=True, decoupled_rewards=True)
    _, record = observe(case, tmp_path)
    rows = first_informative(record.calls[1:]) + record.calls[0][4:]
    wanted = expected_update(case, record.weights[0], rows, z_scores(group_advantages(rows)))
    assert error(record.update(0), wanted) < 1e-3


def test_dynamic_sampling_gives_up(tmp_path):
    run, record = observe(scripted([FLAT] * 4, dynamic_sampling=True), tmp_path)
    assert len(record.calls) == 1 + MOST_REFILLS
    assert logged(run, "trainable_groups") == [0]


def test_fresh_prompts_continue_where_they_stopped_also_from_a_stream():
    table = Dataset.from_dict({"prompt": list("abcde")})
    for dataset in (table, table.to_iterable_dataset()):
        tried, fresh = [{"prompt": "a"}], prompts.FreshPrompts(dataset, seed=0)
        assert sorted(example["prompt"] for example in fresh.draw(4, tried)) == list("bcde")
        resumed = prompts.FreshPrompts(dataset, seed=0, drawn=fresh.drawn)
        assert resumed.draw(3, tried) == fresh.draw(3, tried)


def test_a_deferred_prompt_returns_twice_and_no_other_is_lost(tmp_path):
    case = scripted([FLAT, *[VARIED] * 23], steps=12, defer_rerolling=True)
    run, record = observe(case, tmp_path)
    assert record.prompts[:7] == [[0, 1], [2, 3], [4, 0], [5, 6], [7, 8], [9, 10], [11, 0]]
    assert Counter(n for call in record.prompts for n in call) == {0: 3} | dict.fromkeys(range(1, 22), 1)
    assert logged(run, "rerolled_prompts") == [0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert error(record.update(2), expected_update(case, record.weights[2], record.calls[2])) < 1e-3


def test_deferred_queues_are_bounded(monkeypatch):
    monkeypatch.setattr(prompts, "MOST_WAITING", 3)
    deferred = prompts.DeferredPrompts()
    for now in range(50):
        for example, returns in deferred.schedule([{"prompt": (now, 0)}, {"prompt": (now, 1)}], now):
            deferred.defer(example, returns, now)
    assert (len(deferred.returning), len(deferred.postponed)) == (3, 3)


def test_a_replayed_group_is_corrected_by_its_behaviour_logps(tmp_path):
    case = scripted([VARIED, FLAT, FLAT, OTHER], steps=2, replay_buffer_size=8, beta=0.1)
    run, record = observe(case, tmp_path)
    assert logged(run, "replayed_rows") == [0, 4]
    assert error(record.update(0), expected_update(case, record.weights[0], record.calls[0])) < 1e-3

    replayed, fresh, behaviour = record.calls[0][:4], record.calls[1][4:], policy(case, record.weights[0])
    old = [logps(behaviour, row) for row in replayed] + [None] * 4
    wanted = expected_update(case, record.weights[1], replayed + fresh, old=old)
    assert_update(record.update(1), wanted, unlike=expected_update(case, record.weights[1], replayed + fresh))


@pytest.mark.slow
def test_the_buffer_keeps_the_newest_groups_and_replays_each_once_a_step(tmp_path):
    case = scripted([VARIED, OTHER, FLAT, FLAT], steps=2, replay_buffer_size=1, skip_zero_advantage=True)
    run, record = observe(case, tmp_path)
    newest, behaviour = record.calls[0][4:], policy(case, record.weights[0])
    wanted = expected_update(case, record.weights[1], newest, old=[logps(behaviour, row) for row in newest])
    assert error(record.update(1), wanted) < 1e-3
    assert logged(run, "replayed_rows") == [0, 4]


def test_a_group_that_is_all_truncated_is_not_stored(tmp_path):
    case = scripted(
        [VARIED, OTHER, FLAT, FLAT], steps=2, replay_buffer_size=4, mask_truncated_completions=True
    )
    never_ends = case.with_options(top_k=1, max_completion_length=1)
    run, record = observe(never_ends, tmp_path)
    ended = sum(record.calls[0][at].completion == [1] for at in (0, 4))
    assert ended < 2
    assert logged(run, "replayed_rows") == [0, 4 * ended]


@needs_tools
@pytest.mark.skipif(Version("0.29") > RELEASE, reason="environments came with TRL 0.29.0")
def test_a_refill_of_one_group_has_environments_for_it(tmp_path):
    class Room:
        def reset(self, **_):
            return "Here."

        def knock(self):
            """Knock."""

    rows = [{"prompt": [{"role": "user", "content": f"Go {n}."}], "level": min(n, 1)} for n in range(6)]
    case = Case("grpo", vocabulary=260, layers=1, generations=2, accumulation=2, steps=1, rows=rows)
    case = case.but(
        completion=(1, 2),
        rewards=[lambda level, **_: [value * (index % 2) for index, value in enumerate(level)]],
        options={"dynamic_sampling": True, "shuffle_dataset": False},
        arguments={"processing_class": byte_tokenizer(), "environment_factory": Room},
    )
    run = measure(build(case, tmp_path, patched=True))
    assert [logged(run, name) for name in ("refilled_groups", "trainable_groups")] == [[1], [4]]
