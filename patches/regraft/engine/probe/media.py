"""Try a model's packed pass on each kind of batch with pictures or token types, before that kind is packed.

Only a processor knows what pictures a model takes, so the trial borrows those of one row of the batch.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core import state
from regraft.core.changes import overriding_all
from regraft.engine import models, ranks
from regraft.engine.attention.two_way import TwoWayRule
from regraft.engine.head.softmax import Request
from regraft.engine.media import pictures, positions, spelling
from regraft.engine.media.packed import Treatment
from regraft.engine.media.spelling import FIRST_LETTER, Spelling
from regraft.engine.probe import readings
from regraft.engine.probe.agreement import LEAST_SPREAD
from regraft.engine.scoring import passes, scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported

_ENDS = "0abcdef", "0ghijk", "12xyzab"  # of the three rows, as `readings.tiny_batch` spells them
_MARGIN = 2  # tokens of padding, and of text before a picture, where some families look for a sign
_READ_IN_PICTURE = 6  # its first tokens show best whether they see the later ones


class _Verdicts(dict[tuple[Plan, Hashable], Plan]):
    """One model's plans for text, each as it is for one kind of batch."""


def prepared(model: nn.Module, plan: Plan, batch: Batch) -> tuple[Plan, Batch]:
    """The plan and the batch, made ready for its media. If the model is sharded, all ranks call this."""
    language_model = models.language_model(model)
    if plan.tier != "packed" or not (batch.media or hasattr(language_model.config, "vision_config")):
        return plan, batch
    spelt, reason = None, "the ranks' batches differ in what they hold"
    try:
        if batch.media:
            spelt = spelling.read(language_model, batch.input_ids, batch.attention_mask, batch.media)
    except Unsupported as failure:
        reason = f"the batch has {', '.join(sorted(batch.media))}, and {failure}"
    verdicts = state.part(language_model, _Verdicts)
    tries = spelt is not None and (plan, spelt.kind) not in verdicts
    if plan.sharded and ranks.anyone(tries):  # they must all make the same passes
        holds = -1 if spelt is None else bool(spelt.pictures)
        tries = ranks.smallest(holds) == ranks.largest(holds)
    if spelt is not None and tries:
        model = models.without_ddp(model)
        with readings.undisturbed(model, batch.input_ids.device), torch.no_grad():
            verdicts.setdefault((plan, spelt.kind), _searched(model, plan, spelt, batch.input_ids.device))
    if not batch.media:
        return plan, batch
    if spelt is None or (plan, spelt.kind) not in verdicts:
        return replace(plan, tier="rows", reason=reason), batch
    return verdicts[plan, spelt.kind], replace(batch, spelling=spelt)


def _searched(model: nn.Module, plan: Plan, spelt: Spelling, device: torch.device) -> Plan:
    language_model = models.language_model(model)
    reason = "its log-probs would differ from the model's own"
    trial = functools.cache(lambda: _trial(model, plan, spelt, device))

    def worst(experiment: Callable[..., float], *arguments: Any) -> float:
        nonlocal reason
        try:
            error = experiment(*arguments)
        except Exception as failure:  # an unknown model can fail in any way; padded rows then serve
            reason, error = readings.describe(failure), math.inf
        return ranks.largest(error) if plan.sharded else error

    def read_own() -> float:
        trial()
        return 0.0

    def compare(treatment: Treatment) -> float:
        batch, own = trial()
        scores = scorer.score(model, replace(plan, media=treatment), batch, Request())
        if scores.tier != "packed":
            raise Unsupported(scores.reason)
        return readings.relative_error(scores["log_probs"][batch.scored[:, 1:]], own, LEAST_SPREAD)

    if not worst(read_own):
        # The best decides, because half precision's tolerance could hide the difference between two.
        errors = {one: worst(compare, one) for one in _treatments(language_model, plan, spelt)}
        best = min(errors, key=errors.__getitem__)
        if errors[best] < plan.tolerance:
            return replace(plan, media=best)
    held = "images" if spelt.pictures else ", ".join([*spelt.marks, *spelt.empty])
    return replace(plan, tier="rows", reason=f"when packed with {held}, {reason}")


def _treatments(language_model: Any, plan: Plan, spelt: Spelling) -> list[Treatment]:
    plain = Treatment(spelt.kind)
    if not spelt.pictures:
        return [plain]
    if positions.has_axes(language_model):
        return [replace(plain, has_axes=True), plain]
    rules = [TwoWayRule()]
    if plan.traits.window is not None:
        rules += [TwoWayRule(beyond_window=True), TwoWayRule(only_with_window=True)]
    return [plain, *(replace(plain, two_way=rule) for rule in rules)]


def _trial(model: nn.Module, plan: Plan, spelt: Spelling, device: torch.device) -> tuple[Batch, Tensor]:
    """Two rows with the same pictures and one with others, and the model's own log-probs for them."""
    language_model = models.language_model(model)
    padding = np.full(0 if plan.lone_rows_see_padding else _MARGIN, -1)
    spelt, prompt, other = _prompts(spelt)
    ends = [readings.tiny_batch(language_model, torch.device("cpu"), (end,)) for end in _ENDS]
    starts = np.r_[padding, prompt], np.r_[padding, prompt], other
    width = max(len(start) + len(end) for start, end in zip(starts, _ENDS, strict=True))
    letters, scored = np.full((len(ends), width), -1), np.zeros((len(ends), width), bool)
    own = []
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        place = slice(len(start), len(start) + end.scored.shape[1])
        letters[row, : place.stop], scored[row, place] = np.r_[start, end.input_ids[0]], end.scored[0]
        if row == 0 and spelt.image_token < plan.vocabulary:
            scored[row, np.flatnonzero(start >= FIRST_LETTER)[1:][:_READ_IN_PICTURE]] = True
        # A row at a time, and only the logits that are read: the trial must not be the run's peak.
        inputs = _inputs(spelt, letters[row : row + 1, : place.stop], device)
        columns = torch.from_numpy(np.flatnonzero(scored[row])).to(device)
        with _keeping_offsets(language_model):
            logits = model(
                **inputs, logits_to_keep=columns - 1, **passes.quiet_options(language_model)
            ).logits
        logits = logits[0] if logits.shape[1] == len(columns) else logits[0, columns - 1]
        own.append(logits.to(device).float().log_softmax(-1).gather(1, inputs["input_ids"][0, columns, None]))
    inputs = _inputs(spelt, letters, device)
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
    again = spelling.read(language_model, ids, mask, inputs)
    return Batch(ids, mask, torch.from_numpy(scored).to(device), inputs, spelling=again), torch.cat(own)[:, 0]


def _prompts(spelt: Spelling) -> tuple[Spelling, np.ndarray, np.ndarray]:
    """The stretch of one row that holds its pictures, and the like with another picture."""
    spans = [(row, at) for row in spelt.letters if len(at := np.flatnonzero(row >= FIRST_LETTER))]
    if not spans:
        return spelt, np.zeros(0, np.int64), np.zeros(0, np.int64)
    # The longest picture, which shows what a sliding window does in it; then the shortest stretch.
    lengths, window = np.diff(spelt.starts), spelt.exceeds_window
    row, at = min(spans, key=lambda s: (-window * lengths[spelt.owners(s[0][s[1]])].max(), np.ptp(s[1])))
    prompt = row[max(0, at[0] - _MARGIN) : at[-1] + 2]
    owner = int(spelt.owners(row[at[0]]))
    first = spelt.pictures[owner]
    negative = replace(first, tensors=first.tensors | {pictures.PIXELS: 1 - first.pixels})
    other = np.where(spelt.owners(prompt) == owner, prompt - spelt.starts[owner] + spelt.starts[-1], prompt)
    if spelt.several and len(spelt.shown(prompt)) == 1:  # the trial's rows are no larger than the batch's
        other = np.r_[other, prompt]
    starts = np.append(spelt.starts, spelt.starts[-1] + lengths[owner])
    return replace(spelt, pictures=[*spelt.pictures, negative], starts=starts), prompt, other


def _inputs(spelt: Spelling, letters: np.ndarray, device: torch.device) -> dict[str, Tensor]:
    """What a processor would give for these rows, in which padding is -1."""
    tables = {"input_ids": spelt.ids(letters.clip(min=0)), "attention_mask": letters >= 0}
    tables |= spelt.token_types(letters)
    images = pictures.joined(spelt.shown(letters)) if spelt.pictures else spelt.empty
    return {name: torch.from_numpy(table).long().to(device) for name, table in tables.items()} | images


def _keeping_offsets(language_model: Any) -> Any:
    """Qwen's models remember from a pass how far its pictures moved the positions."""
    holder = models.holder_of(language_model, "rope_deltas")
    return overriding_all([] if holder is None else [(holder, "rope_deltas", holder.rope_deltas)])
