"""What a piece of upstream's code really did to a model, found by comparing the model before and after."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

Attributes = dict[str, object]  # a module's `vars`
Place = tuple[int, str]  # a module's position in the model's list, and the name of one of its attributes

_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Effect:
    assignments: dict[Place, object]
    requires_grad: dict[int, bool]  # by a weight's position

    def apply(self, modules: list[Attributes], weights: list[nn.Parameter]) -> None:
        for (index, name), value in self.assignments.items():
            modules[index][name] = value
        for index, flag in self.requires_grad.items():
            weights[index].requires_grad = flag


class Snapshot:
    """Every attribute of every module, with what its containers hold: weights, buffers, hooks, children."""

    def __init__(self, modules: list[Attributes], weights: list[nn.Parameter]) -> None:
        self.values = {
            (index, name): _frozen(value) for index, own in enumerate(modules) for name, value in own.items()
        }
        self.requires_grad = [weight.requires_grad for weight in weights]

    def effect_since(self, earlier: "Snapshot") -> Effect | None:
        """None if anything happened besides assigning scalars and switching `requires_grad`."""
        changed = dict(self.values.items() - earlier.values.items())
        if earlier.values.keys() - self.values.keys() or not all(map(is_scalar, changed.values())):
            return None
        pairs = enumerate(zip(earlier.requires_grad, self.requires_grad, strict=False))
        return Effect(changed, {index: now for index, (was, now) in pairs if was != now})


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


class _Identity(NamedTuple):
    address: int
    version: tuple[int, int] | None = None  # of a tensor: its count of writes, and where its data is


def _frozen(value: Any, depth: int = 1) -> object:
    if is_scalar(value):
        return value
    if depth and isinstance(value, dict):
        return tuple((key, _frozen(item, 0)) for key, item in value.items())
    if depth and isinstance(value, list | tuple | set):
        return tuple(_frozen(item, 0) for item in value)
    if type(value) in (Tensor, nn.Parameter) and not value.is_inference() and not value.is_sparse:
        return _Identity(id(value), (value._version, value.data_ptr()))
    return _Identity(id(value))
