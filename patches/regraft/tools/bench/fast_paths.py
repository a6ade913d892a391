"""Which fast paths the latest patched run did not take, by regraft's own report."""

import regraft

_LAYERS, _KERNELS = "layers", "gpu"  # the report's entries that serve all trainers


def not_run(trainer: str, *, replays: bool, scores: bool = True) -> list[str]:
    """A sentence for each. With `replays`, decoding must have been replayed from a CUDA graph."""
    report, found = regraft.report(), []
    patches = {trainer: "the packed path"} if scores else {}
    if f"{trainer}-rollouts" in report:
        patches[f"{trainer}-rollouts"] = "the faster decoder"
    for name, path in patches.items():
        entry = report[name]
        if not entry.counts.get("packed"):
            cause = "" if entry.state == "applied" else f": {name} is {entry.state} ({entry.reason})"
            found.append(f"{path} did not run{cause}")
        elif entry.counts.get("stock") or entry.counts.get("rows"):
            found.append(f"{path} did not run in every call")
    if replays and not report[f"{trainer}-rollouts"].counts.get("replayed steps"):
        found.append("no decoding step was replayed")
    if not (_LAYERS in report and any(note.startswith("fused") for note in report[_LAYERS].notes)):
        found.append("no layer was fused")
    return found


def is_about(entry: str, trainer: str) -> bool:
    """Whether a warning under this name of the report says that the trainer ran slower code."""
    return entry in (_LAYERS, _KERNELS) or entry.partition("-")[0] == trainer
