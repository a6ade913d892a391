"""Refuse, with an ordinary exception, the host syncs and uploads that no CUDA graph can repeat.

CUDA would refuse them too, but in the middle of a capture, and that can spoil the process.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Listener = Callable[[OpOverload, Sequence, dict, object], None]

_READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}  # on a CPU these reach no operator
_FROM_PYTHON = {torch.tensor, torch.as_tensor, torch.asarray}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class NotCapturable(Exception):
    """The step does something that a replay would not do again. The message says what."""


@contextmanager
def refused(listener: Listener | None = None) -> Iterator[None]:
    """Raise NotCapturable at a host sync. `listener` hears each operator but views, and what it returns."""
    operators = _Operators(listener)
    with _Functions(operators.refuse), operators:
        yield
    if operators.refusal is not None:  # the step caught it, and took another way
        raise operators.refusal


class _Functions(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: object, args: Sequence = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in _READS:
            self._refuse(f"it reads a tensor on the host ({func.__name__})")
        names_device = func in _FROM_PYTHON and kwargs.get("device") is not None
        if func is Tensor.new_tensor or (names_device and not isinstance(args[0], Tensor)):
            self._refuse(f"it uploads from the host ({func.__name__})")
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, listener: Listener | None) -> None:
        super().__init__()
        self.refusal: NotCapturable | None = None
        self._listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under this mode, and the wrapper would run for each operator

    def refuse(self, reason: str) -> None:
        self.refusal = NotCapturable(reason)
        raise self.refusal

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        # Inference mode skips the step that takes `to` or `reshape` apart into a view or a copy.
        if torch.is_inference_mode_enabled() and _is_composite(operator):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if name == "lift_fresh" and args[0].ndim:  # a lone number becomes a kernel's argument
            self.refuse("it uploads from the host")
        if operator.is_view:  # most operators are
            return operator._op(*args, **kwargs)
        if _syncs(operator, name, args, kwargs):
            self.refuse(f"it reads a tensor on the host ({name})")
        if _changes_device(name, args, kwargs):
            self.refuse("it copies a tensor to another device")
        result = operator._op(*args, **kwargs)
        if self._listener is not None:
            with torch._C.DisableTorchFunction():
                self._listener(operator, args, kwargs, result)
        return result


def _syncs(operator: OpOverload, name: str, args: Sequence, kwargs: dict) -> bool:
    """Whether a value, or the shape of the result, has to come back from the device."""
    if name in ("index", "index_put", "index_put_"):
        masks = [index.dtype in (torch.bool, torch.uint8) for index in args[1] if index is not None]
        is_number = name != "index" and args[2].ndim == 0 and args[2].is_cpu and not any(args[3:])
        return any(masks) and not (is_number and len(masks) == 1)  # `x[mask] = 0` runs as `masked_fill_`
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return _depends_on_data(operator)


@functools.cache
def _depends_on_data(operator: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


@functools.cache
def _is_composite(operator: OpOverload) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CUDA)


def _changes_device(name: str, args: Sequence, kwargs: dict) -> bool:
    if name == "copy_":
        return bool(args[0].device != args[1].device)
    return name == "_to_copy" and (kwargs.get("device") or args[0].device).type != args[0].device.type
