"""The `launches` job: each side's counts and host times, and the predictions from them, as plain data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from regraft.tools.bench import shapes
from regraft.tools.bench.isolation import Failed, host_process
from regraft.tools.bench.launches import assumptions, host_time, narrow, parts, steps
from regraft.tools.bench.launches.assumptions import Assumptions
from regraft.tools.bench.launches.host_time import Ratio
from regraft.tools.bench.launches.predicting import Predictor
from regraft.tools.bench.launches.sides import Side

_BASELINES = {Side.STOCK: "predicted_ratio", Side.TUNED: "predicted_ratio_to_tuned"}


@dataclass(frozen=True)
class Measurements:
    counts: Mapping[Side, parts.Parts]
    host_times: Mapping[Side, Mapping[str, Ratio]]

    def host_launches(self, side: Side, quartile: str) -> dict[str, float]:
        plain = self.counts[Side.PLAIN]
        return {
            part: getattr(ratio, quartile) * plain[part if part in plain else "dpo"]["launches"]
            for part, ratio in self.host_times[side].items()
        }


def run() -> dict[str, Any]:
    """With an `error` in place of figures if a side cannot be measured."""
    try:
        return summary(measure())
    except Failed as failure:
        return {"error": str(failure)}


def measure() -> Measurements:
    with ExitStack() as stack:
        # The patched side first: if it falls back, the others need not run.
        processes = {
            side: functools.partial(_named, side, stack.enter_context(host_process()))
            for side in reversed(Side)
        }
        counts = {side: call(parts.count, side) for side, call in processes.items()}
        return Measurements(counts, host_time.measure(processes))


def _named(side: Side, call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Failed as failure:
        raise Failed(f"{side}: {failure}") from None


def summary(measured: Measurements) -> dict[str, Any]:
    assumed, counts, times = Assumptions(), measured.counts, measured.host_times
    in_words = [*assumed.sentences(), *steps.sentences()]
    return {
        "model": narrow.DESCRIPTION,
        "counts": [
            {"part": part, "title": title}
            | {side.value: _shown(counts[side], part) for side in Side if part in counts[side]}
            for part, title in parts.NAMES.items()
            if part in counts[Side.PATCHED]
        ],
        "host_times": [
            {"part": part, "title": title}
            | {side.value: times[side][part]._asdict() for side in Side if part in times[side]}
            for part, title in (parts.NAMES | host_time.NAMES).items()
            if part in times[Side.STOCK]
        ],
        "predicted_for": "H100",
        "assumptions": dataclasses.asdict(assumed) | {"ranges": assumptions.RANGES, "in_words": in_words},
        "predictions": [_prediction(measured, work, size) for work in steps.STEPS for size in shapes.QWEN3],
    }


def _shown(side: parts.Parts, part: str) -> dict[str, int]:
    return {key: side[part][key] for key in ("launches", "kernels", "waits", "flops", "bytes", "tokens")}


def _prediction(measured: Measurements, work: str, size: str) -> dict[str, Any]:
    step, likeliest = steps.STEPS[work], Assumptions()

    def seconds(side: Side, assumed: Assumptions = likeliest, quartile: str = "median") -> float:
        host = measured.host_launches(side, quartile)
        predictor = Predictor(side, measured.counts[side], host, shapes.QWEN3[size], assumed)
        return float(predictor.step_seconds(step))

    found: dict[str, Any] = {"work": work, "title": step.title, "size": size}
    found |= {f"predicted_{side}_seconds": seconds(side) for side in (*_BASELINES, Side.PATCHED)}
    for side, key in _BASELINES.items():
        found[key] = seconds(side) / seconds(Side.PATCHED)
        ratios = [
            seconds(side, assumed, theirs) / seconds(Side.PATCHED, assumed, ours)
            for assumed in (likeliest, *likeliest.extremes())
            for theirs, ours in (("low", "high"), ("high", "low"))
        ]
        found[f"{key}_range"] = [min(ratios), max(ratios)]
    return found
