"""The words of a run's first and last line."""

import re
from collections.abc import Iterator
from typing import Any, cast

from regraft.core import notices, outcomes
from regraft.engine import devices, models
from regraft.engine.layers import fusion
from regraft.engine.probe import planner
from regraft.features.controls import options
from regraft.features.summary import figures
from regraft.features.summary.ledger import Totals
from regraft.trainers import TrainerSpec
from regraft.upstream.configs import OnlineArgs
from regraft.upstream.trainers import Trainer

Feature = tuple[str, bool, str]  # its name, whether it is on, and if not, why

_VOIDED = re.compile(r"because of (.*), these savings are off: ([^.]*)")  # by the user's code


def first(trainer: Trainer, spec: TrainerSpec, totals: Totals, notes: list[str]) -> str:
    """`notes` are those that the trainer's patch has gained in this run."""
    model = models.language_model(trainer.model) or trainer.model
    features = [*_scoring(model, spec, totals), *(_rollouts(trainer, spec, totals) if spec.samples else ())]
    voided = {name: found[1] for found in map(_VOIDED.match, notes) if found for name in found[2].split(", ")}
    features = [(name, is_on, voided.pop(name, reason)) for name, is_on, reason in features]
    features += [(name, False, culprit) for name, culprit in voided.items()]
    on = [name for name, is_on, _ in features if is_on]
    off: dict[str, list[str]] = {}
    for name, is_on, reason in features:
        if not is_on:
            off.setdefault(reason, []).append(name)
    groups = [", ".join(names) + (f" ({reason})" if reason else "") for reason, names in off.items()]
    line = f"{spec.title} on {type(model).__name__}. On: {', '.join(on) or 'nothing'}."
    if groups:
        line += f" Off: {'; '.join(groups)}."
    if controls := options.chosen(trainer.args):
        line += f" Controls: {', '.join(f'{name}={value}' for name, value in controls.items())}."
    return line


def last(spec: TrainerSpec, totals: Totals) -> str:
    counts, found = totals.of(spec.name), figures.metrics(totals, spec.name)
    if not (counts["packed"] or counts["rows"]):
        return f"{spec.title} is done. No model call took the fast path ({_why_not(spec.name)})."
    parts = [f"{counts['packed']:,} of {figures.calls(totals, spec.name):,} model calls took the fast path"]
    if padded := counts["padded tokens"]:
        computed = f"{counts['computed tokens']:,} tokens were computed in place of {padded:,}"
        parts.append(f"{computed} ({found['tokens_saved']:.0%} saved)")
    if rate := found.get("decoded_tokens_per_second"):
        parts.append(f"{totals.decoded_tokens:,} tokens were decoded, at {rate:,.0f} a second")
    return f"{spec.title} is done: {'; '.join(parts)}."


def _scoring(model: Any, spec: TrainerSpec, totals: Totals) -> Iterator[Feature]:
    counts, reason = totals.of(spec.name), _why_not(spec.name)
    is_scored = bool(counts["packed"] or counts["rows"])
    yield "packing", bool(counts["packed"]), reason
    if not spec.classifies:
        yield "the tiled head", is_scored, reason
    allowed = {kind for plan in planner.plans_of(model) for kind in plan.fusion.kinds}
    if is_scored and allowed:
        yield f"fused layers ({', '.join(kind for kind in fusion.KINDS if kind in allowed)})", True, ""
    else:
        yield "fused layers", False, _reason(fusion.TOPIC) if counts["packed"] else reason


def _rollouts(trainer: Trainer, spec: TrainerSpec, totals: Totals) -> Iterator[Feature]:
    patch = f"{spec.name}-rollouts"
    counts = totals.of(patch)
    reason = "vLLM generates" if cast(OnlineArgs, trainer.args).use_vllm else _why_not(patch)
    yield "the faster decoder", bool(counts["packed"]), reason
    if counts["packed"] and not devices.acts_as_gpu(trainer.accelerator.device):
        reason = "it needs a GPU"
    elif counts["packed"]:
        reason = _reason(patch, "decoding is not replayed") or "the first rollouts were too short to repay it"
    yield "replayed decoding", bool(counts["replayed steps"]), reason


def _why_not(patch: str) -> str:
    if outcomes.is_applied(patch):
        return _reason(patch, "tier: ") or "see regraft.report()"
    return f"the patch {patch} is {outcomes.outcomes.get(patch, ('not applied',))[0]}"


def _reason(topic: str, beginning: str = "") -> str:
    """From the topic's latest note that gives one."""
    notes = [note for note in list(notices.notes[topic]) if note.startswith(beginning) and "because " in note]
    return notes[-1].partition("because ")[2].partition("\n")[0] if notes else ""
