"""Prompts besides the data loader's: fresh ones to refill a step, and deferred ones to try again."""

import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from datasets import Dataset, IterableDataset

from regraft.core import notices

Example = dict[str, Any]

REROLL_DELAYS = (2, 4)  # generation batches before a prompt's first and second return
MOST_WAITING = 4096  # prompts in each queue
_MOST_SKIPS = 256  # in search of one prompt that the step has not tried


class FreshPrompts:
    """An endless shuffled pass over the data set, apart from the loader's and the same on every rank."""

    def __init__(self, dataset: Dataset | IterableDataset, seed: int, drawn: int = 0) -> None:
        self.drawn = drawn
        self._stream = _shuffled_passes(dataset, seed, drawn)
        self._most_skips = min(len(dataset), _MOST_SKIPS) if hasattr(dataset, "__len__") else _MOST_SKIPS

    def draw(self, count: int, tried: Sequence[Example]) -> list[Example]:
        """Prompts that are not among `tried`, while the data set has any."""
        seen = list(tried)
        for _ in range(count):
            for _ in range(2 * self._most_skips):  # twice, so that it spans a whole pass
                example = {key: value for key, value in next(self._stream).items() if key in tried[0]}
                self.drawn += 1
                if not any(_equal(example, other) for other in seen):
                    break
            seen.append(example)
        return seen[len(tried) :]


class DeferredPrompts:
    """Prompts of uniform groups come back in place of scheduled ones, which then wait their turn."""

    def __init__(
        self, returning: Sequence[tuple[int, int, Example]] = (), postponed: Sequence[Example] = ()
    ) -> None:
        self.returning: list[tuple[int, int, Example]] = list(returning)  # due batch, returns so far, prompt
        self.postponed = deque(postponed)

    def schedule(self, scheduled: list[Example], now: int) -> list[tuple[Example, int]]:
        """This batch's prompts, each with the times it has returned. At most half are returns."""
        self.returning.sort(key=lambda entry: entry[0])
        due = [entry for entry in self.returning[: max(1, len(scheduled) // 2)] if entry[0] <= now]
        del self.returning[: len(due)]
        self.postponed.extend(scheduled)
        first_tries = [(self.postponed.popleft(), 0) for _ in range(len(scheduled) - len(due))]
        while len(self.postponed) > MOST_WAITING:
            self.postponed.pop()
            self._overflow("postponed")
        return first_tries + [(example, returns) for _, returns, example in due]

    def defer(self, example: Example, returns: int, now: int) -> None:
        if returns >= len(REROLL_DELAYS):
            return
        if len(self.returning) < MOST_WAITING:
            self.returning.append((now + REROLL_DELAYS[returns], returns + 1, example))
        else:
            self._overflow("returning")

    @staticmethod
    def _overflow(queue: str) -> None:
        notices.count("controls", f"{queue} prompts dropped")
        notices.warn(
            "controls", f"defer_rerolling holds {MOST_WAITING} {queue} prompts, and drops further ones"
        )


def _shuffled_passes(dataset: Dataset | IterableDataset, seed: int, start: int) -> Iterator[Example]:
    if not hasattr(dataset, "__len__"):
        passes = (dataset.shuffle(seed=seed + 1 + number) for number in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(passes), start, None)
    size = len(dataset)
    orders = (random.Random(f"{seed}/{number}").sample(range(size), size) for number in itertools.count())
    return (dataset[index] for index in itertools.islice(itertools.chain.from_iterable(orders), start, None))


def _equal(one: Example, other: Example) -> bool:
    try:
        return one == other
    except (ValueError, RuntimeError):  # a column of arrays has no single truth value
        return bool(one.get("prompt") == other.get("prompt"))
