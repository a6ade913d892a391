"""Tiny models, stock against patched, on this device's own kernels."""

import importlib.util
from typing import Any

from regraft.core import notices
from regraft.engine.devices import card
from regraft.tools import trials
from regraft.tools.trials import Case
from regraft.trainers import TRAINERS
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


def check() -> list[dict[str, Any]]:
    cases = {
        f"{trainer} {family}": Case(
            trainer, family, hidden=64, options={"gradient_checkpointing": True}, **more
        )
        for trainer in TRAINERS
        for family, more in _FAMILIES.items()
        if releases.has(TRAINERS[trainer].window) and (trainer in _ON_ALL_FAMILIES or family == "mistral")
    }
    results = [_result(f"{name} float32", *_exact(case)) for name, case in cases.items()]
    # Flash kernels run in half precision only. GRPO is left out: rounding would change what it samples.
    backends = [
        "sdpa",
        *["flash_attention_2"] * bool(card.is_present() and importlib.util.find_spec("flash_attn")),
    ]
    for name in ("dpo mistral", "kto qwen2"):
        results += [
            _result(f"{name} bfloat16 {backend}", *_rounded(cases[name], backend)) for backend in backends
        ]
    return results


def _exact(case: Case) -> tuple[trials.Run, trials.Run, list[str]]:
    stock, patched = trials.train_both(case)
    return stock, patched, trials.differences(stock, patched)


def _rounded(case: Case, backend: str) -> tuple[trials.Run, trials.Run, list[str]]:
    """The patched run may be no further from float32 than twice as far as the stock one."""
    exact = trials.train(case.but(steps=1), patched=False)
    stock, patched = trials.train_both(case.but(steps=1, attention=backend).with_options(bf16=True))
    theirs, ours = trials.update_error(exact, stock), trials.update_error(exact, patched)
    fault = f"the update is {ours:.1e} from float32's, where stock's is {theirs:.1e}"
    return stock, patched, [] if ours <= 2 * theirs else [fault]


def _result(name: str, stock: trials.Run, patched: trials.Run, differences: list[str]) -> dict[str, Any]:
    notes = [f"{topic}: {text}" for topic, texts in notices.notes.items() for text in texts]
    # Stock code agrees with itself, so a run that fell back shows nothing.
    differences += [note for note in notes if "failed its self-check" in note]
    if not patched.report[stock.case.trainer].counts.get("packed"):
        differences.append("the packed path did not run")
    error = trials.update_error(stock, patched)
    return {
        "name": name,
        "agree": not differences,
        "update_error": error,
        "differences": differences,
        "notes": notes,
    }
