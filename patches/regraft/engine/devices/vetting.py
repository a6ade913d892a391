"""Refuse, with an ordinary exception, what no recording can repeat.

CUDA would refuse it too, but in the middle of a capture, and that can spoil the process.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from regraft.engine.devices.abilities import is_host

Operator = Any  # one overload of an operator
Listener = Callable[[Operator, tuple[Any, ...], dict[str, Any], Any], None]

_READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}  # on a CPU these reach no operator
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FROM_PYTHON = {torch.tensor, torch.as_tensor, torch.asarray}


class Unrecordable(Exception):
    """The step does something that a recording would not do again. The message says what."""


@contextmanager
def vetted(device: torch.device, listener: Listener | None = None) -> Iterator[None]:
    """`listener` hears of each operator that has run, with its arguments and its result."""
    operators = _Operators(device, listener)
    with _Functions(operators.refuse), operators:
        yield
    if operators.refusal is not None:  # the step caught it, and took another way
        raise operators.refusal


class _Functions(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS:
            self._refuse(f"it reads a tensor on the host ({func.__name__})")
        names_device = func in _FROM_PYTHON and kwargs.get("device") is not None
        if func is Tensor.new_tensor or (names_device and not isinstance(args[0], Tensor)):
            self._refuse(f"it uploads from the host ({func.__name__})")
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, device: torch.device, listener: Listener | None) -> None:
        super().__init__()
        self.refusal: Unrecordable | None = None
        self._device, self._listener = device, listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under this mode, and the wrapper would run for each operator

    def refuse(self, reason: str) -> None:
        self.refusal = Unrecordable(reason)
        raise self.refusal

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        # Inference mode skips the step that takes `to` or `reshape` apart into a view or a copy.
        if torch.is_inference_mode_enabled() and _is_composite(operator):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if _reads(operator, name, args, kwargs):
            self.refuse(f"it reads a tensor on the host ({name})")
        if name == "lift_fresh" and args[0].ndim:  # a lone number becomes a kernel's argument
            self.refuse("it uploads from the host")
        if not is_host(self._device) and _crosses(name, args, kwargs):
            self.refuse("it copies a tensor to another device")
        result = operator(*args, **kwargs)
        if self._listener is not None:
            with torch._C.DisableTorchFunction():
                self._listener(operator, args, kwargs, result)
        return result


def _reads(operator: Operator, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a value, or the shape of the result, has to come back from the device."""
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return _depends_on_data(operator)


@functools.cache
def _is_composite(operator: Operator) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CUDA)


@functools.cache
def _depends_on_data(operator: Operator) -> bool:
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _crosses(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "copy_":
        return bool(args[0].device != args[1].device)
    return name == "_to_copy" and (kwargs.get("device") or args[0].device).type != args[0].device.type
