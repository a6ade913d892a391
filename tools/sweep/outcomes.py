"""Train one family or method stock and patched, and describe what came of it."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from regraft.engine.graphs.replay import REPLAYS
from regraft.features.summary.figures import TIERS
from regraft.trials import Case, Run, differences, train, update_error
from regraft.trials.comparing import TOLERANCE
from tools.sweep import adapters, families

SUITES = {"families": families, "adapters": adapters}
TRAINERS = ("sft", "dpo", "grpo")
NOT_BUILT, REFUSED = "absent", "refused"
_FEWEST_TO_JUDGE = 60  # cases. A few that are chosen by name may all be slow
_LEAST_RATE = 0.1  # only a learning rate above this is lowered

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
    if patched.case.spec.samples:
        outcome |= _decoding(patched)
    for logged in stock.logs:  # a new adapter leaves the policy at the reference, and rounding decides a tie
        if abs(logged.get("rewards/margins", 1)) < TOLERANCE:
            logged.pop("rewards/accuracies", None)
    if faults := differences(stock, patched):
        if (rate := stock.trainer.args.learning_rate) > _LEAST_RATE and _magnifies_rounding(stock, make()):
            return {"learning_rate": rate / 10} | compare(
                lambda: make().with_options(learning_rate=rate / 10)
            )
        return outcome | failure(faults[0])
    if not outcome["tier"] or not entry.notes:
        return outcome | failure("the report does not say how the batches were scored")
    return outcome | {"error": float(f"{update_error(stock, patched):.0e}"), "passed": True}


def _decoding(run: Run) -> Outcome:
    """How the rollouts were decoded, and what was said of that: the tier is only that of scoring."""
    rollouts = run.report[f"{run.case.trainer}-rollouts"]
    way = (
        "replayed" if rollouts.counts.get(REPLAYS) else "eager" if rollouts.counts.get("packed") else "stock"
    )
    others = (note for topic in ("layers", "gpu") if topic in run.report for note in run.report[topic].notes)
    faults = [note for note in others if note.startswith("decoding ") or "failed its self-check" in note]
    return {"decoding": way, "decoding_notes": [*rollouts.notes, *faults]}


def are_mostly_slow(found: Sequence[Outcome]) -> bool:
    """Stock agrees with stock, so a release that sent most cases there, or to `absent`, would pass unseen."""
    return len(found) >= _FEWEST_TO_JUDGE and 2 * sum(each.get("tier") == "packed" for each in found) < len(
        found
    )


def failure(fault: str) -> Outcome:
    return {"fault": fault, "passed": False}


def _left_out(tier: str, reason: str) -> Outcome:
    return {"tier": tier, "notes": [reason], "passed": True}


def _magnifies_rounding(stock: Run, again: Case) -> bool:
    """Whether stock itself ends elsewhere if its embeddings' last bits differ, as after too large a step."""
    again.arguments["model"].get_input_embeddings().weight.data *= 1 + 2**-22
    return update_error(stock, train(again, patched=False)) > TOLERANCE / 10


def _one_line(error: Exception) -> str:
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
