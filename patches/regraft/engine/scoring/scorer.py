"""Score a batch as a plan says: packed if this batch allows it, else as padded rows."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import overriding_all
from regraft.engine.attention import dispatch
from regraft.engine.attention.packed import PrefixCache
from regraft.engine.device import kernels_of, upload, upload_all
from regraft.engine.kernels.fusion import FusionPlan
from regraft.engine.kernels.logprobs import Request, Values
from regraft.engine.model.distributed import any_rank
from regraft.engine.model.protocols import Inputs
from regraft.engine.model.wrappers import unwrap, without_ddp
from regraft.engine.packing import balancing
from regraft.engine.packing.images import TOKEN_TYPES
from regraft.engine.packing.prefix_tree import Layout, Row, number_prefixes, pack, prefixes_to_cache
from regraft.engine.packing.tokenwise import DistinctTokens, TokenwiseModules
from regraft.engine.scoring import cost_model, forward, headroom
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.lm_head import LogProbHead, with_candidates
from regraft.engine.scoring.plan import Plan

_FIRST = np.zeros(1, np.int64)
_OF_THE_TARGET = {"log_probs", "is_top1"}


@dataclass(frozen=True)
class _Part:
    """One pass's share of a batch's scores."""

    rows: np.ndarray  # [rows]: which it has scored
    values: Values
    result: forward.Pass
    tokens: int


def score(
    model: nn.Module,
    plan: Plan,
    batch: Batch,
    request: Request,
    reuse: PrefixCache | None = None,
    cache_prefixes: bool = False,
) -> Scores:
    """The requested values for each scored token.

    With `cache_prefixes`, the scores keep those of their prompts' keys and values that fit and pay, which a
    later call without gradients can `reuse`. A call with gradients can reuse only a `TrainedPrefix`.
    """
    reason = obstacle(plan, batch)
    # ZeRO 1 and 2 add up the ranks' gradients in the order in which they come, and fusing changes that order.
    if plan.is_sharded and plan.fusion.kinds and torch.is_grad_enabled() and any_rank(reason is not None):
        plan = replace(plan, fusion=FusionPlan())
    splits = reason is None and _skipping_backward_pays(model, plan, batch)
    if plan.is_sharded and batch.no_grad_rows is not None:  # all ranks must make the same number of passes
        splits = not any_rank(reason is not None) and any_rank(splits)
    if reason is not None:
        tokenwise = _tokenwise(plan, batch)
        scores = _assemble(plan, batch, [_padded_pass(model, plan, batch, request, tokenwise)], "rows")
        return replace(scores, tier="packed" if tokenwise else "rows", reason=reason)

    needed = batch.needed
    reuse = reuse if reuse and reuse.pixels is _pixels(batch) else None
    if not splits:
        layout = layout_of(plan, batch, needed, reuse)
        cache = _prefix_cache(model, plan, batch, layout) if cache_prefixes else None
        request = _with_spare_bytes(request, model, plan, batch, layout.key_count, cache or reuse)
        part = _packed_pass(model, plan, batch, needed, layout, request, reuse=reuse, fill=cache)
        return replace(_assemble(plan, batch, [part], "packed"), prefix_cache=cache)
    trained, rest = needed & ~batch.host.no_grad_rows, needed & batch.host.no_grad_rows
    layout, later = layout_of(plan, batch, trained, reuse), batch.rows(rest, plan.counts_padding(batch.width))
    fill = None if reuse else _prefix_cache(model, plan, batch, layout, later)
    cache = reuse or fill
    request = _with_spare_bytes(request, model, plan, batch, layout.key_count, cache)
    first = _packed_pass(model, plan, batch, trained, layout, request, reuse=reuse, fill=fill)
    with torch.no_grad():
        layout = layout_of(plan, batch, rest, cache)
        second = _packed_pass(without_ddp(model), plan, batch, rest, layout, request, reuse=cache)
    return replace(_assemble(plan, batch, [first, second], "packed"), no_grad_rows=int(rest.sum()))


def obstacle(plan: Plan, batch: Batch) -> str | None:
    """Why the whole model, its attention included, cannot take this batch packed, if it cannot."""
    if plan.tier != "packed" or plan.pads_attention:
        return plan.reason
    limit, attended, keys = plan.info.max_packed_tokens, batch.host.attended, batch.prefix_keys
    if max(batch.width, attended.sum() + 1) > limit:
        return f"its attention changes beyond {limit} tokens"
    if plan.lone_rows_see_padding and batch.stock_size == batch.width and not attended[:, 0].all():
        return "its convolution or state-space layers read the left padding of a batch of one row"
    if (reason := batch.obstacle_to_packing()) or keys is None:
        return reason
    if plan.media is None or plan.media.kind != keys.kind:
        return "the model has not been tried on such images"
    if plan.media.bidirectional and keys.has_adjacent:
        return "two images with no token between them see each other"
    if plan.media.has_mrope and plan.info.width_matters(batch.width):
        return "its rotary frequencies follow the positions in its images"
    return None


def layout_of(plan: Plan, batch: Batch, chosen: np.ndarray, reuse: PrefixCache | None = None) -> Layout:
    """The packed layout of the `chosen` rows."""
    rows = batch.rows(chosen, plan.counts_padding(batch.width))
    any_token = batch.keys.min(keepdims=True)[0]  # but none of an image
    if not any(len(row.outputs) for row in rows):  # all weights still get a gradient, of zeros
        rows.append(Row(any_token, 0, _FIRST))
    if plan.info.width_matters(batch.width):
        rows.append(Row(any_token, batch.width - 1))  # the frequencies are then those of the padded batch
    layout = pack(rows, reuse.prefixes if reuse and not batch.aux_loss else ())
    for path in layout.paths[int(chosen.sum()) :] if batch.aux_loss else ():
        layout.copies[path] -= 1  # the extra rows are no part of the balancing loss
    return layout


def _packed_pass(
    model: nn.Module,
    plan: Plan,
    batch: Batch,
    chosen: np.ndarray,
    layout: Layout,
    request: Request,
    **caches: PrefixCache | None,
) -> _Part:
    places, device = np.stack([np.zeros_like(layout.outputs), layout.outputs]), batch.input_ids.device
    if plan.trims_last_layer and _must_recompute_last_layer(model, plan, batch, layout, request):
        plan = replace(plan, trims_last_layer=False)
    with (
        forward.packed_inputs(
            unwrap(model),
            plan,
            layout,
            device,
            aux_loss=batch.aux_loss,
            prefix_keys=batch.prefix_keys,
            **caches,
        ) as inputs,
        overriding_all(balancing.by_parts(unwrap(model), layout, batch.parts, device) if batch.parts else []),
    ):
        return _run(model, plan, batch, chosen, inputs, places, request)


def _must_recompute_last_layer(
    model: nn.Module, plan: Plan, batch: Batch, layout: Layout, request: Request
) -> bool:
    """Whether trimming it, which takes it out of its checkpoint, would lift the peak above stock's."""
    is_on_gpu, freed = kernels_of(batch.input_ids.device).is_launch_bound, request.spare_bytes
    if not (is_on_gpu and torch.is_grad_enabled()) or freed == math.inf:
        return False
    sizes, counts = cost_model.of(model), (batch.stock_size, len(layout.tokens), len(layout.outputs))
    if not sizes.checkpoints:
        return False
    if plan.is_sharded:  # all ranks must decide alike, so they take the worst case: every token is scored
        counts, freed = (1, 1, 1), 0
    keeps_scores = "eager" in dispatch.implementations(unwrap(model))  # which the sizes do not count
    fits = not keeps_scores and sizes.holds_last_layer(*counts, freed)
    return not fits and (plan.is_sharded or not headroom.spare_bytes(unwrap(model)))


def _tokenwise(plan: Plan, batch: Batch) -> TokenwiseModules | None:
    """The modules that can take this batch packed, although attention cannot."""
    if plan.tier != "packed" or not plan.tokenwise:
        return None
    is_text = all(name in TOKEN_TYPES and not table.any() for name, table in batch.media.items())
    return plan.tokenwise if is_text else None


def _padded_pass(
    model: nn.Module, plan: Plan, batch: Batch, request: Request, tokenwise: TokenwiseModules | None
) -> _Part:
    attended, predicts, width = batch.host.attended, batch.host.predicts, batch.width
    length_matters = width > plan.info.max_packed_tokens or width >= plan.info.max_plain_position
    draws = plan.info.has_dropout and model.training  # the same shapes give stock's random draws
    if plan.trims_columns and not (batch.media or length_matters or draws):
        width = int(np.flatnonzero((attended | predicts).any(0)).max(initial=0)) + 1
    inputs = {"input_ids": batch.input_ids[:, :width], "attention_mask": batch.attention_mask[:, :width]}
    inputs |= batch.media | forward.plain_options(unwrap(model), batch.aux_loss)
    places = np.stack(predicts.nonzero() if predicts.any() else [_FIRST, _FIRST])
    request = _with_spare_bytes(request, model, plan, batch, len(predicts) * width, None)
    run = functools.partial(_run, model, plan, batch, np.ones(len(predicts), bool), inputs, places, request)
    if tokenwise:
        needed = predicts | attended if batch.aux_loss else predicts
        tokens = DistinctTokens(*(table[:, :width] for table in (batch.host.input_ids, attended, needed)))
        if tokens.pays:
            with overriding_all(tokens.overrides(unwrap(model), tokenwise)):
                return replace(run(), tokens=tokens.count)
    return run()


def _run(
    model: nn.Module,
    plan: Plan,
    batch: Batch,
    chosen: np.ndarray,
    inputs: Inputs,
    places: np.ndarray,
    request: Request,
) -> _Part:
    device, (rows, columns) = batch.input_ids.device, (batch.host.predicts & chosen[:, None]).nonzero()
    following = batch.host.input_ids[rows, columns + 1] if len(rows) else _FIRST
    if batch.support_ids is None or not len(rows):
        on_device, targets = upload_all(device, places, following)
    else:
        on_device, targets, *index = upload_all(device, places, following, rows, columns + 1 - batch.width)
        targets = with_candidates(targets, batch.support_ids[tuple(index)], plan.vocabulary)
    head = LogProbHead(targets, request, plan.transform, plan.vocabulary, plan.is_sharded)
    result = forward.run(model, plan, inputs, on_device, head)
    return _Part(chosen, head.values(result.head), result, inputs["input_ids"].numel())


def _assemble(plan: Plan, batch: Batch, parts: list[_Part], tier: str) -> Scores:
    predicts, first = batch.host.predicts, parts[0]
    slots, offset = np.zeros(predicts.shape, np.int64), 1
    for part in parts:
        places = predicts & part.rows[:, None]
        slots[places] = offset + np.arange(places.sum())
        offset += len(part.values["log_probs"])
    values = {
        name: torch.cat([value.new_zeros(1), *(part.values[name] for part in parts)])
        for name, value in first.values.items()
    }
    if tier == "packed":
        on_device, values = _tie_equal_prefixes(batch, slots, values)
    else:
        on_device = upload(np.pad(slots, ((0, 0), (first.result.virtual_tokens, 0))), batch.input_ids.device)
    tokens = sum(part.tokens for part in parts)
    return Scores(values, on_device, tier, "", plan.vocabulary, first.result.aux_loss, tokens=tokens)


def _tie_equal_prefixes(batch: Batch, slots: np.ndarray, values: Values) -> tuple[Tensor, Values]:
    """Give rows that begin alike the very same values there, as a padded pass does.

    Packed, they can differ in the last digit: a short agreement is not shared, and a matmul rounds each row
    in its own way. A loss that ranks tokens, as by an entropy quantile, would then split a tie.
    """
    prefixes = number_prefixes(np.where(batch.host.attended, batch.keys, -1))
    (rows, columns), everyone = slots.nonzero(), np.arange(len(values["log_probs"]))
    by_slot = np.argsort(slots[rows, columns])
    rows, columns = rows[by_slot], columns[by_slot]

    def lowest_with_same(keys: np.ndarray) -> np.ndarray:  # the lowest serves: later ones may lack gradients
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        lowest = everyone.copy()
        lowest[slots[rows, columns]] = slots[rows, columns][first][group]
        return lowest

    by_context = lowest_with_same(prefixes[rows, columns])
    if np.array_equal(by_context, everyone):
        return upload(slots, batch.input_ids.device), values
    if batch.support_ids is None:  # which are each row's own. The next token need not be attended
        slots = lowest_with_same(prefixes[rows, columns] << 32 | batch.keys[rows, columns + 1])[slots]
    on_device, index = upload_all(batch.input_ids.device, slots, by_context)
    return on_device, {name: x if name in _OF_THE_TARGET else x[index] for name, x in values.items()}


def _skipping_backward_pays(model: nn.Module, plan: Plan, batch: Batch) -> bool:
    """Whether the rows that no gradient will reach should have a pass of their own."""
    # An expert that only those rows reach would get no gradient, where the optimizer expects zeros.
    if not torch.is_grad_enabled() or batch.aux_loss or plan.info.has_experts or plan.info.has_layerdrop:
        return False
    _, attended, predicts, no_grad = batch.host
    if not predicts[no_grad].any():
        return False
    sizes, device = cost_model.of(model), batch.input_ids.device
    if sizes.repays_extra_pass(device, int(predicts[no_grad].sum())):
        return True
    if not sizes.repays_extra_pass(device, int(attended[no_grad].sum())):
        return False
    needed = np.asarray(predicts.any(1))  # it turns on the prompts, which the other rows may need too
    whole, trained = (len(layout_of(plan, batch, rows).tokens) for rows in (needed, needed & ~no_grad))
    return sizes.repays_extra_pass(device, whole - trained)


def _with_spare_bytes(
    request: Request, model: nn.Module, plan: Plan, batch: Batch, tokens: int, cache: PrefixCache | None
) -> Request:
    if request.spare_bytes == math.inf:  # stock's head holds more than ours ever does
        return request
    sizes = cost_model.of(model)
    # Beside a recurrent layer there may be no MLP, and so none of its tensors to free.
    freed = sizes.freed_bytes(batch.stock_size, tokens, torch.is_grad_enabled() and not plan.recurrent_layers)
    return replace(request, spare_bytes=freed - (sizes.kv_bytes(len(cache.tokens)) if cache else 0))


def _prefix_cache(
    model: nn.Module, plan: Plan, batch: Batch, layout: Layout, later: list[Row] | None = None
) -> PrefixCache | None:
    # A balancing loss needs every token, and these keys may have the frequencies of another width.
    # A recurrent layer needs more of a prefix than its keys and values.
    if batch.aux_loss or plan.recurrent_layers or plan.info.has_dynamic_rope:
        return None
    sizes, device = cost_model.of(model), batch.input_ids.device
    counts = batch.stock_size, len(layout.tokens), len(layout.outputs)
    most = sizes.most_cached_tokens(*counts, torch.is_grad_enabled(), plan.trims_last_layer)
    lengths, tokens = prefixes_to_cache(layout, later, most)
    spares_encoder = tokens > 0 and _pixels(batch) is not None  # an image that is reused is not encoded
    if not (spares_encoder or sizes.repays_kv_reuse(device, tokens)):
        return None
    return PrefixCache.for_prefixes(layout, lengths, device, _pixels(batch))


def _pixels(batch: Batch) -> Tensor | None:
    return batch.prefix_keys.pixels if batch.prefix_keys else None
