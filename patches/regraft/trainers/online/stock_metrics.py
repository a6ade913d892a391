"""Log the metrics for the micro-batches that TRL made, not for the regrouped ones.

They are means of micro-batch means. A few clipped tokens in a short micro-batch can triple one.
So the regrouped calls log nothing, and TRL's loss then sees its own micro-batches with the known log-probs.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.core.changes import overriding
from regraft.engine.device import upload
from regraft.trainers.online import micro_batches, progress
from regraft.trainers.online.progress import Regrouped, Values
from regraft.trainers.online.regrouping import Undone, trimmed
from regraft.upstream.trainers import Inputs, OnlineTrainer


def logged_as_stock(trainer: OnlineTrainer, inputs: Inputs, compute: Callable[[Inputs], Tensor]) -> Tensor:
    """TRL's loss of this micro-batch, or of TRL's own in its place if regrouping is undone on the way."""
    now, index = progress.of(trainer), micro_batches.place_in_buffer(trainer, inputs)
    if index is not None and index % micro_batches.in_one_step(trainer) == 0:
        try:
            with overriding(now, "may_undo", True):
                return _logged(trainer, inputs, compute)
        except Undone:
            inputs = trainer._buffered_inputs[index]
    return _logged(trainer, inputs, compute)


def _logged(trainer: OnlineTrainer, inputs: Inputs, compute: Callable[[Inputs], Tensor]) -> Tensor:
    now = progress.of(trainer)
    if not now.regrouped or (index := micro_batches.place_in_buffer(trainer, inputs)) is None:
        return compute(inputs)
    seen: list[Values] = []
    unlogged: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with overriding(trainer, "_metrics", unlogged), overriding(now, "values", seen):
        result = compute(inputs)
    now.regrouped.served[index] = inputs, _each(seen, lambda parts: parts[0].detach()) if seen else None
    together = micro_batches.in_one_step(trainer)
    if (index + 1) % together == 0:
        for part, values in _as_stock_had_them(
            trainer, now.regrouped, range(index + 1 - together, index + 1)
        ):
            with torch.no_grad(), overriding(now, "values", [] if values is None else [values]):
                compute(part)
        now.regrouped.served.clear()
    return result


def _as_stock_had_them(
    trainer: OnlineTrainer, regrouped: Regrouped, block: range
) -> list[tuple[Inputs, Values]]:
    served = [regrouped.served[index] for index in block if index in regrouped.served]
    if regrouped.stock is None or len(served) < len(block) or served[0][1] is None:
        return served
    rows, width = regrouped.stock[0]["completion_ids"].shape
    order = regrouped.order[block.start * rows : block.stop * rows]
    back = upload(np.argsort(order), regrouped.stock[0]["completion_ids"].device)

    def in_stock_order(parts: list[Tensor]) -> Tensor:
        return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts])[back]

    joined = _each([values for _, values in served], in_stock_order)

    def with_values(part: Inputs, start: int) -> tuple[Inputs, Values]:
        columns = part["completion_ids"].shape[1]  # TRL takes other means of a part that is one token wide
        return part, _each([joined], lambda whole: whole[0][start : start + rows, :columns])

    parts = (trimmed(trainer, regrouped.stock[index]) for index in block)
    return [with_values(part, number * rows) for number, part in enumerate(parts)]


def _each(results: list[Values], combine: Callable[[list[Tensor]], Tensor]) -> Values:
    """Combine several results of the log-prob method into one of the same form."""
    if isinstance(results[0], tuple):
        return tuple(_each(list(parts), combine) for parts in zip(*results, strict=True))
    return combine(results) if isinstance(results[0], Tensor) and results[0].ndim == 2 else results[0]
