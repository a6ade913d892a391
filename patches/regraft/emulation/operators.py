"""A reference kernel as one torch operator, so that a capture or a count sees what it would on a GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

Call = Callable[[], object]
Replay = Callable[..., list[Call]]

_library = torch.library.Library("regraft", "FRAGMENT")


@dataclass
class Reference:
    operator: OpOverload
    function: Callable
    replay: Replay | None = None

    def __call__(self, *arguments: object) -> Any:
        # The way through torch's dispatcher and back to Python costs as much as a small kernel.
        if torch._C._len_torch_dispatch_stack() or torch.is_grad_enabled():
            return self.operator(*arguments)
        return _without_autocast(self.function, *arguments)


REFERENCES: dict[OpOverload, Reference] = {}


def reference(schema: str) -> Callable[[Callable], Reference]:
    """Make a function of CPU tensors one operator in the `regraft` namespace, without a gradient."""

    def define(function: Callable) -> Reference:
        name = _library.define(schema)
        _library.impl(name, functools.partial(_without_autocast, function), "CPU")
        operator = getattr(torch.ops.regraft, name).default
        return REFERENCES.setdefault(operator, Reference(operator, function))

    return define


def replays(kernel: Reference) -> Callable[[Replay], Replay]:
    """For a function from a captured call's float32 arguments and results to the calls that redo it.

    A replay's tensors stay where they are, so views and temporaries can be made once.
    """

    def register(replay: Replay) -> Replay:
        kernel.replay = replay
        return replay

    return register


def _without_autocast(function: Callable, *arguments: object) -> object:
    with torch._C._DisableAutocast():
        return function(*arguments)
