"""A copy of the policy that can run while the policy itself trains."""

import contextlib
import copy
import functools
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from regraft.engine.model.wrappers import eval_overrides
from regraft.features.vllm.sync import adapted_weights


class Snapshot:
    """Shares the policy's frozen weights, and holds its own of all others."""

    def __init__(self, policy: nn.Module, merges_adapters: bool) -> None:
        # Switching or merging an adapter writes to its layer, so those weights cannot be shared.
        adapted = adapted_weights(policy, with_base_layers=merges_adapters)
        shared = {id(w): _alias(w) for w in policy.parameters() if not w.requires_grad and w not in adapted}
        self.model = _copy(policy, shared)
        self.model.eval()  # dropout would draw from the trainer's random stream
        for module, name, value in eval_overrides(self.model):  # or shared weights could be repacked
            setattr(module, name, value)
        self.model.training = True  # how TRL tells training from evaluation
        pairs = zip(self.model.parameters(), policy.parameters(), strict=True)
        self._pairs = [(own, source) for own, source in pairs if id(source) not in shared]

    @torch.no_grad()
    def refresh(self) -> None:
        for own, source in self._pairs:
            own.copy_(source)


def _alias(weight: nn.Parameter) -> nn.Parameter:
    """The same values with a `requires_grad` of its own, which PEFT flips when it switches adapters."""
    return nn.Parameter(weight.detach(), requires_grad=False) if type(weight) is nn.Parameter else weight


def _copy(model: nn.Module, shared: dict[int, nn.Parameter]) -> nn.Module:
    hooks = [h for m in model.modules() for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values())]
    # A hook that is a method of some other object must not drag a copy of that object along.
    foreign = {id(hook): hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), nn.Module)}
    result = copy.deepcopy(model, {**shared, **foreign})
    twins: dict[int, object] = {
        id(old): new for old, new in zip(model.modules(), result.modules(), strict=True)
    }
    for module in result.modules():
        if "forward" in vars(module):
            vars(module)["forward"] = _rebound(module.forward, twins)
    return result


def _rebound(value: Any, twins: dict[int, object]) -> Any:
    """TRL and accelerate wrap `forward` in closures over the original modules, which deepcopy keeps."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, twins), _rebound(value.__self__, twins))
    if isinstance(value, FunctionType) and value.__closure__:
        cells = tuple(CellType() for _ in value.__closure__)
        clone = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        clone.__kwdefaults__ = value.__kwdefaults__
        for cell, original in zip(cells, value.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                cell.cell_contents = _rebound(original.cell_contents, twins | {id(value): clone})
        return functools.wraps(getattr(value, "__wrapped__", value))(clone)
    if type(value).__name__ == "ConvertOutputsToFp32":  # accelerate's, under mixed precision
        return type(value)(_rebound(value.model_forward, twins))
    return value
