"""A CUDA graph's counterpart on a CPU: a list of operators that run again on the same tensors.

It has a graph's contract and a graph's hazards.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch._ops import OpOverload

from regraft.emulation.operators import REFERENCES, Call
from regraft.engine.graphs import host_syncs

Value = TypeVar("Value")

_MOST_HELD_BYTES = 2**30  # a list keeps every intermediate tensor, where a graph's share their memory
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_LISTS = list, tuple
_FROM_THE_RESULT = {"dtype", "layout", "device", "pin_memory"}
# A step's commonest operators. Their own bindings take the same arguments, and parse them faster.
_BINDINGS: dict[str, Callable] = {
    **{name: getattr(Tensor, name) for name in ("addmm_", "addcmul_", "index_copy_")},
    **{name: getattr(torch, name) for name in ("mm", "mul", "add")},
}


def capture(step: Callable[[], Tensor], *_: object) -> tuple["OperatorList", Tensor]:
    graph = OperatorList(step)
    return graph, graph.output


class OperatorList:
    """Each operator writes to the tensor that it first made, so views need not be taken again."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self.operators: list[OpOverload] = []  # one for each kernel of a replay
        self._calls: list[Call] = []
        self._held = 0
        with host_syncs.refused(self._add):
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

    def replay_ahead(self) -> Callable[[], Tensor]:
        output = self.replay()
        return lambda: output

    def is_intact(self) -> bool:
        return True

    def same_branches(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        self._calls.clear()

    def _add(self, operator: OpOverload, args: Sequence, kwargs: dict, result: object) -> None:
        if _computes_nothing(operator):
            return
        writes = operator._schema.is_mutable
        # Aliases, because a tensor's own shape may yet be changed in place.
        args, kwargs = _aliased(args), {k: _aliased(v) for k, v in kwargs.items()}
        made = [] if writes else _aliased(_tensors(result))
        if not writes and _places(made) <= _places(_tensors(args)):
            return  # a view that the schema does not declare, or no tensor at all
        self._held += sum(tensor.nbytes for tensor in made)
        if self._held > _MOST_HELD_BYTES:
            raise host_syncs.NotCapturable(
                f"without CUDA graphs a capture of it would hold over {_MOST_HELD_BYTES >> 30} GiB"
            )
        self.operators.append(operator)
        kernel = REFERENCES.get(operator)
        if kernel and kernel.replay and all(map(_is_exact, _tensors([args, made]))):
            self._calls += kernel.replay(*args, *made)
        else:
            self._calls.append(_again(operator, args, kwargs, made))


def _again(operator: OpOverload, args: Sequence, kwargs: dict, made: list[Tensor]) -> Call:
    name = operator.overloadpacket.__name__
    function = REFERENCES[operator].function if operator in REFERENCES else operator._op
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
def _computes_nothing(operator: OpOverload) -> bool:
    return torch.Tag.inplace_view in operator.tags or operator.overloadpacket.__name__ in _ALLOCATIONS


def _copying(targets: list[Tensor], operator: Callable, /, *args: object, **kwargs: object) -> None:
    results = operator(*args, **kwargs)
    for target, result in zip(targets, _tensors(results), strict=True):
        target.copy_(result)


@functools.cache
def _with_out(operator: OpOverload) -> OpOverload | None:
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
def _argument_names(operator: OpOverload) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def _aliased(value: Value) -> Value:
    """Operators take and return only tensors, numbers and lists of them; torch's pytrees take far longer."""
    if isinstance(value, Tensor):
        return cast(Value, value.detach())
    return cast(Value, list(map(_aliased, value))) if isinstance(value, _LISTS) else value


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, _LISTS) else []


def _places(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
