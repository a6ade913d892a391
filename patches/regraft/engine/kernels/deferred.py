"""A tensor that is computed only when it is used, so that the kernel that uses it can compute it on the way.

A model's own Python adds the residual, and passes queries from a norm through the rotation to attention. With
deferred tensors that code runs unchanged, and whatever else it does with one simply computes it first.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from regraft.engine.kernels.rms_norm import Norm

_ADDITIONS = {torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__}
_METADATA = {
    Tensor.size,
    Tensor.dim,
    *(vars(torch._C.TensorBase)[name].__get__ for name in ("shape", "ndim")),
}
_METADATA |= {vars(torch._C.TensorBase)[name].__get__ for name in ("dtype", "device")}


class Sum(NamedTuple):
    left: Tensor
    right: Tensor


class Heads(NamedTuple):
    """Queries or keys that are yet to be normalised, and then rotated."""

    states: Tensor
    norm: Norm | None = None
    rotation: tuple[Tensor, Tensor] | None = None  # cos and sin, [rows, 1, size]


class Deferred(Tensor):
    """It has the shape and type of its value. Its own memory is never read."""

    recipe: Sum | Heads | None  # until it is computed
    is_residual: bool  # then an addition to it is deferred too
    _compute: Callable[[], Tensor] | None
    _value: Tensor

    @classmethod
    def of(cls, recipe: Sum | Heads, dtype: torch.dtype, compute: Callable[[], Tensor]) -> "Deferred":
        """`compute` gives the value that the recipe describes."""
        made = recipe[0].new_empty(recipe[0].shape, dtype=dtype).as_subclass(cls)
        made.recipe, made.is_residual, made._compute = recipe, isinstance(recipe, Sum), compute
        return made

    @classmethod
    def residual(cls, value: Tensor) -> "Deferred":
        """The start of a residual stream."""
        made = value.as_subclass(cls)
        made.is_residual = True
        made.settle(value)
        return made

    def settle(self, value: Tensor) -> None:
        """Take the value from a kernel that has followed the recipe."""
        self.recipe, self._compute, self._value = None, None, value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence = (), kwargs: Any = None) -> object:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func in _ADDITIONS and not kwargs and _adds_to_residual(args):
            terms = Sum(*map(computed, args))
            return cls.of(terms, torch.result_type(*terms), lambda: terms.left + terms.right)
        first = args[0] if args else None
        heads = recipe_of(first) if func is Tensor.transpose and args[1:] == (1, 2) else None
        if isinstance(heads, Heads) and heads.rotation is None:
            swapped = heads._replace(states=heads.states.transpose(1, 2))
            return cls.of(swapped, args[0].dtype, lambda: computed(args[0]).transpose(1, 2))
        args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        result = func(*args, **kwargs)
        # `to` and `add_` return the tensor itself, and layers that share keys are known by that identity.
        return first if isinstance(first, cls) and result is args[0] else result


def computed(tensor: Tensor) -> Tensor:
    """A plain tensor with this one's value."""
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor._compute is not None:
        tensor.settle(tensor._compute())
    return tensor._value


def recipe_of(tensor: object) -> Sum | Heads | None:
    """None unless this is a deferred tensor that is yet to be computed."""
    return tensor.recipe if isinstance(tensor, Deferred) else None


def _adds_to_residual(terms: Sequence[Tensor]) -> bool:
    if len(terms) != 2 or not all(type(term) in (Tensor, Deferred) for term in terms):
        return False
    are_alike = terms[0].shape == terms[1].shape and terms[0].device == terms[1].device
    return are_alike and any(isinstance(term, Deferred) and term.is_residual for term in terms)
