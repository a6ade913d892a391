"""TRL's readers of logits, for logits that may be lazy. Each takes TRL's own function to fall back on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from regraft.core import authors
from regraft.engine.scoring.lazy_logits import LazyLogits
from regraft.trainers.shared import calls
from regraft.upstream import releases
from regraft.upstream.trainers import Trainer

Stock = Callable[..., Tensor]
Logits = Tensor | LazyLogits


def log_probs(stock: Stock, logits: Logits, index: Tensor, **options: Any) -> Tensor:
    logits = _for_reader(stock, logits)
    if not isinstance(logits, LazyLogits):
        return stock(logits, index, **options)
    if set(options) <= {"temperature", "row_mask"}:
        found = (logits / options.get("temperature", 1.0)).log_probs(index)
        if found is not None:
            return _masked(found, options.get("row_mask"))
    return stock(logits.real("other log-probs"), index, **options)


def labelled_log_probs(stock: Stock, logits: Logits, labels: Tensor) -> Tensor:
    """Where the caller chooses the labels, and has put zero in place of those that it ignores."""
    if isinstance(logits, LazyLogits) and not logits.covers(labels != 0):
        logits = logits.real("other log-probs")
    return log_probs(stock, logits, labels)


def entropy(stock: Stock, logits: Logits) -> Tensor:
    logits = _for_reader(stock, logits)
    if not isinstance(logits, LazyLogits):
        return stock(logits)
    found = logits.entropy()
    return stock(logits.real("entropy")) if found is None else found


def both(
    stock: Stock, logits: Logits, index: Tensor, *, entropy_requires_grad: bool, **options: Any
) -> object:
    logits = _for_reader(stock, logits)
    if isinstance(logits, LazyLogits):
        tempered = logits / options.get("temperature", 1.0)
        found = tempered.log_probs(index), tempered.entropy()
        if set(options) <= {"temperature", "row_mask"} and found[0] is not None and found[1] is not None:
            return _masked(found[0], options.get("row_mask")), _masked(found[1], options.get("row_mask"))
        logits = logits.real("other log-probs")
    return stock(logits, index, entropy_requires_grad=entropy_requires_grad, **options)


def announce_liger(patch: str, trainer: Trainer) -> None:
    if switch := releases.liger_switch(trainer.args):
        calls.stock(patch, f"{switch} sends the loss down TRL's own chunked path. Set {switch}=False")


def _for_reader(reader: Stock, logits: Logits) -> Logits:
    """The tiled head replaces TRL's own readers, but not one that the user has put in their place."""
    if isinstance(logits, LazyLogits) and authors.is_users(reader):
        return logits.real(authors.name(reader))
    return logits


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.masked_fill(mask == 0, 0.0)
