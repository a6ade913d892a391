"""Score a batch as a plan says: packed if this batch allows it, else as padded rows."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine import devices, models, ranks
from regraft.engine.attention.packed import KeyStore, PackedAttention
from regraft.engine.head import support
from regraft.engine.head.softmax import Request
from regraft.engine.layers.fusion import Recipe
from regraft.engine.packing import lending
from regraft.engine.packing.layout import Layout, Row, pack
from regraft.engine.scoring import costs, passes, ties
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.plan import Plan

_FIRST = np.zeros(1, np.int64)


def score(
    model: nn.Module,
    plan: Plan,
    batch: Batch,
    request: Request,
    lender: KeyStore | None = None,
    lend: bool = False,
) -> Scores:
    """With `lend`, the scores keep those of their prompts' keys that fit and pay, for a later call without
    gradients to borrow.
    """
    reason = obstacle(plan, batch)
    # ZeRO 1 and 2 add up the ranks' gradients in the order in which they come, and fusing changes that order.
    if plan.sharded and plan.fusion.kinds and torch.is_grad_enabled() and ranks.anyone(reason is not None):
        plan = dataclasses.replace(plan, fusion=Recipe())
    splits = reason is None and _splits(model, plan, batch)
    if plan.sharded and batch.idle is not None:  # the number of passes must be the same on all ranks
        splits = not ranks.anyone(reason is not None) and ranks.anyone(splits)
    if reason is not None:
        return dataclasses.replace(_score_rows(model, plan, batch, request), reason=reason)

    _, attended, predicts, idle = batch.on_host
    needed = np.asarray((attended if batch.aux_loss else predicts).any(1))
    if lender and lender.pixels is not _pixels(batch):
        lender = None
    if not splits:
        layout = _layout(plan, batch, needed, lender)
        store = _store(model, plan, batch, layout) if lend else None
        request = _with_room(request, model, plan, batch, _length(layout), store or lender)
        part = _packed_pass(model, plan, batch, needed, layout, request, lender, store)
        scores = _assemble(plan, batch, [(needed, part)], "packed", len(layout.tokens))
        return dataclasses.replace(scores, keys=store)
    live, idle = needed & ~idle, needed & idle
    layout = _layout(plan, batch, live, None)
    store = _store(model, plan, batch, layout, batch.rows(idle, plan.counts_padding(predicts.shape[1])))
    request = _with_room(request, model, plan, batch, _length(layout), store)
    first = _packed_pass(model, plan, batch, live, layout, request, None, store)
    rest = _layout(plan, batch, idle, store)
    with torch.no_grad():
        second = _packed_pass(models.without_ddp(model), plan, batch, idle, rest, request, store, None)
    tokens = len(layout.tokens) + len(rest.tokens)
    scores = _assemble(plan, batch, [(live, first), (idle, second)], "packed", tokens)
    return dataclasses.replace(scores, idle_rows=int(idle.sum()))


def obstacle(plan: Plan, batch: Batch) -> str | None:
    """Why this batch cannot be packed, if it cannot."""
    if plan.tier != "packed":
        return plan.reason
    limit, width = plan.traits.packs_up_to, batch.input_ids.shape[1]
    if max(width, batch.on_host[1].sum() + 1) > limit:
        return f"its attention changes beyond {limit} tokens"
    if plan.lone_rows_see_padding and batch.stock_size == width and not batch.on_host[1][:, 0].all():
        return "its convolution or state-space layers read the left padding of a batch of one row"
    return batch.obstacle_to_packing() or _obstacle_in_media(plan, batch)


def packed_tokens(plan: Plan, batch: Batch) -> int:
    return len(_layout(plan, batch, np.asarray(batch.on_host[2].any(1)), None).tokens)


def _obstacle_in_media(plan: Plan, batch: Batch) -> str | None:
    spelling, treatment = batch.spelling, plan.media
    if spelling is None:
        return None
    if treatment is None or treatment.kind != spelling.kind:
        return "the model has not been tried on such images"
    if treatment.two_way and spelling.touching:
        return "two pictures with no token between them see each other"
    if treatment.has_axes and plan.traits.width_matters(batch.input_ids.shape[1]):
        return "its rotary frequencies follow the positions in its pictures"
    return None


def _splits(model: nn.Module, plan: Plan, batch: Batch) -> bool:
    if plan.traits.draws_per_pass:
        return False
    # An expert that only idle rows reach would get no gradient, where the optimizer expects zeros.
    if not torch.is_grad_enabled() or batch.aux_loss or plan.traits.has_experts:
        return False
    _, attended, predicts, idle = batch.on_host
    if not predicts[idle].any():
        return False
    sizes, device = costs.of(model), batch.input_ids.device
    if sizes.repays_split(device, int(predicts[idle].sum())):
        return True
    if not sizes.repays_split(device, int(attended[idle].sum())):
        return False
    needed = np.asarray(predicts.any(1))  # it turns on the prompts, which live rows may need too
    whole, live = (len(_layout(plan, batch, rows, None).tokens) for rows in (needed, needed & ~idle))
    return sizes.repays_split(device, whole - live)


def _length(layout: Layout) -> int:
    return len(layout.tokens) + len(layout.borrowed)


def _with_room(
    request: Request, model: nn.Module, plan: Plan, batch: Batch, tokens: int, keys: KeyStore | None
) -> Request:
    if request.room == math.inf:  # stock's head holds more than ours ever does
        return request
    sizes = costs.of(model)
    # Beside a mixer there may be no MLP, and so none of its tensors to free.
    room = sizes.freed(batch.stock_size, tokens, torch.is_grad_enabled() and not plan.mixers)
    return dataclasses.replace(request, room=room - (sizes.key_bytes(len(keys.kept)) if keys else 0))


def _store(
    model: nn.Module, plan: Plan, batch: Batch, layout: Layout, borrowers: list[Row] | None = None
) -> KeyStore | None:
    # A balancing loss needs every token, and these keys may have the frequencies of another width.
    # A mixer needs more of a prefix than its keys.
    if batch.aux_loss or plan.mixers or plan.traits.rope_follows_length:
        return None
    sizes, device = costs.of(model), batch.input_ids.device
    most = sizes.most_keys(
        batch.stock_size,
        len(layout.tokens),
        len(layout.reads),
        torch.is_grad_enabled(),
        plan.trims_last_layer,
    )
    lengths, tokens = lending.prefixes(layout, borrowers, most)
    spares_tower = tokens > 0 and _pixels(batch) is not None  # a picture that is borrowed is not encoded
    if not (spares_tower or sizes.repays_loan(device, tokens)):
        return None
    store = KeyStore.for_prefixes(layout, lengths, device)
    store.pixels = _pixels(batch)
    return store


def _pixels(batch: Batch) -> Tensor | None:
    return batch.spelling.source if batch.spelling else None


def _layout(plan: Plan, batch: Batch, chosen: np.ndarray, lender: KeyStore | None) -> Layout:
    width = batch.input_ids.shape[1]
    rows = batch.rows(chosen, plan.counts_padding(width))
    any_token = batch.letters.min(keepdims=True)[0]  # but none of a picture
    if not any(len(row.reads) for row in rows):  # all weights still get a gradient, of zeros
        rows.append(Row(any_token, 0, _FIRST))
    if plan.traits.width_matters(width):
        rows.append(Row(any_token, width - 1))  # the frequencies are then those of the padded batch
    layout = pack(rows, lender.loans if lender and not batch.aux_loss else ())
    if batch.aux_loss:
        for path in layout.paths[int(chosen.sum()) :]:
            layout.copies[path] -= 1  # the extra rows are no part of the balancing loss
    return layout


def _packed_pass(
    model: nn.Module,
    plan: Plan,
    batch: Batch,
    chosen: np.ndarray,
    layout: Layout,
    request: Request,
    lender: KeyStore | None,
    store: KeyStore | None,
) -> passes.Pass:
    device = batch.input_ids.device
    attention = PackedAttention(layout, plan.window_of, lender)
    attention.keep_in = store
    places = np.stack([np.zeros_like(layout.reads), layout.reads])
    reads, targets = _reads_and_targets(plan, batch, chosen, places)
    with passes.packed_inputs(
        models.language_model(model), plan, attention, device, batch.aux_loss, batch.spelling
    ) as inputs:
        return passes.run(model, plan, inputs, reads, targets, request)


def _score_rows(model: nn.Module, plan: Plan, batch: Batch, request: Request) -> Scores:
    _, attended, predicts, _ = batch.on_host
    width = batch.input_ids.shape[1]
    length_matters = width > plan.traits.packs_up_to or width >= plan.traits.plain_positions_up_to
    draws = plan.traits.has_dropout and model.training  # the same shapes give stock's random draws
    if plan.trims_columns and not (batch.media or length_matters or draws):
        width = int(np.flatnonzero((attended | predicts).any(0)).max(initial=0)) + 1
    inputs = {"input_ids": batch.input_ids[:, :width], "attention_mask": batch.attention_mask[:, :width]}
    inputs |= batch.media | passes.quiet_options(models.language_model(model), batch.aux_loss)
    everyone = np.ones(len(predicts), bool)
    places = np.stack(predicts.nonzero() if predicts.any() else [_FIRST, _FIRST])
    reads, targets = _reads_and_targets(plan, batch, everyone, places)
    request = _with_room(request, model, plan, batch, len(predicts) * width, None)
    part = passes.run(model, plan, inputs, reads, targets, request)
    return _assemble(plan, batch, [(everyone, part)], "rows", len(predicts) * width)


def _reads_and_targets(plan: Plan, batch: Batch, chosen: np.ndarray, places: np.ndarray) -> list[Tensor]:
    tokens, _, predicts, _ = batch.on_host
    device, (rows, columns) = batch.input_ids.device, (predicts & chosen[:, None]).nonzero()
    targets = tokens[rows, columns + 1] if len(rows) else _FIRST
    if batch.support is None or not len(rows):
        return devices.upload_all(device, places, targets)
    from_the_end = columns + 1 - tokens.shape[1]
    reads, on_device, *index = devices.upload_all(device, places, targets, rows, from_the_end)
    return [reads, support.attach(on_device, batch.support[tuple(index)], plan.vocabulary)]


def _assemble(
    plan: Plan, batch: Batch, parts: list[tuple[np.ndarray, passes.Pass]], tier: str, tokens: int
) -> Scores:
    predicts, first = batch.on_host[2], parts[0][1]
    slots, offset = np.zeros(predicts.shape, np.int64), 1
    for chosen, part in parts:
        places = predicts & chosen[:, None]
        slots[places] = offset + np.arange(places.sum())
        offset += len(part.values["log_probs"])
    values = {
        name: torch.cat([value.new_zeros(1), *(part.values[name] for _, part in parts)])
        for name, value in first.values.items()
    }
    if tier == "packed":
        on_device, values = ties.tied(batch, slots, values)
    else:
        on_device = devices.upload(np.pad(slots, ((0, 0), (first.extra_columns, 0))), batch.input_ids.device)
    return Scores(values, on_device, tier, vocabulary=plan.vocabulary, aux_loss=first.aux_loss, tokens=tokens)
