"""Give rows that begin alike the very same values there, as a padded pass does.

In a packed pass they can differ in the last digit: a short agreement is not shared, and a product rounds each
of its rows in its own way. A loss that ranks tokens, as by an entropy quantile, would then split a tie.
"""

import numpy as np
from torch import Tensor

from regraft.engine import devices
from regraft.engine.head.softmax import Values
from regraft.engine.scoring.batch import Batch

_OF_THE_TARGET = {"log_probs", "is_top1"}


def tied(batch: Batch, slots: np.ndarray, values: Values) -> tuple[Tensor, Values]:
    """The slots on the device, and their values. The lowest slot serves: later ones may lack gradients."""
    tokens, attended = batch.letters, batch.on_host[1]
    prefixes = _prefixes(np.where(attended, tokens, -1))
    rows, columns = slots.nonzero()
    own, count = slots[rows, columns], len(values["log_probs"])
    by_context = _lowest(own, prefixes[rows, columns], count)
    if np.array_equal(by_context, np.arange(count)):
        return devices.upload(slots, batch.input_ids.device), values
    if batch.support is None:  # which is each row's own
        # The next token is told by its id, since it need not be attended.
        pairs = prefixes[rows, columns] << 32 | tokens[rows, columns + 1]
        slots = _lowest(own, pairs, count)[slots]
    on_device, index = devices.upload_all(batch.input_ids.device, slots, by_context)
    return on_device, {name: x if name in _OF_THE_TARGET else x[index] for name, x in values.items()}


def _prefixes(table: np.ndarray) -> np.ndarray:
    """A number for each entry, which two entries share if their rows are equal up to there."""
    order = sorted(range(len(table)), key=lambda row: table[row].tobytes())
    is_new = np.ones(table.shape, bool)
    is_new[1:] = np.logical_or.accumulate(table[order[1:]] != table[order[:-1]], axis=1)
    numbers = np.empty(table.shape, np.int64)
    numbers[order] = is_new.cumsum(0) * table.shape[1] + np.arange(table.shape[1])
    return numbers


def _lowest(slots: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` slots, the lowest one with the same key."""
    order = np.argsort(slots)
    _, first, group = np.unique(keys[order], return_index=True, return_inverse=True)
    lowest = np.arange(count)
    lowest[slots[order]] = slots[order][first][group]
    return lowest
