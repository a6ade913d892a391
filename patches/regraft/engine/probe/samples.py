"""A few rows of a real batch, read by the model's own code or by a plan, with the weights as they are now."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.changes import substituting
from regraft.engine.device import autocasts, upload_all
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model.wrappers import unwrap
from regraft.engine.probe import readings
from regraft.engine.scoring import classifier, scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.classifier import PooledBatch
from regraft.engine.scoring.forward import plain_options
from regraft.engine.scoring.plan import Plan

_MOST_SCORED = 24  # tokens. With a wide vocabulary, their logits can be a run's peak
_LEAST_WIDTH = 8
_MOVED = 0.05  # the range of a weight that stands in for zeros


@dataclass(frozen=True)
class Reading:
    values: Tensor  # log-probs, or a classifier's scores
    gradients: dict[str, Tensor]  # a sketch for each kind of trained weight, over all layers
    draws: bool  # it took random numbers


def take(model: nn.Module, batch: Batch, most_tokens: float) -> Batch:
    """Rows that show padding and a shared prefix: whole if they fit, and else their first tokens.

    A batch with images stays whole, since only its processor knows which images are whose.
    """
    ids, attended, predicts, _ = batch.host
    lengths, device = attended.sum(1), batch.input_ids.device
    if not batch.media:
        if lengths.max() < 2:  # a sharded model's other ranks still need this one's passes
            return take(model, _like(batch, readings.tiny_batch(unwrap(model), device)), most_tokens)
        padding = batch.padding_token if isinstance(batch, PooledBatch) else None
        rows = _telling_rows(ids, attended)
        rows = rows if len(rows) * batch.width <= most_tokens else list(dict.fromkeys([rows[0], rows[-1]]))
        if len(rows) * batch.width <= most_tokens:
            ids, attended = ids[rows], attended[rows]
        else:
            width = int(max(_LEAST_WIDTH, min(most_tokens // 2, batch.width)))
            ids, attended = _beginnings(
                ids[[rows[0], rows[-1]]], attended[[rows[0], rows[-1]]], width, padding
            )
        predicts = np.pad(attended[:, :-1] & attended[:, 1:], ((0, 0), (0, 1)))
    places, scored = np.flatnonzero(predicts), np.zeros_like(attended)
    scored.flat[places[:: -max(1, math.ceil(len(places) / _MOST_SCORED))] + 1] = True
    tokens, mask, wanted = upload_all(device, ids, attended.astype(np.int64), scored)
    return _like(batch, Batch(tokens, mask, wanted != 0))


def _like(batch: Batch, rows: Batch) -> Batch:
    batch = replace(batch, input_ids=rows.input_ids, attention_mask=rows.attention_mask, scored=rows.scored)
    return replace(batch, no_grad_rows=None, support_ids=None, stock_tokens=None)


def _telling_rows(ids: np.ndarray, attended: np.ndarray) -> list[int]:
    """The longest row, the shortest, and last the one that begins most like the longest."""
    lengths = np.where(attended.any(1), attended.sum(1), -1)
    longest = int(lengths.argmax())
    others = [row for row in np.argsort(lengths).tolist() if row != longest and lengths[row] > 0]
    if not others:
        return [longest]
    shared = (np.cumprod(ids == ids[longest], axis=1) * attended).sum(1)
    return list(dict.fromkeys([longest, others[0], max(others, key=shared.__getitem__)]))


def _beginnings(
    ids: np.ndarray, attended: np.ndarray, width: int, padding: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Of two rows. The second is a quarter shorter, and is padded on the side on which it was."""
    width = min(width, int(attended[0].sum()))
    if padding is None:
        padding = int(ids.flat[attended.argmin()])
    table, mask = np.full((2, width), padding), np.zeros((2, width), bool)
    for row, most in enumerate((width, width - width // 4)):
        tokens = ids[row][attended[row]][:most]
        start = width - len(tokens) if row and not attended[:, 0].all() else 0
        table[row, start : start + len(tokens)], mask[row, start : start + len(tokens)] = tokens, True
    return table, mask


def read(model: nn.Module, rows: Batch, plan: Plan | None, gradients: bool, nudged: bool = False) -> Reading:
    """By the plan, or else by the model's own code. `nudged` makes every layer round in another way."""
    device = rows.input_ids.device
    with ExitStack() as stack:
        has_drawn = stack.enter_context(readings.undisturbed(model, device, keeps_mode=True))
        stack.enter_context(torch.set_grad_enabled(gradients))
        sketches = stack.enter_context(_sketching(model)) if gradients else {}
        if nudged:
            stack.enter_context(unwrap(model).get_input_embeddings().register_forward_hook(_nudge))
        values = (_own(model, rows) if plan is None else _ours(model, plan, rows)).float().flatten()
        if values.requires_grad:
            (values * torch.linspace(1, 2, len(values), device=values.device)).sum().backward()
        draws = has_drawn()
    kinds = defaultdict(list)
    for name, sketch in sketches.items():
        kinds[re.sub(r"\.\d+\.", ".*.", name)].append(sketch.to(device))
    return Reading(
        values.detach().cpu(), {name: torch.cat(parts).cpu() for name, parts in kinds.items()}, draws
    )


def _ours(model: nn.Module, plan: Plan, rows: Batch) -> Tensor:
    if isinstance(rows, PooledBatch):
        return classifier.classify(model, plan, rows)[0].logits
    scores = scorer.score(model, plan, rows, Request())
    return scores["log_probs"][:, 1 - rows.width :][rows.scored[:, 1:]]


def _own(model: nn.Module, rows: Batch) -> Tensor:
    language_model = unwrap(model)
    inputs = {"input_ids": rows.input_ids, "attention_mask": rows.attention_mask, **rows.media}
    inputs |= plain_options(language_model, rows.aux_loss)
    if isinstance(rows, PooledBatch):
        return model(**inputs).logits

    def only_scored(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        hidden = args[0][:, -rows.width : -1]  # an adapter may have put virtual tokens first
        return hidden[rows.scored[:, 1:].to(hidden.device)][None]

    with language_model.get_output_embeddings().register_forward_pre_hook(only_scored):
        logits = model(**inputs).logits[0]
    targets = rows.input_ids[rows.scored].to(logits.device)
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def _nudge(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
    last_bit = math.inf if autocasts(embedded.device) else 2 * torch.finfo(embedded.dtype).eps
    return readings.nudged(embedded, min(last_bit, readings.HALF_LAST_BIT))


@contextmanager
def _sketching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Put a new leaf in the place of each trained weight, so that no `.grad` and no hook of DDP's is touched.

    A weight of zeros, such as a new adapter's, would hide what its layer does, so its leaf has moved.
    Each gradient is summed over its shorter side with fixed signs as it arrives, and is then freed.
    """
    trained = {w: name for name, w in unwrap(model).named_parameters() if w.requires_grad}
    trained = {w: name for name, w in model.named_parameters() if w.requires_grad} | trained
    # An expert that no token reaches gets no gradient, which counts as zeros.
    sketches = {name: torch.zeros(_as_table(w).shape[1], device=w.device) for w, name in trained.items()}

    @functools.cache
    def signs(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.arange(1, length + 1, device=device).square().sin().sign().to(dtype)

    def reduce(name: str, leaf: Tensor) -> None:
        if leaf.grad is not None:
            table, leaf.grad = _as_table(leaf.grad.to_dense()), None
            sketches[name] += signs(len(table), table.device, table.dtype) @ table

    is_zero = [not weight.any() for weight in trained]
    leaves = {
        w: nn.Parameter(_moved(w) if zero else w.detach()) for w, zero in zip(trained, is_zero, strict=True)
    }
    for weight, leaf in leaves.items():
        leaf.register_post_accumulate_grad_hook(functools.partial(reduce, trained[weight]))
    try:
        for weight in leaves:
            weight.requires_grad_(False)  # a layer may hold it in another place too
        with substituting((module._parameters for module in model.modules()), leaves):
            yield sketches
    finally:
        for weight in leaves:
            weight.requires_grad_()
        torch.clear_autocast_cache()


def _moved(zeros: Tensor) -> Tensor:
    places = torch.arange(zeros.numel(), device=zeros.device)
    return (places.square().remainder(1009) / 1009 - 0.5).mul(_MOVED).to(zeros.dtype).view(zeros.shape)


def _as_table(weight: Tensor) -> Tensor:
    """[shorter side, longer side]."""
    table = weight.detach().reshape(-1, weight.shape[-1] if weight.ndim else 1)
    return table.T if table.shape[0] > table.shape[1] else table
