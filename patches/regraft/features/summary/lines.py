"""The words of a run's first and last line."""

import re
from collections.abc import Iterator
from typing import NamedTuple, cast

from torch import nn

from regraft.controls import options
from regraft.core import notices, outcomes
from regraft.engine.device import kernels_of
from regraft.engine.kernels import fusion
from regraft.engine.model.wrappers import find_language_model
from regraft.engine.probe import planner
from regraft.features import kinds
from regraft.features.summary import figures
from regraft.features.summary.ledger import Totals
from regraft.trainers import TrainerSpec
from regraft.upstream import releases
from regraft.upstream.configs import OnlineArgs
from regraft.upstream.trainers import Trainer

_TURNED_OFF = re.compile(r"because of (.*), these optimizations are off: ([^.]*)")  # by the user's code


class Feature(NamedTuple):
    name: str
    used: int  # by so many calls
    calls: int  # of all that could have used it
    reason: str  # why the others did not


def first(trainer: Trainer, spec: TrainerSpec, totals: Totals, notes: list[str]) -> str:
    """`notes` are those that the trainer's patch has gained in this run."""
    model = find_language_model(trainer.model) or trainer.model
    features = [*_scoring(model, spec, totals), *(_rollouts(trainer, spec, totals) if spec.samples else ())]
    turned_off = {
        name: found[1] for found in map(_TURNED_OFF.match, notes) if found for name in found[2].split(", ")
    }
    features = [feature._replace(reason=turned_off.pop(feature.name, feature.reason)) for feature in features]
    features += [Feature(name, 0, 1, culprit) for name, culprit in turned_off.items()]
    on = [feature.name for feature in features if 0 < feature.used == feature.calls]
    partly = [
        (name, f"{used:,} of {calls:,} calls; the others: {reason}")
        for name, used, calls, reason in features
        if 0 < used < calls
    ]
    off = [(feature.name, feature.reason) for feature in features if not feature.used]
    line = f"{kinds.title_of(trainer)} on {type(model).__name__}."
    if on or not partly:
        line += f" On: {', '.join(on) or 'nothing'}."
    line += _grouped("Partly on", partly) + _grouped("Off", off)
    if controls := options.chosen(trainer.args):
        line += f" Controls: {', '.join(f'{name}={value}' for name, value in controls.items())}."
    return line


def last(title: str, spec: TrainerSpec, totals: Totals) -> str:
    counts, found = totals.of(spec.name), figures.metrics(totals, spec.name)
    if not (counts["packed"] or counts["rows"]):
        return f"{title} is done. No model call took the fast path ({_why_not(spec.name)})."
    calls = figures.calls(totals, spec.name)
    others = f" (the others: {_why_not(spec.name)})" if counts["packed"] < calls else ""
    parts = [f"{counts['packed']:,} of {calls:,} model calls took the fast path{others}"]
    if padded := counts["padded tokens"]:
        computed = f"{counts['computed tokens']:,} tokens were computed in place of {padded:,}"
        parts.append(f"{computed} ({found['tokens_saved']:.0%} saved)")
    if rate := found.get("decoded_tokens_per_second"):
        parts.append(f"{totals.decoded_tokens:,} tokens were decoded, at {rate:,.0f} a second")
    return f"{title} is done: {'; '.join(parts)}."


def _grouped(title: str, reasons: list[tuple[str, str]]) -> str:
    """`reasons` has a feature's name and its reason. Those with the same reason are listed together."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons:
        names.setdefault(reason, []).append(name)
    groups = [", ".join(group) + (f" ({reason})" if reason else "") for reason, group in names.items()]
    return f" {title}: {'; '.join(groups)}." if groups else ""


def _scoring(model: nn.Module, spec: TrainerSpec, totals: Totals) -> Iterator[Feature]:
    counts, calls, reason = totals.of(spec.name), figures.calls(totals, spec.name), _why_not(spec.name)
    scored = counts["packed"] + counts["rows"]
    yield Feature("packing", counts["packed"], calls, reason)
    if spec.head is not spec.packing:
        yield Feature("the tiled head", scored, calls, reason)
    allowed = {kind for plan in planner.plans_of(model) for kind in plan.fusion.kinds}
    if scored and allowed:
        kinds = ", ".join(kind for kind in fusion.KINDS if kind in allowed)
        yield Feature(f"fused layers ({kinds})", scored, calls, reason)
    else:
        yield Feature("fused layers", 0, calls, _reason(fusion.TOPIC) if counts["packed"] else reason)


def _rollouts(trainer: Trainer, spec: TrainerSpec, totals: Totals) -> Iterator[Feature]:
    patch = f"{spec.name}-rollouts"
    counts, args = totals.of(patch), cast(OnlineArgs, trainer.args)
    reason = _other_generator(trainer, args) or _why_not(patch)
    yield Feature("the faster decoder", counts["packed"], figures.calls(totals, patch), reason)
    if counts["packed"] and not kernels_of(trainer.accelerator.device).capture:
        reason = "it needs a GPU"
    elif counts["packed"]:
        reason = (
            _reason(patch, "decoding runs without CUDA graphs")
            or "the first rollouts were too short to repay the capture"
        )
    yield Feature("CUDA graphs", bool(counts["replayed steps"]), 1, reason)


def _other_generator(trainer: Trainer, args: OnlineArgs) -> str | None:
    """Why TRL does not call `generate` at all. Each of these settings exists in only some releases."""
    if args.use_vllm:
        return "vLLM generates"
    for setting in ("use_transformers_continuous_batching", "use_transformers_paged"):
        if vars(args).get(setting):
            return f"{setting} is set, so transformers' continuous batching generates"
    if vars(trainer).get("rollout_func") and releases.has(releases.ROLLOUT_FUNC_WITHOUT_VLLM):
        return "rollout_func generates"
    return None


def _why_not(patch: str) -> str:
    if outcomes.is_applied(patch):
        culprits = [found[1] for found in map(_TURNED_OFF.match, list(notices.notes[patch])) if found]
        return _reason(patch, "tier: ") or next(reversed(culprits), "see regraft.report()")
    return f"the patch {patch} is {outcomes.outcomes.get(patch, ('not applied',))[0]}"


def _reason(topic: str, beginning: str = "") -> str:
    """From the topic's latest note that gives one."""
    notes = [note for note in list(notices.notes[topic]) if note.startswith(beginning) and "because " in note]
    return notes[-1].partition("because ")[2].partition("\n")[0] if notes else ""
