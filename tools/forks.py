"""Train on a copy of TRL, stock against patched. Each call is a fork, which imports only that copy afresh."""

import contextlib
import gc
import importlib
import io
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import torch

import regraft
from regraft.features.release_trial import child, store
from regraft.features.release_trial import settings as run_settings
from regraft.trials import Case, Run, differences, release, train
from regraft.upstream import releases

TIME_LIMIT = 600  # seconds; an edit can make a loop endless
_VARIABLES = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

Value = TypeVar("Value")


@dataclass(frozen=True)
class Outcome:
    run: Literal[
        "same", "differs", "void"
    ]  # void: stock itself does not train in float32, or not twice alike
    why: str = ""
    tier: str = ""  # the slowest that any batch took: "packed", "rows", "full logits" or "stock"
    had_trial: bool = False
    off: tuple[str, ...] = ()  # the optimizations that the release trial turned off, each with its reason


def forked(root: Path, work: Callable[..., Value], *arguments: object) -> Value:
    """Call `work` where TRL is the copy in `root`. Raises multiprocessing.TimeoutError."""
    assert "trl" not in sys.modules, "the fork would not import the copy"
    os.environ.update(_VARIABLES)
    torch.set_num_threads(1)  # a fork does not inherit the threads of a pool
    _preload(["peft", "transformers.trainer"])
    with tempfile.TemporaryDirectory() as cache, multiprocessing.get_context("fork").Pool(1) as pool:
        value, imported = pool.apply_async(_call, (root, cache, work, arguments)).get(TIME_LIMIT)
    _preload(imported)
    return value


def _preload(modules: list[str]) -> None:
    """So that no later fork has to import them."""
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            if name not in sys.modules and name.partition(".")[0] not in ("trl", "regraft"):
                with contextlib.suppress(ImportError):  # a module that another one makes as it runs
                    importlib.import_module(name)
    gc.freeze()  # or each fork's collector would walk, and so copy, all of them


def _call(
    root: Path, cache: str, work: Callable[..., Value], arguments: tuple[object, ...]
) -> tuple[Value, list[str]]:
    sys.path.insert(0, str(root))
    os.environ["REGRAFT_CACHE_DIR"] = cache  # no verdict is found there, and none is left for the user
    sys.dont_write_bytecode, sys.stdout, sys.stderr = True, io.StringIO(), io.StringIO()
    warnings.simplefilter("ignore")
    logging.disable()
    value = work(*arguments)
    assert "trl" not in sys.modules or Path(sys.modules["trl"].__file__ or "").is_relative_to(root)
    return value, list(sys.modules)


def users_case(trainer: str, seed: int) -> Case:
    """A run with another model, other data and other batches than the release trial's.

    It has a reference, a temperature and several micro-batches, so that most wrong values show.
    """
    batch, accumulation = ((4, 2), (4, 3), (8, 2))[seed % 3]
    case = Case(trainer, "llama", lora=seed % 4 != 3, completion=(1, 16), seed=10 + seed, evaluate=True)
    case = case.but(batch=batch, accumulation=accumulation)
    if not case.spec.samples:
        return case
    return case.but(vocabulary=24).with_options(beta=0.1, temperature=0.8)  # so that many rows end early


def compare(case: Case) -> Outcome:
    """In a fork: what a user gets from this TRL, after the release trial if it needs one."""
    try:
        stock = train(case, patched=False)
    except Exception as error:
        return Outcome("void", repr(error))
    if stock.trainer.accelerator.mixed_precision != "no":
        return Outcome("void", "the run is not in float32, so rounding would hide a difference or fake one")
    if void := differences(stock, stock):
        return Outcome("void", void[0])
    off = _try_release(stock)
    try:
        patched = train(case, patched=True)
    except Exception as error:
        return Outcome("differs", f"it raises {error!r}")
    if (found := differences(stock, patched)) and (void := differences(stock, train(case, patched=False))):
        return Outcome("void", void[0])
    counts = patched.report[case.trainer].counts
    tier = next((tier for tier in ("stock", "full logits", "rows", "packed") if counts.get(tier)), "stock")
    return Outcome("differs" if found else "same", "".join(found[:1]), tier, off is not None, off or ())


def _try_release(stock: Run) -> tuple[str, ...] | None:
    """Store the verdict ahead of the run, as `regraft doctor` does, but with no new process to wait for."""
    spec = stock.case.spec
    getattr(regraft, spec.trainer_class)
    if not (releases.has(spec.version_range) and spec.unvalidated_optimizations()):
        return None
    settings = run_settings.of(spec, stock.trainer.args, stock.trainer.model)
    crashed = child.nothing_kept(settings, "the trial crashed")
    try:
        verdict = release.judge(settings)
    except Exception:
        verdict = crashed
    store.write(settings, verdict)
    return tuple(f"{name}: {reason}" for name, reason in verdict.off.items())
