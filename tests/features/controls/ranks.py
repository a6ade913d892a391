"""For `ranks.py`: the controls on two ranks, with a group that straddles them."""

import os
import threading

import torch.distributed as dist
from accelerate.utils import wait_for_everyone

from features.controls.oracle import (
    EVERYTHING,
    FLAT,
    LOSS_TYPES,
    OTHER,
    VARIED,
    Row,
    error,
    expected_update,
    group_advantages,
    logged,
    logps,
    policy,
    prepare,
    scripted,
    z_scores,
)
from regraft.trials import measure
from regraft.trials.models import model_folder

FOLDER = None  # of the present job


def on_two_ranks(case, name, **train_arguments):
    """Three groups a step: six rows on each rank. The record has both ranks' rows."""
    run, record = prepare(case.but(batch=3), FOLDER / name)
    record.rank = int(os.environ["RANK"])
    measure(run, **train_arguments)
    assert type(run.trainer.model_wrapped).__name__ == "DistributedDataParallel"
    both = [None, None]
    dist.all_gather_object(both, [[tuple(vars(row).values()) for row in call] for call in record.calls])
    record.calls = [[Row(*row) for row in one + other] for one, other in zip(*both, strict=True)]
    return run, record


def advantages_and_skipping():
    for loss_type in ("grpo", LOSS_TYPES[-1]):
        controls = {"decoupled_rewards": True, "advantage_clip": 1.2, "skip_zero_advantage": True}
        case = scripted([FLAT, VARIED, OTHER], beta=0.5, loss_type=loss_type, **controls)
        _, record = on_two_ranks(case, "skip")
        clipped = [max(-1.2, min(1.2, z)) for z in z_scores(group_advantages(record.calls[0]))]
        assert (
            error(
                record.update(0), expected_update(case, record.weights[0], record.calls[0][4:], clipped[4:])
            )
            < 1e-3
        )


def refilling():
    case = scripted([VARIED, FLAT, VARIED, OTHER, OTHER], dynamic_sampling=True)
    _, record = on_two_ranks(case, "refill")
    rows = record.calls[0][:4] + record.calls[1][:4] + record.calls[0][8:]
    assert error(record.update(0), expected_update(case, record.weights[0], rows)) < 1e-3


def replaying():
    case = scripted([FLAT, VARIED, FLAT, OTHER, OTHER, FLAT], steps=2, replay_buffer_size=4)
    _, record = on_two_ranks(case, "replay")
    replayed, behaviour = record.calls[0][4:8], policy(case, record.weights[0])
    old = [None] * 8 + [logps(behaviour, row) for row in replayed]
    wanted = expected_update(case, record.weights[1], record.calls[1][:8] + replayed, old=old)
    assert error(record.update(1), wanted) < 1e-3


def prefetching_and_resuming():
    controls = {"async_grpo_prefetch": True, "defer_rerolling": True, "ref_model_ema_alpha": 1.0}
    case = scripted(
        [FLAT, *[VARIED] * 11], steps=4, beta=0.5, save_strategy="steps", save_steps=2, **controls
    )
    run, record = on_two_ranks(case, "whole")
    assert logged(run, "stale_steps") == [0, 1, 1, 1]
    assert record.prompts == [[0, 1, 2], [3, 4, 5], [6, 7, 0], [8, 9, 10]]
    weights, rows, behaviour = record.weights[2], record.calls[2], policy(case, record.weights[1])
    wanted = expected_update(
        case, weights, rows, old=[logps(behaviour, row) for row in rows], reference=weights
    )
    assert error(record.update(2), wanted) < 1e-3
    _, resumed = on_two_ranks(case, "resumed", resume_from_checkpoint=str(FOLDER / "whole" / "checkpoint-2"))
    assert error(resumed.update(1), record.update(3)) < 1e-3


def waiting_in_the_background():
    """As TRL does when it syncs an adapter to vLLM. The default group is the gradients' meanwhile."""
    barrier, waits = dist.barrier, []

    def only_in_the_foreground(*arguments, **options):
        assert threading.current_thread() is threading.main_thread()
        return barrier(*arguments, **options)

    def judge(prompts, **_):
        waits.append(wait_for_everyone() or threading.current_thread().name)
        return [0.0] * len(prompts)

    dist.barrier = only_in_the_foreground
    on_two_ranks(scripted([VARIED] * 6, steps=2, async_grpo_prefetch=True).but(rewards=[judge]), "waiting")
    dist.barrier = barrier
    assert waits == ["MainThread", "regraft-prefetch"]


def everything_in_float16():
    tables = [FLAT, VARIED, *[FLAT] * 6, OTHER, *[FLAT] * 3]
    checked = {"eval_strategy": "steps", "eval_steps": 2, "gradient_checkpointing": True}
    case = scripted(tables, steps=6, beta=0.5, grpo_fp16=True, **EVERYTHING, **checked).but(evaluate=True)
    run, _ = on_two_ranks(case.with_options(per_device_eval_batch_size=4), "everything")
    both = [None, None]
    dist.all_gather_object(both, run.update)
    assert both[0].equal(both[1]) and both[0].isfinite().all() and both[0].any()
    assert logged(run, "stale_steps")[:6] == [0, 1, 1, 1, 1, 1]


def failing_in_one_background():
    def judge(prompts, **_):
        if dist.get_rank() == 1 and threading.current_thread() is not threading.main_thread():
            raise KeyError("no answer")
        return [0.0] * len(prompts)

    on_two_ranks(scripted([VARIED] * 9, steps=3, async_grpo_prefetch=True).but(rewards=[judge]), "failing")


def save_models(_):
    """Once the ranks have met, only the first one saves a model."""
    model_folder(scripted([FLAT]))


def run_job(check, folder):
    global FOLDER
    FOLDER = folder
    globals()[check]()
    return f"rank {dist.get_rank()} of {dist.get_world_size()} agrees"
