"""Did two runs learn the same thing?"""

import math
from collections.abc import Iterator
from typing import Any

from regraft.trials.training import Run

TOLERANCE = 5e-4  # float32 rounding stays ten times or more below this


def update_error(reference: Run, other: Run) -> float:
    """The distance between two weight updates, relative to the size of the first."""
    return float((other.update - reference.update).norm() / reference.update.norm())


def differences(stock: Run, patched: Run, tolerance: float = TOLERANCE) -> list[str]:
    """A sentence for each difference that the promise of the same run does not allow."""
    if not 0 < stock.update.norm() < math.inf:
        return [f"the stock update has size {float(stock.update.norm())}, so the case shows nothing"]
    if patched.completions != stock.completions:
        return ["the same seed sampled other completions"]
    found = []
    if not (error := update_error(stock, patched)) <= tolerance:
        found.append(f"the weight update differs by {error:.1e} of its size")
    if len(stock.logs) != len(patched.logs):
        return [*found, f"{len(patched.logs)} entries were logged, not {len(stock.logs)}"]
    for number, (wanted, got) in enumerate(zip(stock.logs, patched.logs, strict=True), 1):
        found += [f"log {number}: {text}" for text in _log_differences(stock, wanted, got, tolerance)]
    return found


def _log_differences(
    run: Run, wanted: dict[str, Any], got: dict[str, Any], tolerance: float
) -> Iterator[str]:
    for name, value in wanted.items():
        if name not in got:
            yield f"{name} is missing"
        elif _may_differ(run, name) or not isinstance(value, int | float) or math.isnan(value):
            continue
        elif not math.isclose(value, got[name], rel_tol=tolerance, abs_tol=tolerance):
            yield f"{name} is {got[name]}, not {value}"


def _may_differ(run: Run, metric: str) -> bool:
    if "time" in metric or "per_second" in metric or metric == "total_flos":
        return True
    if run.case.trainer == "kto":  # old releases sum logits over prompts and padding too
        return "logits/" in metric
    regrouped = run.case.spec.has_rewards and run.trainer.args.gradient_accumulation_steps > 1
    return regrouped and metric.startswith(("entropy", "kl", "clip_ratio", "cispo_clip_ratio", "vespo/"))
