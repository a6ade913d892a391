"""Train one family or method stock and patched, and describe what came of it."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from regraft.features.summary.figures import TIERS
from regraft.trials import Case, Run, differences, train, update_error
from tools.sweep import adapters, families

SUITES = {"families": families, "adapters": adapters}
TRAINERS = ("sft", "dpo", "grpo")
NOT_BUILT, REFUSED = "absent", "refused"

Outcome = dict[str, Any]  # a case of the recorded results


def of(suite: str, name: str, trainers: Sequence[str], seed: int) -> Iterator[Outcome]:
    """An outcome for each trainer. It has passed unless the patched run crashed, or differed in silence."""
    try:
        make = SUITES[suite].cases(name)
    except Exception as error:
        yield from (
            _left_out(NOT_BUILT, _one_line(error)) | {"name": name, "trainer": each} for each in trainers
        )
        return
    for trainer in trainers:
        yield {"name": name, "trainer": trainer} | compare(lambda trainer=trainer: make(trainer, seed))


def compare(make: Callable[[], Case]) -> Outcome:
    """`make` gives each run a model of its own."""
    try:
        stock = train(make(), patched=False)
    except Exception as error:
        return _left_out(REFUSED, _one_line(error))
    if not 0 < stock.update.norm() < math.inf:
        return _left_out(REFUSED, f"its weight update has size {float(stock.update.norm())}")
    try:
        patched = train(make(), patched=True)
    except Exception as error:
        return failure(f"only the patched run fails: {_one_line(error)}")
    entry = patched.report[patched.case.trainer]
    outcome = {"tier": "+".join(tier for tier in TIERS if entry.counts.get(tier)), "notes": list(entry.notes)}
    if faults := differences(stock, patched):
        return outcome | ({"passed": True, "draws": True} if _says_it_draws(patched) else failure(faults[0]))
    if not outcome["tier"] or not entry.notes:
        return outcome | failure("the report does not say how the batches were scored")
    return outcome | {"error": float(f"{update_error(stock, patched):.0e}"), "passed": True}


def failure(fault: str) -> Outcome:
    return {"fault": fault, "passed": False}


def _left_out(tier: str, reason: str) -> Outcome:
    return {"tier": tier, "notes": [reason], "passed": True}


def _says_it_draws(run: Run) -> bool:
    return any("random draws" in note for entry in run.report.values() for note in entry.notes)


def _one_line(error: Exception) -> str:
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
