"""Number a pass's keys and values, of which several layers may share one pair, as Gemma 4's last ones do."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class KeyNumbers:
    """A layer that shares is given the very tensor that an earlier layer made."""

    def __init__(self) -> None:
        self._numbers = WeakIdKeyDictionary()  # weak, or all keys would outlive checkpointing
        self._count = 0

    def of(self, key: Tensor) -> tuple[int, bool]:
        """The number of these keys, and whether they are new in this pass."""
        is_new = key not in self._numbers
        if is_new:
            self._numbers[key], self._count = self._count, self._count + 1
        return self._numbers[key], is_new
