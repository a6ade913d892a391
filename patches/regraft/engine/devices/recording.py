"""Record a step once and run it again with one launch: a CUDA graph on CUDA, a list of operators elsewhere.

Both have one contract. The step reads and writes tensors that stay where they are. Its Python does not run
again, so a Python value is frozen and a replaced tensor is not seen. It must not read from the device or
upload to it.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from regraft.engine.devices import compiling, cuda_graphs
from regraft.engine.devices.abilities import is_cuda
from regraft.engine.devices.kernels import STAND_INS, Call
from regraft.engine.devices.vetting import Operator, Unrecordable, vetted

Step = Callable[[], Tensor]

_MOST_HELD_BYTES = 2**30  # a list keeps every intermediate tensor, where a graph's share their memory
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_LISTS = list, tuple
_FROM_THE_RESULT = {"dtype", "layout", "device", "pin_memory"}
# A step's commonest operators. Their own bindings take the same arguments, and parse them faster.
_BINDINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in ("addmm_", "addcmul_", "index_copy_")},
    **{name: getattr(torch, name) for name in ("mm", "mul", "add")},
}


class Recording(Protocol):
    def replay(self) -> Tensor:
        """The step's result, in a tensor that the next replay overwrites."""

    def close(self) -> None:
        """Give the memory back."""


def record(step: Step, device: torch.device) -> tuple[Recording, Tensor]:
    """Runs the step once, for the result that is returned. It must have run before, and set itself up.

    Raises Unrecordable if it breaks the contract in a way that can be seen.
    """

    def with_its_own_casts() -> Tensor:
        # A weight that autocast has cached would be read long after the cache has let it go.
        torch.clear_autocast_cache()
        try:
            # Dynamo would skip the vetted pass, and then compile for a new number of rows in the capture.
            with compiling.paused():
                return step()
        finally:
            torch.clear_autocast_cache()

    if is_cuda(device):
        return cuda_graphs.record(with_its_own_casts, device)
    recording = OperatorList(with_its_own_casts, device)
    return recording, recording.output


def as_recorded(step: Step, device: torch.device) -> Tensor:
    """Run the step from Python, with the kernels that a recording of it has."""
    with cuda_graphs.as_if_capturing() if is_cuda(device) else nullcontext():
        return step()


class OperatorList:
    """Each operator writes to the tensor that it first made, so views need not be taken again."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.operators: list[Operator] = []  # one for each kernel of a replay
        self._calls: list[Call] = []
        self._held = 0
        with vetted(device, self._add):
            self.output = step()

    def replay(self) -> Tensor:
        with (
            torch.inference_mode(),
            torch._C._AutoDispatchBelowADInplaceOrView(),  # as in a graph, no tensor's version is counted
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
        ):
            for call in self._calls:
                call()
        return self.output

    def close(self) -> None:
        self._calls.clear()

    def _add(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if _computes_nothing(operator):
            return
        writes = operator._schema.is_mutable
        # Aliases, because a tensor's own shape may yet be changed in place.
        args, result, kwargs = _aliased(args), _aliased(result), {k: _aliased(v) for k, v in kwargs.items()}
        made = [] if writes else _tensors(result)
        if not writes and _places(made) <= _places(_tensors(args)):
            return  # a view that the schema does not declare, or no tensor at all
        self._held += sum(tensor.nbytes for tensor in made)
        if self._held > _MOST_HELD_BYTES:
            raise Unrecordable(
                f"without CUDA graphs a recording of it would hold over {_MOST_HELD_BYTES >> 30} GiB"
            )
        self.operators.append(operator)
        stand_in = STAND_INS.get(operator)
        if stand_in and stand_in.replay and all(map(_is_exact, _tensors([args, made]))):
            self._calls += stand_in.replay(*args, *made)
        else:
            self._calls.append(_again(operator, args, kwargs, made))


def _again(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], made: list[Tensor]) -> Call:
    name = operator.overloadpacket.__name__
    function = STAND_INS[operator].function if operator in STAND_INS else operator._op
    if not made:
        return functools.partial(_BINDINGS.get(name, function), *args, **kwargs)
    if name in ("_to_copy", "clone"):
        return functools.partial(made[0].copy_, args[0])
    if into := _with_out(operator):
        options = {key: value for key, value in kwargs.items() if key in _argument_names(into)}
        return functools.partial(_BINDINGS.get(name, into._op), *args, **options, out=made[0])
    return functools.partial(_copying, made, function, *args, **kwargs)


def _is_exact(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.int64)


@functools.cache
def _computes_nothing(operator: Operator) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return is_view or operator.overloadpacket.__name__ in _ALLOCATIONS


def _copying(targets: list[Tensor], operator: Operator, /, *args: Any, **kwargs: Any) -> None:
    results = operator(*args, **kwargs)
    for target, result in zip(targets, _tensors(results), strict=True):
        target.copy_(result)


@functools.cache
def _with_out(operator: Operator) -> Operator | None:
    """The overload that takes the same arguments and writes to `out`."""
    packet, own = operator.overloadpacket, _argument_names(operator)
    for other in (getattr(packet, name) for name in packet.overloads()):
        theirs = _argument_names(other)
        implied = _FROM_THE_RESULT - theirs.keys()
        wanted = [*((name, kind) for name, kind in own.items() if name not in implied), ("out", "Tensor")]
        if list(theirs.items()) == wanted and torch.Tag.generated not in other.tags:
            return other
    return None


@functools.cache
def _argument_names(operator: Operator) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def _aliased(value: Any) -> Any:
    """Operators take and return only tensors, numbers and lists of them; torch's pytrees take far longer."""
    if type(value) in (list, tuple):
        return type(value)(map(_aliased, value))
    return value.detach() if isinstance(value, Tensor) else value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, _LISTS) else []


def _places(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
