"""Count a GPU's launches, kernels and host syncs from the operators that a CPU runs in their place."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from regraft.emulation.graph import OperatorList
from regraft.engine.device import upload

# "launches" by the host, "kernels" on the device and "waits", which are host syncs; the layers' frozen
# "flops", their other "bytes", and the "tokens" that these are for.
Counts = Counter[str]

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "scalar_tensor"}
_FREE |= {"promote_types", "is_same_size"}
_SYNCS = {"nonzero", "equal", "masked_select", "unique_dim", "_unique2"}  # the host reads a size or a verdict
_MATMULS = {"mm", "addmm", "addmm_"}
_COPIES = {"copy_", "_foreach_copy_"}


class Counting(TorchDispatchMode):
    """Work that grows with neither a model's width nor its depth is left out of "flops" and "bytes".

    That is whatever has a side as long as the adapters' `rank` or the `vocabulary`, or is made from adapters.
    Without a `rank`, neither is counted.
    """

    def __init__(self, adapters: Iterable[Tensor] = (), rank: int = 0, vocabulary: int = 0) -> None:
        super().__init__()
        self.counts = Counts()
        self._ranks, self._sides = {rank, 2 * rank, 3 * rank}, {rank, vocabulary}
        self._of_adapters = weakref.WeakSet(weight.untyped_storage() for weight in adapters)
        self._weighs, self._paused = bool(rank), False

    @contextmanager
    def installed(self, kernels: Iterable[tuple[object, str]] = ()) -> Iterator[None]:
        """`kernels` name functions that a GPU runs as one kernel each."""
        changes = [(owner, name, self._one_kernel) for owner, name in kernels]
        changes += [(Tensor, "tolist", self._read), (Tensor, "cpu", self._read)]  # they reach no operator
        changes += [(torch, "from_numpy", self._upload), (torch, "tensor", self._literal)]
        changes.append((OperatorList, "replay", self._replay))
        with ExitStack() as stack:
            for owner, name, wrap in changes:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
            with self:
                yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if self._paused:
            return operator(*args, **kwargs)
        is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if operator.namespace == "aten" and is_composite:
            with self:  # inference mode hands over `linear`, `to` and `reshape` whole
                return operator.decompose(*args, **kwargs)
        result = self._unseen(operator, *args, **kwargs)
        if name == "_local_scalar_dense":
            self._add(waits=1)
        elif _runs_a_kernel(operator):
            self._add(launches=1, kernels=1, waits=int(name in _SYNCS or _indexes_by_mask(name, args)))
            if self._weighs:
                self._weigh(name, args, result)
        return result

    def _weigh(self, name: str, args: Any, result: Any) -> None:
        self._follow_adapters(name, args, result)
        matrices = [x for x in _tensors((args, result)) if x.ndim > 1]
        wide = [x for x in matrices if not (self._sides & set(x.shape[-2:]) or self._is_of_adapters(x))]
        if name in _MATMULS and len(wide) == len(matrices):
            self._add(flops=2 * result.numel() * len(args[-1]))
        elif "attention" not in name:  # its cost comes from the number of queries times keys
            self._add(bytes=sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in wide))
        if name == "embedding":
            self._add(tokens=args[1].numel())

    def _follow_adapters(self, name: str, args: Any, result: Any) -> None:
        """Joined adapters have a multiple of the rank, which a narrow model has as a width too."""
        if name in _MATMULS:  # summing over the rank leads back to the model's width
            follows = len(args[-1]) not in self._ranks and any(map(self._is_of_adapters, args[-2:]))
        else:
            result, args = args[:2] if name in _COPIES else (result, args)
            sources = [x for x in _tensors(args) if x.ndim and x.is_floating_point()]
            follows = bool(sources) and all(map(self._is_of_adapters, sources))
        if follows:
            self._of_adapters.update(x.untyped_storage() for x in _tensors(result))

    def _is_of_adapters(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._of_adapters

    def _add(self, **counts: int) -> None:
        if not self._paused:
            self.counts.update(counts)

    def _unseen(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, self._paused = self._paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._paused = before

    def _one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._costing(function, lambda *_, **__: {"launches": 1, "kernels": 1})

    def _read(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._costing(function, lambda *_, **__: {"waits": 1})

    def _replay(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._costing(function, lambda steps: {"launches": 1, "kernels": len(steps.operators)})

    def _literal(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A copy from pageable memory is a host sync."""
        return self._costing(function, lambda *_, device=None, **__: {"waits": int(device is not None)})

    def _upload(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def from_numpy(array: object) -> Tensor:
            is_pinned = sys._getframe(1).f_code is upload.__code__
            self._add(**{"launches": 1, "kernels": 1} if is_pinned else {"waits": 1})
            return function(array)

        return from_numpy

    def _costing(self, function: Callable[..., Any], cost: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._add(**cost(*args, **kwargs))
            return self._unseen(function, *args, **kwargs)

        return call


def _runs_a_kernel(operator: OpOverload) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    is_free = is_view or operator.overloadpacket.__name__ in _FREE
    return operator.namespace in ("aten", "regraft") and not is_free


def _indexes_by_mask(name: str, args: Sequence[object]) -> bool:
    return name.startswith("index") and any(x.dtype == torch.bool for x in _tensors(args[1]))


def _tensors(tree: object) -> list[Tensor]:
    if isinstance(tree, list | tuple):
        return [x for branch in tree for x in _tensors(branch)]
    return [tree] if isinstance(tree, Tensor) else []
