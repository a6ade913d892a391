"""Copy packed tokens to where a kernel wants them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft.engine.device import kernels_of, upload, upload_all
from regraft.engine.errors import require_shape
from regraft.engine.kernels import Context

Padded = tuple[np.ndarray, np.ndarray]  # [rows, width], and which entries are not padding


def by_token(states: Tensor) -> Tensor:
    """[1, heads, tokens, size] as [tokens, heads, size]."""
    return states.squeeze(0).transpose(0, 1)


def pad_rows(rows: list[np.ndarray], left: bool) -> Padded:
    """Pad each row with its nearest entry."""
    lengths = np.array([len(row) for row in rows])[:, None]
    columns = np.arange(lengths.max()) - (lengths.max() - lengths if left else 0)
    starts = np.cumsum(lengths)[:, None] - lengths
    return np.concatenate(rows)[starts + columns.clip(0, lengths - 1)], (columns >= 0) & (columns < lengths)


@dataclass(frozen=True)
class Gather:
    """Rows of copies of packed tokens. Making them is one kernel, and so is adding up their gradients."""

    shape: tuple[int, ...]  # rows, width
    sources: Tensor  # [rows * width]
    copies: Tensor  # the real ones, sorted by their source
    offsets: Tensor  # [tokens]: where each token's copies begin

    @classmethod
    def of(cls, sources: np.ndarray, real: np.ndarray | None, tokens: int, device: torch.device) -> "Gather":
        """No gradient may reach a copy that is not `real`."""
        return cls(sources.shape, *upload_all(device, *cls.tables(sources.ravel(), real, tokens)))

    @staticmethod
    def tables(sources: np.ndarray, real: np.ndarray | None, tokens: int) -> list[np.ndarray]:
        """Its three tensors, on the host."""
        copies = np.arange(len(sources)) if real is None else np.flatnonzero(real)
        copies = copies[np.argsort(sources[copies], kind="stable")]
        return [sources, copies, np.searchsorted(sources[copies], np.arange(tokens))]

    def __call__(self, *states: Tensor) -> tuple[Tensor, ...]:
        """Each [1, heads, tokens, size] as [rows, heads, width, size]."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in states):
            return _Gathered.apply(self, *states)
        return tuple(map(self.forward, states))

    def forward(self, states: Tensor) -> Tensor:
        copies = by_token(states).index_select(0, self.sources)
        return copies.view(*self.shape, *copies.shape[1:]).transpose(1, 2)

    def backward(self, grad: Tensor) -> Tensor:
        """A shared key's gradients add up in float32: bfloat16 loses most of 64 terms."""
        _, heads, _, size = grad.shape
        flat = grad.transpose(1, 2).reshape(-1, heads * size)
        if kernels_of(grad.device).has_embedding_bag:
            total = torch.embedding_bag(flat, self.copies, self.offsets)[0]  # its sums are float32
        else:
            total = flat.new_zeros(len(self.offsets), heads * size, dtype=torch.float32)
            total = total.index_add_(0, self.sources, flat.float()).to(grad.dtype)
        return total.view(1, -1, heads, size).transpose(1, 2)


class PaddedRows:
    """Moves states between packed tokens and padded rows of their copies."""

    def __init__(self, sources: np.ndarray, real: np.ndarray, tokens: int, device: torch.device) -> None:
        """`sources` and `real` are [rows, width]: each entry's packed token, and whether it is no padding."""
        self.tokens, self.shape = tokens, sources.shape
        self._gather = Gather.of(sources, real, tokens, device)
        _, firsts = np.unique(sources[real], return_index=True)
        self._back = upload(np.flatnonzero(real)[firsts], device)

    def unpack(self, packed: Tensor) -> Tensor:
        """[1, tokens, ...] as [rows, width, ...]."""
        require_shape(packed.shape[:2], (1, self.tokens))
        (rows,) = self._gather(packed.reshape(1, 1, self.tokens, -1))
        return rows.reshape(*self.shape, *packed.shape[2:])

    def pack(self, rows: Tensor) -> Tensor:
        """[rows, width, ...] as [1, tokens, ...]. A token's copies are equal, so the first stands for all."""
        require_shape(rows.shape[:2], self.shape)
        return rows.flatten(0, 1).index_select(0, self._back)[None]


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, gather: Gather, *states: Tensor) -> tuple[Tensor, ...]:
        ctx.gather = gather
        return tuple(gather.forward(x).detach() for x in states)  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(ctx.gather.backward(grad) if is_wanted else None for grad, is_wanted in wanted)
