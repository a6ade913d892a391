"""Passes that may use spare memory, without a trainer."""

import contextlib
import random

import torch

import tiny
from regraft.core import notices
from regraft.engine import memory
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import planner
from regraft.engine.scoring import headroom, scorer
from regraft.engine.scoring.batch import Batch


def start(steps_to_hold):
    """As in a run's second optimizer step."""
    memory.start_step(0, steps_to_hold)
    memory.start_step(1, steps_to_hold)


def counts():
    return notices.counts[headroom.TOPIC]


def notes():
    return " ".join(notices.notes[headroom.TOPIC])


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model.train()


def batch(seed, device="cpu", longest=12):
    """Four ragged rows, of which two share a prompt."""
    rng = random.Random(seed)
    prompts = [tiny.words(rng.randint(longest // 2, longest), 100 * seed + row) for row in range(3)]
    ends = [tiny.words(rng.randint(2, longest), 100 * seed + 10 + row) for row in range(4)]
    made = tiny.padded([*prompts, prompts[0]], ends)
    return Batch(*(table.to(device) for table in (made.input_ids, made.attention_mask, made.scored)))


def log_probs(model, rows, spends=True):
    plan = planner.plan_for(model, rows.input_ids.device)
    with memory.recoverable() if spends else contextlib.nullcontext():
        return scorer.score(model, plan, rows, Request())["log_probs"]


def gradient(model, values):
    return tiny.gradient(model, values, torch.linspace(-1, 2, len(values), device=values.device)).float()


def assert_is_own(model, rows, tolerance=2e-5):
    """The values and the gradient of a pass that spends are those of the model's own padded pass."""
    found, own = log_probs(model, rows), tiny.own_log_probs(model, rows)
    tiny.assert_near(found, own, tolerance)
    if torch.is_grad_enabled():
        tiny.assert_near(gradient(model, found), gradient(model, own), 4 * tolerance)
