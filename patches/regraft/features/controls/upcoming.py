"""See the data loader's coming batches, also across the end of an epoch, without changing their order."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

_END_OF_EPOCH = object()


class Lookahead:
    """Stands between the Trainer and its epoch iterators."""

    def __init__(self) -> None:
        self._epoch_iterator: object = None
        self._source: Iterator[object] = iter(())
        self._ahead: deque[object] = deque()  # read early, and not yet asked for
        self._handed_out: deque[object] = deque()  # asked for, and not yet trained on

    def feed(self, epoch_iterator: Iterator[object]) -> Iterator[object]:
        """The batches of one optimizer step come from this."""
        if epoch_iterator is not self._epoch_iterator:
            self._epoch_iterator = epoch_iterator
            if any(batch is _END_OF_EPOCH for batch in self._ahead):  # this epoch was opened early
                while self._ahead.popleft() is not _END_OF_EPOCH:
                    pass
            else:
                self._source = epoch_iterator
                self._ahead.clear()
        self._handed_out.clear()
        return self._batches()

    def advance(self) -> int:
        """One micro-batch is being trained on. Returns how many more its optimizer step has."""
        if self._handed_out:
            self._handed_out.popleft()
        return len(self._handed_out)

    def peek(self, distance: int, loader: Iterable[object], epoch: int) -> Any:
        """The batch `distance` after the current one, or None if it is beyond the next epoch."""
        while (
            len(coming := [b for b in (*self._handed_out, *self._ahead) if b is not _END_OF_EPOCH]) < distance
        ):
            batch = next(self._source, _END_OF_EPOCH)
            if batch is _END_OF_EPOCH:
                if any(earlier is _END_OF_EPOCH for earlier in self._ahead):
                    return None
                if hasattr(loader, "set_epoch"):
                    loader.set_epoch(epoch + 1)
                self._source = iter(loader)
            self._ahead.append(batch)
        return coming[distance - 1]

    def _batches(self) -> Iterator[object]:
        while not (self._ahead and self._ahead[0] is _END_OF_EPOCH):
            batch = self._ahead.popleft() if self._ahead else next(self._source, _END_OF_EPOCH)
            if batch is _END_OF_EPOCH:
                return
            self._handed_out.append(batch)
            yield batch
