"""Tiny models, stock against patched, on this device's own kernels."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from regraft import trials
from regraft.core import notices
from regraft.engine.device import kernels_of
from regraft.tools.bench import fast_paths, precision
from regraft.tools.bench.isolation import Failed, guarded
from regraft.trainers import TRAINERS
from regraft.trials import Case, Run, gpu
from regraft.upstream import releases

_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": {},
    "mistral": {"traits": {"sliding_window": 9}},
    "gemma2": {
        "traits": {"sliding_window": 9, "final_logit_softcapping": 3.0},
        "attention": "eager",
        "lora": False,
    },
}
_ON_ALL_FAMILIES = ("grpo", "dpo", "kto")  # the others run the same kernels
_COMPLETION = (1, 24)  # shorter rollouts may end before a capture would pay
_LOSS_SCALE = 2.0**6  # float16's usual first scale overflows, and the only step would be skipped

Compared = tuple[Run, Run, list[str], list[str]]  # stock, patched, their differences, and what did not run


def check(hub_kernels: bool = False) -> list[dict[str, Any]]:
    base = Case("dpo", hidden=64, hub_kernels=hub_kernels, options={"gradient_checkpointing": True})
    cases = {
        f"{trainer} {family}": base.but(trainer=trainer, model_type=family, **more)
        for trainer in TRAINERS
        for family, more in _FAMILIES.items()
        if releases.has(TRAINERS[trainer].version_range)
        and (trainer in _ON_ALL_FAMILIES or family == "mistral")
    }
    results = [
        _tried(f"{name} float32", _exact, case.but(completion=_COMPLETION) if case.spec.samples else case)
        for name, case in cases.items()
    ]
    # Flash kernels run in half precision only. GRPO is left out: rounding would change what it samples.
    has_flash = gpu.is_present() and gpu.has_bfloat16() and importlib.util.find_spec("flash_attn")
    for name in ("dpo mistral", "kto qwen2"):
        results += [
            _tried(f"{name} {precision.half()} {backend}", _rounded, cases[name].but(steps=1), backend)
            for backend in (("sdpa", "flash_attention_2") if has_flash else ("sdpa",))
        ]
    return results


def _tried(name: str, compare: Callable[..., Compared], *arguments: Any) -> dict[str, Any]:
    """A case that raises does not hide the others."""
    try:
        return _result(name, *guarded(compare, arguments))
    except Failed as failure:
        return {"name": name, "error": str(failure)}


def _exact(case: Case) -> Compared:
    stock, (patched, not_run) = _train(case, patched=False), _train_patched(case)
    return stock, patched, trials.differences(stock, patched), not_run


def _rounded(case: Case, backend: str) -> Compared:
    """The patched run may be no further from float32 than twice as far as the stock one."""
    exact = _train(case, patched=False)
    case = case.but(attention=backend).with_options(**{precision.AUTOCAST_OPTIONS[precision.half()]: True})
    stock, (patched, not_run) = _train(case, patched=False), _train_patched(case)
    theirs, ours = trials.update_error(exact, stock), trials.update_error(exact, patched)
    if not theirs < 0.5:  # twice that would admit a run that learns nothing
        raise ArithmeticError(f"stock's own update is {theirs:.1e} from float32's, so the case shows nothing")
    fault = f"the update is {ours:.1e} from float32's, where stock's is {theirs:.1e}"
    return stock, patched, [] if ours <= 2 * theirs else [fault], not_run


def _train(case: Case, *, patched: bool) -> Run:
    with tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder:
        run = trials.build(case, Path(folder), patched=patched)
        if run.trainer.accelerator.scaler is not None:
            run.trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=_LOSS_SCALE)
        return trials.measure(run)


def _train_patched(case: Case) -> tuple[Run, list[str]]:
    with mock.patch.object(notices, "warn", wraps=notices.warn) as warn:  # every fallback goes through it
        run = _train(case, patched=True)
    replays = case.spec.samples and kernels_of(gpu.device()).capture is not None
    not_run = fast_paths.not_run(case.trainer, replays=replays)
    warnings = (call.args for call in warn.call_args_list)
    not_run += [f"{topic}: {text}" for topic, text in warnings if fast_paths.is_about(topic, case.trainer)]
    return run, list(dict.fromkeys(not_run))


def _result(
    name: str, stock: Run, patched: Run, differences: list[str], not_run: list[str]
) -> dict[str, Any]:
    """Stock code agrees with itself, so a run that fell back leaves the answer unknown."""
    notes = [f"{topic}: {text}" for topic, texts in notices.notes.items() for text in texts]
    is_wrong = bool(differences) or any("failed its self-check" in note for note in notes)
    return {
        "name": name,
        "agree": False if is_wrong else None if not_run else True,
        "update_error": trials.update_error(stock, patched),
        "differences": differences + not_run,
        "notes": [note for note in notes if note not in not_run],
    }
