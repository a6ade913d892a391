"""The `launches` job: both sides' counts, and the predictions from them, as plain data."""

import dataclasses
from typing import Any

from regraft.tools.bench import shapes
from regraft.tools.bench.isolation import Failed, on_host
from regraft.tools.bench.launches import narrow, parts
from regraft.tools.bench.launches.predicting import OTHER_MODELS, WORKS, Assumptions, Predictor

_LAUNCH_SECONDS = (6e-6, 20e-6)  # a fast and a slow host: the assumption that matters most


def run() -> dict[str, Any]:
    """With an `error` in place of figures if either side cannot be counted."""
    sides = []
    for side in ("stock", "patched"):
        try:
            sides.append(on_host(parts.count, side == "patched"))
        except Failed as failure:
            return {"error": f"{side}: {failure}"}
    return summary(*sides)


def summary(stock: parts.Parts, patched: parts.Parts) -> dict[str, Any]:
    assumed = Assumptions()
    counts = [
        {"part": part, "title": title, "stock": _shown(stock, part), "patched": _shown(patched, part)}
        for part, title in parts.NAMES.items()
        if part in stock
    ]
    works = [work for work in WORKS if work not in OTHER_MODELS or f"{work}_grpo" in stock]
    predictions = [
        _prediction(stock, patched, work, size, assumed) for work in works for size in shapes.QWEN3
    ]
    return {
        "model": narrow.DESCRIPTION,
        "counts": counts,
        "predicted_for": "H100",
        "assumptions": dataclasses.asdict(assumed) | {"in_words": assumed.sentences()},
        "predictions": predictions,
    }


def _shown(side: parts.Parts, part: str) -> dict[str, int]:
    return {key: side[part][key] for key in ("launches", "kernels", "waits")}


def _prediction(
    stock: parts.Parts, patched: parts.Parts, work: str, size: str, assumed: Assumptions
) -> dict[str, Any]:
    def seconds(assumed: Assumptions) -> tuple[float, float]:
        shape = shapes.QWEN3[size]
        theirs, ours = Predictor(stock, False, shape, assumed), Predictor(patched, True, shape, assumed)
        return theirs.step_seconds(work), ours.step_seconds(work)

    theirs, ours = seconds(assumed)
    others = {host: seconds(dataclasses.replace(assumed, launch_seconds=host)) for host in _LAUNCH_SECONDS}
    return {
        "work": work,
        "title": WORKS[work],
        "size": size,
        "predicted_stock_seconds": theirs,
        "predicted_patched_seconds": ours,
        "predicted_ratio": theirs / ours,
        "predicted_ratio_by_launch_us": {f"{host * 1e6:g}": a / b for host, (a, b) in others.items()},
    }
