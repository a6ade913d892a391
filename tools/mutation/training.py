"""Train on a copy of TRL. Each call is a fork, which imports that copy and nothing else afresh."""

import contextlib
import importlib
import io
import logging
import multiprocessing
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from regraft.trainers import TRAINERS
from regraft.trials import Case, differences, train

_TIME_LIMIT = 300  # seconds; an edit can make a loop endless

Line = tuple[str, int]  # a path such as trl/trainer/utils.py, and a number
Outcome = tuple[Literal["same", "differs", "void"], str]  # void: stock itself no longer trains


@dataclass
class Coverage:
    trainers: dict[Line, set[str]] = field(default_factory=lambda: defaultdict(set))  # that ran each line
    in_loss: set[Line] = field(default_factory=set)  # ran while `compute_loss` did


def preload() -> None:
    """Load all that TRL needs, so that a fork has only TRL itself to import."""
    importlib.import_module("peft")
    importlib.import_module("transformers.models.qwen2.modeling_qwen2")
    for spec in TRAINERS.values():
        importlib.import_module(spec.target.rpartition(".")[0])
    for name in [name for name in sys.modules if name.partition(".")[0] == "trl"]:
        del sys.modules[name]


def coverage(root: Path, trainers: list[str]) -> Coverage:
    return _forked(_coverage, root, trainers)


def outcome(root: Path, trainers: list[str]) -> Outcome:
    try:
        return _forked(_outcome, root, trainers)
    except multiprocessing.TimeoutError:
        return "differs", f"no end after {_TIME_LIMIT} s, so nothing is known"


def _forked(work: Callable[[Path, list[str]], Any], root: Path, trainers: list[str]) -> Any:
    with multiprocessing.get_context("fork").Pool(1, _use, (root,)) as pool:
        return pool.apply_async(work, (root, trainers)).get(_TIME_LIMIT)


def _use(root: Path) -> None:
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode, sys.stdout, sys.stderr = True, io.StringIO(), io.StringIO()
    warnings.simplefilter("ignore")
    logging.disable()


def _case(trainer: str) -> Case:
    """With a reference, a temperature and several micro-batches, so that most wrong values show."""
    case = Case(trainer, evaluate=True)
    return case.with_options(beta=0.1, temperature=0.8) if case.spec.samples else case


def _outcome(root: Path, trainers: list[str]) -> Outcome:
    """An edit that breaks one stock trainer can still change another's patched run."""
    outcomes = [_compared(root, _case(trainer)) for trainer in trainers]
    return min(outcomes, key=lambda found: ("differs", "same", "void").index(found[0]), default=("same", ""))


def _compared(root: Path, case: Case) -> Outcome:
    try:
        stock = train(case, patched=False)
    except Exception as error:
        return "void", repr(error)
    try:
        patched = train(case, patched=True)
    except Exception as error:
        return "differs", f"{case.trainer} raises {error!r}"
    assert Path(sys.modules["trl"].__file__ or "").is_relative_to(root)
    if found := differences(stock, patched):
        unsteady = differences(stock, train(case, patched=False))
        return ("void", unsteady[0]) if unsteady else ("differs", f"{case.trainer}: {found[0]}")
    return "same", ""


def _coverage(root: Path, trainers: list[str]) -> Coverage:
    found = Coverage()
    for trainer in trainers:
        importlib.import_module(TRAINERS[trainer].target.rpartition(".")[0])
        with _tracing(root, trainer, found):
            train(_case(trainer), patched=False)
    return found


@contextlib.contextmanager
def _tracing(root: Path, trainer: str, found: Coverage) -> Any:
    prefix, losses = f"{root}/", list[FrameType]()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if not code.co_filename.startswith(prefix) or code.co_name == "<module>":
            return None
        if event == "line":
            line = (code.co_filename.removeprefix(prefix), frame.f_lineno)
            found.trainers[line].add(trainer)
            found.in_loss.update([line] if losses else [])
        elif code.co_name == "compute_loss" and event == "call":
            losses.append(frame)
        elif code.co_name == "compute_loss" and event == "return":
            losses.pop()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
