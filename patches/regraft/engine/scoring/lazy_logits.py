"""Logits that do not exist: they answer what a loss asks from the values that the LM head has computed.

Unscored positions read as zero. Any other question computes the real logits, and reports it.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from regraft.engine.kernels import Context
from regraft.engine.scoring.batch import Scores


class _GradientOnDemand(torch.autograd.Function):
    """A value that TRL only logs. Should a subclass train on it, the real logits give the gradient."""

    @staticmethod
    def forward(ctx: Context, link: Tensor, value: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        ctx.compute = compute
        return value.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[None, None, None]:  # type: ignore[override]
        with torch.enable_grad():
            real = ctx.compute()
        real.backward(grad.to(real), retain_graph=True)  # other values may rest on the same logits
        return None, None, None


@dataclass(frozen=True, eq=False, repr=False)
class LazyLogits:
    scores: Scores
    slots: Tensor  # the logits' shape without the vocabulary
    targets: Tensor  # [1 + scored tokens]
    temperature: float  # at which the values were computed
    real: Callable[[str], Tensor]  # takes the operation that needs them
    divisor: float = 1.0
    normalised: bool = False  # after log_softmax
    detached: bool = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.slots.shape, self.scores.vocabulary))

    @property
    def device(self) -> torch.device:
        return self.slots.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return len(self.slots)

    def contiguous(self) -> "LazyLogits":
        return self

    def detach(self) -> "LazyLogits":
        return self._then(Tensor.detach, detached=True)

    def __getitem__(self, index: Any) -> "Logits":
        parts = index if isinstance(index, tuple) else (index,)
        spans = [part.ndim if getattr(part, "dtype", None) is torch.bool else 1 for part in parts]
        reaches_vocabulary = sum(spans) >= self.ndim or any(part is ... for part in parts[:-1])
        if reaches_vocabulary and parts[-1] is not ...:
            if not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
                return self.real("indexing by token")[index]
            parts = parts[:-1]
        return self._then(operator.itemgetter(index), slots=self.slots[parts])

    def index_select(self, dim: int, index: Tensor) -> "Logits":
        if not 0 <= dim < self.slots.ndim:
            return self.real("index_select").index_select(dim, index)
        slots = self.slots.index_select(dim, index)
        return self._then(lambda real: real.index_select(dim, index), slots=slots)

    def chunk(self, chunks: int, dim: int = 0) -> "tuple[Logits, ...]":
        if dim != 0:
            return self.real("chunk").chunk(chunks, dim)
        size = -(-len(self) // chunks)
        return tuple(self[start : start + size] for start in range(0, len(self), size))

    def __truediv__(self, by: float | Tensor) -> "Logits":
        if not isinstance(by, int | float) or by <= 0:
            return self.real("division") / by
        return self._then(lambda real: real / by, divisor=self.divisor * by)

    def div_(self, by: float) -> "LazyLogits":
        vars(self).update(vars(dataclasses.replace(self) / by))
        return self

    def __mul__(self, by: float | Tensor) -> "Logits":
        return self / (1 / by) if isinstance(by, int | float) and by > 0 else self.real("multiplication") * by

    __rmul__ = __mul__

    def mean(self, dim: int | None = None) -> Tensor:
        if dim not in (None, -1) or not self._has("mean_logits") or not self.slots.all():
            return self.real("mean").mean(dim)
        means = self._read("mean_logits")
        return self._trainable(means.mean() if dim is None else means, lambda: self.real("mean").mean(dim))

    def nansum(self) -> Tensor:
        if not self._has("mean_logits"):
            return self.real("nansum").nansum()
        total = self._read("mean_logits").nansum() * self.scores.vocabulary
        return self._trainable(total, lambda: self.real("nansum").nansum())

    def argmax(self, dim: int | None = None) -> Tensor:
        is_known = dim == -1 and self._has("top_token")
        return self._read("top_token") if is_known else self.real("argmax").argmax(dim)

    def entropy(self) -> Tensor | None:
        return self._read("entropy") if self._has("entropy") else None

    def log_probs(self, labels: Tensor) -> Tensor | None:
        """None unless the labels are the scored tokens, wherever a token was scored."""
        if not self._has("log_probs") or labels.shape != self.slots.shape:
            return None
        agrees = (self.targets[self.slots] == labels) | (self.slots == 0)
        return self._read("log_probs") if agrees.all() else None

    def covers(self, wanted: Tensor) -> bool:
        """Whether every position in this mask was scored."""
        return wanted.shape == self.slots.shape and bool(((self.slots != 0) | ~wanted).all())

    def _trainable(self, value: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        link = self.scores.values["log_probs"]
        return value if self.detached else _GradientOnDemand.apply(link, value, compute)

    def _has(self, name: str) -> bool:
        return name in self.scores.values and self.divisor == self.temperature and not self.normalised

    def _read(self, name: str) -> Tensor:
        values = self.scores.values[name]
        return (values.detach() if self.detached else values)[self.slots]

    def _then(self, step: Callable[[Tensor], Tensor], **changes: Any) -> "LazyLogits":
        real = self.real
        return dataclasses.replace(self, real=lambda operation: step(real(operation)), **changes)

    def _log_softmax(
        self, dim: int | None = None, _stacklevel: int = 0, dtype: None = None
    ) -> "LazyLogits | None":
        if dim != -1 or dtype is not None or not self._has("log_probs"):
            return None
        return self._then(lambda real: real.log_softmax(-1), normalised=True)

    def _logsumexp(self, dim: int) -> Tensor | None:
        power = self.temperature / self.divisor
        if dim != -1 or (torch.is_grad_enabled() and not self.detached):
            return None
        offset = self._read("log_normaliser") * (0 if self.normalised else power)
        if power == 2 and "log_sum_sq_probs" in self.scores.values:
            return self._read("log_sum_sq_probs") + offset
        return offset if power == 1 else None

    def _flatten(self, start_dim: int = 0, end_dim: int = -1) -> "LazyLogits | None":
        if not 0 <= start_dim <= end_dim < self.slots.ndim:
            return None
        slots = self.slots.flatten(start_dim, end_dim)
        return self._then(lambda real: real.flatten(start_dim, end_dim), slots=slots)

    def _cross_entropy(self, labels: Tensor, ignore_index: int = -100, **options: object) -> Tensor | None:
        counted = labels != ignore_index
        plain = options.pop("reduction", "mean") == "mean" and all(
            v is None or v == 0 for v in options.values()
        )
        if not plain or not self.covers(counted):
            return None
        part = self[counted]
        log_probs = part.log_probs(labels[counted]) if isinstance(part, LazyLogits) else None
        return None if log_probs is None else -log_probs.mean()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SHORTCUTS and args and isinstance(args[0], cls):
            try:
                answer = _SHORTCUTS[func](*args, **kwargs)
            except TypeError:  # an argument that the shortcut does not know
                answer = None
            if answer is not None:
                return answer
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.real(func.__name__), (args, kwargs))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.real(name), name)


Logits = LazyLogits | Tensor

_SHORTCUTS: dict[object, Callable[..., object]] = {
    functional.log_softmax: LazyLogits._log_softmax,
    functional.cross_entropy: LazyLogits._cross_entropy,
    torch.logsumexp: LazyLogits._logsumexp,
    torch.flatten: LazyLogits._flatten,
}


def _on_real(lazy: LazyLogits, name: str, *args: object) -> object:
    return getattr(lazy.real(name), name)(*args)


# Python looks operators up on the class, past `__getattr__`.
_ARITHMETIC = "add", "radd", "sub", "rsub", "rtruediv", "neg", "abs", "pow", "matmul"
for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "iter"):
    setattr(LazyLogits, f"__{_name}__", functools.partialmethod(_on_real, f"__{_name}__"))
