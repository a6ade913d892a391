"""Try a model's packed pass on each kind of batch with images or token types, before that kind is packed.

Only a processor knows what images a model takes, so the probe uses those of one row of the batch.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core import state
from regraft.core.changes import overriding_all
from regraft.engine.attention.bidirectional import BidirectionalRule
from regraft.engine.errors import Unsupported
from regraft.engine.isolation import CPU
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model.distributed import any_rank, max_of_ranks, min_of_ranks
from regraft.engine.model.protocols import Inputs, LanguageModel
from regraft.engine.model.wrappers import part_with, unwrap, without_ddp
from regraft.engine.packing import vision_encoder
from regraft.engine.packing.images import FIRST_IMAGE_KEY, PIXELS, PrefixKeys, prefix_keys
from regraft.engine.probe import readings
from regraft.engine.probe.agreement import LEAST_SPREAD
from regraft.engine.probe.search import Experiments
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.forward import plain_options
from regraft.engine.scoring.plan import MediaPlan, Plan

_ENDS = "0abcdef", "0ghijk", "12xyzab"  # of the three rows, in the notation of `readings.tiny_batch`
_MARGIN = 2  # tokens of padding, and of text before an image, where some families look for a sign
_READ_IN_IMAGE = 6  # its first tokens show best whether they see the later ones


class _Plans(dict[tuple[Plan, Hashable], Plan]):
    """One model's plans for text, each as it is for one kind of batch."""


def prepare(model: nn.Module, plan: Plan, batch: Batch) -> tuple[Plan, Batch]:
    """The plan and the batch, made ready for its media. If the model is sharded, all ranks call this."""
    language_model, device = unwrap(model), batch.input_ids.device
    has_media = batch.media or hasattr(language_model.config, "vision_config")
    if plan.tier != "packed" or plan.pads_attention or not has_media:
        return plan, batch
    keys, reason = None, "the ranks' batches differ in what they hold"
    try:
        if batch.media:
            keys = prefix_keys(language_model, batch.input_ids, batch.attention_mask, batch.media)
    except Unsupported as failure:
        reason = f"the batch has {', '.join(sorted(batch.media))}, and {failure}"
    plans = state.part(language_model, _Plans)
    tries = keys is not None and (plan, keys.kind) not in plans
    if plan.is_sharded and any_rank(tries):  # they must all make the same passes
        holds = -1 if keys is None else int(bool(keys.images))
        tries = min_of_ranks(holds) == max_of_ranks(holds)
    if keys is not None and tries:
        with readings.undisturbed(without_ddp(model), device), torch.no_grad():
            plans.setdefault((plan, keys.kind), _search(without_ddp(model), plan, keys, device))
    if not batch.media:
        return plan, batch
    if keys is None or (plan, keys.kind) not in plans:
        return replace(plan, tier="rows", reason=reason), batch
    return plans[plan, keys.kind], replace(batch, prefix_keys=keys)


def _search(model: nn.Module, plan: Plan, keys: PrefixKeys, device: torch.device) -> Plan:
    experiments = Experiments(plan.is_sharded)
    experiments.failure = "its log-probs would differ from the model's own"

    def difference(media: MediaPlan, batch: Batch, own: Tensor) -> float:
        scores = scorer.score(model, replace(plan, media=media), batch, Request())
        if scores.reason:
            raise Unsupported(scores.reason)
        return readings.relative_error(scores["log_probs"][batch.scored[:, 1:]], own, LEAST_SPREAD)

    if sample := experiments.finding(lambda: _sample(model, plan, keys, device)):
        # The best decides, because half precision's tolerance could hide the difference between two.
        candidates = _candidates(unwrap(model), plan, keys)
        errors = {one: experiments.error(functools.partial(difference, one, *sample)) for one in candidates}
        if errors[best := min(errors, key=errors.__getitem__)] < plan.tolerance:
            return replace(plan, media=best)
    held = "images" if keys.images else ", ".join([*keys.marks_images, *keys.given])
    return replace(plan, tier="rows", reason=f"when packed with {held}, {experiments.failure}")


def _candidates(model: LanguageModel, plan: Plan, keys: PrefixKeys) -> list[MediaPlan]:
    plain, rules = MediaPlan(keys.kind), [BidirectionalRule()]
    if not keys.images:
        return [plain]
    if vision_encoder.has_mrope(model):
        return [replace(plain, has_mrope=True), plain]
    if plan.info.sliding_window is not None:
        rules += [BidirectionalRule(beyond_window=True), BidirectionalRule(only_with_window=True)]
    return [plain, *(replace(plain, bidirectional=rule) for rule in rules)]


def _sample(model: nn.Module, plan: Plan, keys: PrefixKeys, device: torch.device) -> tuple[Batch, Tensor]:
    """Two rows with the same images and one with others, and the model's own log-probs for them."""
    language_model, padding = unwrap(model), np.full(0 if plan.lone_rows_see_padding else _MARGIN, -1)
    keys, prompt, other = _prompts(keys)
    ends = [readings.tiny_batch(language_model, CPU, (end,)) for end in _ENDS]
    starts = np.r_[padding, prompt], np.r_[padding, prompt], other
    width = max(len(start) + len(end) for start, end in zip(starts, _ENDS, strict=True))
    table, scored, own = np.full((len(ends), width), -1), np.zeros((len(ends), width), bool), []
    holder = part_with(language_model, "rope_deltas")  # Qwen's models remember how far images moved positions
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        stop = len(start) + end.width
        table[row, :stop], scored[row, len(start) : stop] = np.r_[start, end.input_ids[0]], end.scored[0]
        if row == 0 and keys.image_token < plan.vocabulary:
            scored[row, np.flatnonzero(start >= FIRST_IMAGE_KEY)[1:][:_READ_IN_IMAGE]] = True
        # A row at a time, and only the logits that are read: the probe must not be the run's peak.
        inputs = _inputs(keys, table[row : row + 1, :stop], device)
        columns = torch.from_numpy(np.flatnonzero(scored[row])).to(device)
        with overriding_all([(holder, "rope_deltas", holder.rope_deltas)] if holder else []):
            logits = model(**inputs, logits_to_keep=columns - 1, **plain_options(language_model)).logits
        logits = logits[0] if logits.shape[1] == len(columns) else logits[0, columns - 1]
        own.append(logits.to(device).float().log_softmax(-1).gather(1, inputs["input_ids"][0, columns, None]))
    media = _inputs(keys, table, device)
    ids, mask = media.pop("input_ids"), media.pop("attention_mask")
    again = prefix_keys(language_model, ids, mask, media)
    batch = Batch(ids, mask, torch.from_numpy(scored).to(device), media, prefix_keys=again)
    return batch, torch.cat(own)[:, 0]


def _prompts(keys: PrefixKeys) -> tuple[PrefixKeys, np.ndarray, np.ndarray]:
    """The stretch of one row that holds its images, and the like with another image."""
    spans = [(row, at) for row in keys.table if len(at := np.flatnonzero(row >= FIRST_IMAGE_KEY))]
    if not spans:
        return keys, np.zeros(0, np.int64), np.zeros(0, np.int64)
    # The longest image, which shows what a sliding window does in it; then the shortest stretch.
    lengths, window = np.diff(keys.starts), keys.exceeds_window
    row, at = min(spans, key=lambda s: (-window * lengths[keys.image_of(s[0][s[1]])].max(), np.ptp(s[1])))
    prompt, number = row[max(0, at[0] - _MARGIN) : at[-1] + 2], int(keys.image_of(row[at[0]]))
    first = keys.images[number]
    negative = replace(first, tensors=first.tensors | {PIXELS: 1 - first.pixels})
    other = np.where(keys.image_of(prompt) == number, prompt - keys.starts[number] + keys.starts[-1], prompt)
    if keys.has_several and len(keys.images_in(prompt)) == 1:  # these rows are no larger than the batch's
        other = np.r_[other, prompt]
    starts = np.append(keys.starts, keys.starts[-1] + lengths[number])
    return replace(keys, images=[*keys.images, negative], starts=starts), prompt, other


def _inputs(keys: PrefixKeys, table: np.ndarray, device: torch.device) -> Inputs:
    """What a processor would give for these rows, in which padding is -1."""
    tables = {"input_ids": keys.token_ids(table.clip(min=0)), "attention_mask": table >= 0}
    tables |= keys.token_types(table)
    on_device = {name: torch.from_numpy(values).long().to(device) for name, values in tables.items()}
    return on_device | keys.inputs_for(keys.images_in(table))
