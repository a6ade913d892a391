"""One workload, stock and patched in turn."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

from regraft import trials
from regraft.tools.bench import runs, scripts
from regraft.tools.bench.budget import SPENT, UNLIMITED, Budget
from regraft.tools.bench.isolation import Failed, Purpose, apart, isolated
from regraft.tools.bench.runs import Measured
from regraft.tools.bench.scripts import Script
from regraft.trials import Case, gpu

SIDES = ("stock", "patched")
_TOLERANCE = 1e-3  # twice the trials': these models are deeper, and their rows longer


class _Attempts:
    """Runs one side. After a failure that side is not tried again."""

    def __init__(self, budget: Budget, isolate: Callable[..., Any]) -> None:
        self.errors: dict[str, str] = {}
        self._budget, self._isolate = budget, isolate

    def __call__(self, side: str, purpose: Purpose, function: Any, job: Any, *more: Any) -> Any:
        if self._budget.left() <= 0:
            self.errors.setdefault(side, SPENT)
        if side in self.errors:
            return None
        try:
            return self._isolate(purpose, function, job, side == "patched", *more)
        except Failed as failure:
            self.errors[side] = str(failure)

    def ran_out_of_time(self) -> bool:
        return any(error.endswith(SPENT) for error in self.errors.values())


def compare(name: str, case: Case, repeat: int, budget: Budget = UNLIMITED) -> dict[str, Any] | None:
    """None if time ran out. A side that fails has an `error` for figures; the other is still measured."""
    attempt = _Attempts(budget, isolated)
    pairs = [
        {side: attempt(side, "time", runs.train, case, False, budget) for side in SIDES}
        for _ in range(repeat)
    ]
    # Shorter runs keep the data set's size, and so its shuffle. Only a second step holds optimizer state.
    short, weighed, clocked = case.with_options(max_steps=2 if "optim" in case.options else 1), pairs[0], None
    if not gpu.is_present():
        weighed = {side: attempt(side, "memory", runs.weigh, short) for side in SIDES}
    # The matmuls inside a CUDA graph cannot be timed one by one, and a share without them would mislead.
    if not (case.on_device or (gpu.is_present() and case.spec.samples)):
        clocked = attempt("patched", "time", runs.train, case.with_options(max_steps=2), True)
    if attempt.ran_out_of_time():
        return None
    names = {"name": name, "trainer": case.trainer, "model": case.pretrained}
    return names | _result(pairs, weighed, clocked, attempt.errors)


def compare_script(name: str, script: Script, repeat: int, budget: Budget) -> dict[str, Any] | None:
    """As `compare`. Where the run itself cannot show that it is stock's, an exact copy of it is tried."""
    attempt = _Attempts(budget, apart)
    pairs = [
        {side: attempt(side, "time", scripts.train, script, budget) for side in SIDES} for _ in range(repeat)
    ]
    weighed = pairs[0]
    if not gpu.is_present():
        weighed = {side: attempt(side, "memory", scripts.weigh, script) for side in SIDES}
    if attempt.ran_out_of_time():
        return None
    result = {"name": name, "trainer": script.trainer, "model": script.settings["model_name_or_path"]}
    result |= _result(pairs, weighed, None, attempt.errors)
    result["notes"] = [*script.notes, *result["notes"]]
    if not attempt.errors and not result["agree"]:
        agree, differences, note = _exact_copy(script, budget)
        result |= {"agree": agree, "differences": differences, "notes": [*result["notes"], note]}
    return result


def _exact_copy(script: Script, budget: Budget) -> tuple[bool | None, list[str], str]:
    attempt, way = _Attempts(budget, apart), "two more steps in float32, without dropout and with SGD"
    stock, patched = (attempt(side, "time", scripts.train, script.made_exact(), budget) for side in SIDES)
    if attempt.errors:
        return None, [], f"same run: unknown, because {way} failed: {next(iter(attempt.errors.values()))}"
    if not stock.exact:
        return None, [], "same run: unknown, because this model keeps dropout or half precision of its own"
    if not stock.run.update.any():
        return None, [], "same run: unknown, because no gradient arose. Are all rewards of a group equal?"
    found = [text.replace("weight update", "gradient") for text in _differences(stock, patched)]
    return not found, found, f"same run: judged on {way}"


def _result(
    pairs: list[dict[str, Measured]],
    weighed: dict[str, Measured],
    clocked: Measured | None,
    errors: dict[str, str],
) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for side in SIDES:
        result[side] = (
            {"error": errors[side]}
            if side in errors
            else _figures([pair[side] for pair in pairs], weighed[side])
        )
    result |= {
        "speedup": None,
        "speedups": [],
        "product_share": None,
        "agree": None,
        "differences": [],
        "notes": [],
        "limit_seconds": None,
        "peers": [],
    }
    if "patched" not in errors:
        second_step = statistics.median(pair["patched"].run.step_seconds[1] for pair in pairs)
        share = clocked and clocked.matmul_seconds / second_step
        result |= {"product_share": share, "notes": pairs[0]["patched"].notes}
    if not errors:
        speedups = [_step_seconds(pair["stock"]) / _step_seconds(pair["patched"]) for pair in pairs]
        result |= {"speedup": statistics.median(speedups), "speedups": speedups}
        if pairs[0]["stock"].exact:
            found = [text for pair in pairs for text in _differences(pair["stock"], pair["patched"])]
            result |= {"agree": not found, "differences": list(dict.fromkeys(found))}
    return result


def _step_seconds(measured: Measured) -> float:
    return statistics.mean(measured.run.step_seconds[1:])  # the first step warms up, and probes the model


def _figures(timed: list[Measured], weighed: Measured) -> dict[str, Any]:
    seconds, added = statistics.median(map(_step_seconds, timed)), weighed.added_bytes
    return {
        "step_seconds": seconds,
        "tokens_per_second": statistics.mean(timed[0].data_tokens[1:]) / seconds,
        "layer_tokens": round(statistics.mean(timed[0].run.step_tokens[1:])),
        "added_bytes": added,
        "peak_bytes": None if added is None else weighed.weight_bytes + added,
    }


def _differences(stock: Measured, patched: Measured) -> list[str]:
    # An adapter starts as its reference, so which completion has the higher reward is down to rounding.
    logs = [
        {name: value for name, value in log.items() if name != "rewards/accuracies"} for log in stock.run.logs
    ]
    return trials.differences(dataclasses.replace(stock.run, logs=logs), patched.run, _TOLERANCE)
