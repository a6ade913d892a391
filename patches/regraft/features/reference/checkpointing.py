"""Turn gradient checkpointing off for a pass without gradients, from memory.

transformers walks through the model three times for it, in each micro-batch that has a reference pass.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from regraft.core import notices
from regraft.core.changes import overriding_all
from regraft.engine import structure
from regraft.features.reference.adapters import PATCH

Block = AbstractContextManager[None]

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"


class _Switch:
    def __init__(self, modules: list[Any]) -> None:
        self.is_watching = False
        self._owners = [module for module in modules if hasattr(module, _FLAG)]
        self._left: list[Any] | None = None  # the state that the slow way left, with its options

    @contextmanager
    def turned_off(self, slowly: Callable[[], Block], options: Any) -> Iterator[None]:
        if self._left == self._state(options):
            notices.count(PATCH, "checkpointing switched from memory")
            with overriding_all([(owner, _FLAG, False) for owner in self._owners]):
                yield
            return
        self.is_watching, self._left = True, None
        try:
            with slowly():
                is_all_off = not any(getattr(owner, _FLAG) for owner in self._owners)
                yield
        finally:
            self.is_watching = False
        self._left = self._state(options) if is_all_off else None

    def _state(self, options: Any) -> list[Any]:
        return [
            repr(options),
            *((getattr(owner, _FLAG), vars(owner).get(_FUNCTION)) for owner in self._owners),
        ]


def remembered(model: Any, slowly: Callable[[], Block], options: Any) -> Block | None:
    """A block with checkpointing off, or None where the caller's own code has to run.

    `slowly` is that code. It turns checkpointing on again with these options.
    """
    if torch.is_grad_enabled() or _FLAG in vars(model):
        return None
    known = structure.tree(model)
    switch = known.derived(_Switch, lambda: _Switch(list(known.modules.values())))
    return None if switch.is_watching else switch.turned_off(slowly, options)
