"""Rotary embedding in two kernels a tensor, where transformers' takes five.

Attention calls a function of its Python module, which all models of the family share. That function is
replaced only for the length of a pass, because pickle finds it by its name.
"""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb  # noqa: F401 (pins `_NAME`)

from regraft.core.changes import Override
from regraft.core.threads import thread
from regraft.engine.kernels import Context, Function
from regraft.engine.kernels.deferred import Deferred, Heads, computed, recipe_of
from regraft.engine.kernels.selfcheck import agrees, recognise
from regraft.engine.model import structure

_NAME = "apply_rotary_pos_emb"

Rope = Callable[..., tuple[Tensor, Tensor]]


class _Matrices(NamedTuple):
    """A 2 x 2 rotation for each pair of matching entries in a head's two halves."""

    cos: Tensor
    sin: Tensor
    forward: tuple[Tensor, ...]
    backward: tuple[Tensor, ...]


class FusedRope:
    """The rotation for one pass. All its layers get the same `cos` and `sin`, or one of two such pairs."""

    def __init__(self, stock: Rope, promotes: bool = True) -> None:
        """With `promotes`, a float32 table makes half-precision states float32."""
        self._stock, self._promotes, self._thread = stock, promotes, threading.get_ident()
        self._known: deque[_Matrices] = deque(maxlen=2)

    def __call__(self, *arguments: Tensor, **options: object) -> tuple[Tensor, Tensor]:
        """Queries and keys are [rows, heads, tokens, size]; `cos` and `sin` are [rows, tokens, size]."""
        if not self._takes(arguments, options):
            return self._stock(*arguments, **options)
        query, key, cos, sin = arguments
        matrices = self._matrices(cos, sin)
        dtype = self._result_type(query, cos)
        if torch.is_grad_enabled():
            return _Rotation.apply(query, key, matrices, dtype)
        return _rotate(query, matrices.forward, dtype), _rotate(key, matrices.forward, dtype)

    def deferred(self, *arguments: Tensor, **options: object) -> tuple[Tensor, Tensor]:
        """As a call, but one token's rotation is left to the attention kernel."""
        if not self._takes(arguments, options) or arguments[2].shape[:2] != (arguments[0].shape[0], 1):
            return self(*arguments, **options)
        query, key, cos, sin = arguments
        both, rotation = functools.cache(lambda: self(computed(query), computed(key), cos, sin)), (cos, sin)

        def rotated(index: int) -> Tensor:
            heads = recipe_of(arguments[index])
            if not isinstance(heads, Heads) or heads.rotation:
                heads = Heads(computed(arguments[index]))
            return Deferred.of(
                heads._replace(rotation=rotation), self._result_type(query, cos), lambda: both()[index]
            )

        return rotated(0), rotated(1)

    def _takes(self, arguments: tuple[Tensor, ...], options: dict[str, object]) -> bool:
        # Autograd recomputes layers in threads of its own. Any other thread runs another model.
        is_ours = threading.get_ident() == self._thread or torch._C._current_graph_task_id() != -1
        return is_ours and len(arguments) == 4 and not options and _fits(*arguments)

    def _result_type(self, query: Tensor, cos: Tensor) -> torch.dtype:
        return torch.promote_types(query.dtype, cos.dtype) if self._promotes else query.dtype

    def _matrices(self, cos: Tensor, sin: Tensor) -> _Matrices:
        for known in self._known:
            if known.cos is cos and known.sin is sin:
                return known
        (cos_1, cos_2), (sin_1, sin_2) = cos[:, None].chunk(2, -1), sin[:, None].chunk(2, -1)
        matrix = torch.stack([cos_1, sin_2, -sin_1, cos_2], -2).unflatten(-2, (2, 2))
        self._known.append(_Matrices(cos, sin, matrix.unbind(-3), matrix.unbind(-2)))
        return self._known[-1]


def homes(modules: Iterable[nn.Module]) -> list[ModuleType]:
    """The Python modules in which these layers look their rotation up."""
    found = {sys.modules.get(cls.__module__) for cls in {type(module) for module in modules}}
    return [home for home in found if home and _NAME in vars(home)]


def overrides(places: Iterable[ModuleType]) -> list[Override]:
    """For each rotation there that turns halves. Only the trainer's thread may replace a shared function."""
    found = [(home, vars(home)[_NAME]) for home in places if not thread.is_background]
    fusable = [(home, own) for home, own in found if not isinstance(own, FusedRope) and _turns_halves(own)]
    return [(home, _NAME, FusedRope(own, _promotes(own))) for home, own in fusable]


def hub_kernel(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The rotation of one attention layer, if it has been given a kernel from the Hub."""
    functions = (vars(module).get("_kernel_funcs", {}).get(_NAME) for module in modules)
    return next((one for one in functions if one is not None and structure.runs_hub_kernel(one)), None)


@functools.lru_cache(maxsize=64)
def _turns_halves(stock: Rope) -> bool:
    def trial() -> bool:
        inputs = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8), torch.randn(2, 3, 8), torch.randn(2, 3, 8)
        return all(agrees(*pair) for pair in zip(stock(*inputs), FusedRope(stock)(*inputs), strict=True))

    return bool(recognise(trial))


@functools.lru_cache(maxsize=64)
def _promotes(stock: Rope) -> bool:
    def trial() -> bool:
        states, table = torch.ones(1, 1, 1, 2).bfloat16(), torch.ones(1, 1, 2)
        return stock(states, states, table, table)[0].dtype == torch.float32

    return bool(recognise(trial))


def _fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Some models turn only a part of each head."""
    is_whole = cos.ndim == 3 and query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:]
    return is_whole and query.dtype == key.dtype and not (cos.requires_grad or sin.requires_grad)


def _rotate(states: Tensor, rows: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    rotated = torch.empty_like(states, dtype=dtype)
    shape = *states.shape[:-1], 2, -1
    first, second = states.view(shape).chunk(2, -2)
    torch.mul(first, rows[0], out=rotated.view(shape)).addcmul_(second, rows[1])
    return rotated


class _Rotation(Function):
    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, matrices: _Matrices, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.rows, ctx.dtype = matrices.backward, query.dtype
        return _rotate(query, matrices.forward, dtype), _rotate(key, matrices.forward, dtype)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(_rotate(grad, ctx.rows, ctx.dtype) for grad in grads), None, None
