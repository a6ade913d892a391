"""Trace a stock run on a copy of TRL, to learn which lines are worth editing."""

import contextlib
import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from regraft.trainers import TRAINERS
from regraft.trials import train
from tools import forks

Line = tuple[str, int]  # a path such as trl/trainer/utils.py, and a number
_STEP = ("compute_loss", "_prepare_inputs")


@dataclass
class Coverage:
    """Of one trainer."""

    lines: set[Line] = field(default_factory=set)
    in_loss: set[Line] = field(default_factory=set)  # ran while `compute_loss` did
    in_step: set[Line] = field(default_factory=set)  # or while `_prepare_inputs` did
    # After each line of a step, the variables that held several floating-point values.
    tensors: dict[Line, set[str]] = field(default_factory=lambda: defaultdict(set))


def coverage(root: Path, trainers: list[str]) -> dict[str, Coverage]:
    return forks.forked(root, _coverage, root, trainers)


def _coverage(root: Path, trainers: list[str]) -> dict[str, Coverage]:
    found = {trainer: Coverage() for trainer in trainers}
    for trainer in trainers:
        importlib.import_module(TRAINERS[trainer].target.rpartition(".")[0])
        with _tracing(root, found[trainer]):
            train(forks.users_case(trainer, seed=0).but(steps=1), patched=False)
    return found


@contextlib.contextmanager
def _tracing(root: Path, found: Coverage) -> Iterator[None]:
    prefix, entered, last = f"{root}/", list[str](), dict[FrameType, Line]()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if not code.co_filename.startswith(prefix) or not code.co_flags & inspect.CO_NEWLOCALS:  # an import
            return None
        if before := last.pop(frame, None):
            found.tensors[before].update(name for name, value in frame.f_locals.items() if _is_floats(value))
        if event == "line":
            line = (code.co_filename.removeprefix(prefix), frame.f_lineno)
            found.lines.add(line)
            found.in_loss.update([line] if "compute_loss" in entered else [])
            if entered:
                found.in_step.add(line)
                last[frame] = line
        elif code.co_name in _STEP and event == "call":
            entered.append(code.co_name)
        elif code.co_name in _STEP and event == "return":
            entered.pop()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def _is_floats(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 1
