"""Rotary embedding in two kernels a tensor, where transformers' takes five.

Attention calls a function of its Python module, which all models of the family share. So the wrapper acts
only in a thread that has turned `switch.on`. It goes after each pass: pickle finds the function by its name.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb  # noqa: F401 (pins `_NAME`)

from regraft.core.changes import Override
from regraft.core.threads import thread
from regraft.engine import structure
from regraft.engine.devices.kernels import Function
from regraft.engine.layers.recognising import agrees, attempt

_NAME = "apply_rotary_pos_emb"

switch = threading.local()


def homes(modules: Iterable[nn.Module]) -> list[ModuleType]:
    """The Python modules in which these layers look their rotation up."""
    found = {sys.modules.get(cls.__module__) for cls in {type(module) for module in modules}}
    return [home for home in found if home and _NAME in vars(home)]


def overrides(places: Iterable[ModuleType]) -> list[Override]:
    """For each rotation there that turns halves. Only the trainer's thread may replace a shared function."""
    if thread.is_background:
        return []
    found = [(home, _NAME, fused) for home in places if (fused := _switched(vars(home)[_NAME]))]
    return [*found, (switch, "on", True)] if found else []


def hub_kernel(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The rotation of one attention layer, if it has been given a kernel from the Hub."""
    functions = (vars(module).get("_kernel_funcs", {}).get(_NAME) for module in modules)
    return next((one for one in functions if one is not None and structure.runs_hub_kernel(one)), None)


@functools.lru_cache(maxsize=64)
def _switched(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    if getattr(stock, "__globals__", None) is globals():  # a pass within a pass
        return stock
    if not attempt(_turns_halves, stock):
        return None
    widens = bool(attempt(_widens, stock))

    @functools.wraps(stock, updated=())
    def rotate(*arguments: Any, **options: Any) -> Any:
        if getattr(switch, "on", False) and len(arguments) == 4 and not options and _fits(*arguments):
            return rotated(*arguments, widens)
        return stock(*arguments, **options)

    return rotate


def _turns_halves(stock: Callable[..., Any]) -> bool:
    arguments = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8), torch.randn(2, 3, 8), torch.randn(2, 3, 8)
    return all(agrees(own, ours) for own, ours in zip(stock(*arguments), rotated(*arguments), strict=True))


def _widens(stock: Callable[..., Any]) -> bool:
    """Whether a float32 table makes half-precision states float32. Some families cast them back."""
    states, table = torch.ones(1, 1, 1, 2).bfloat16(), torch.ones(1, 1, 2)
    return bool(stock(states, states, table, table)[0].dtype == torch.float32)


def _fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """[rows, heads, tokens, size] and [rows, tokens, size]. Some models turn only a part of each head."""
    is_whole = cos.ndim == 3 and query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:]
    return is_whole and query.dtype == key.dtype and not (cos.requires_grad or sin.requires_grad)


def rotated(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, widens: bool = True
) -> tuple[Tensor, Tensor]:
    # All layers get the same two tensors, so the first leaves its work on one of them.
    made_with, forwards, backwards = vars(sin).get("rotation", (None, None, None))
    if made_with is not cos:
        (cos_1, cos_2), (sin_1, sin_2) = cos[:, None].chunk(2, -1), sin[:, None].chunk(2, -1)
        matrix = torch.stack([cos_1, sin_2, -sin_1, cos_2], -2).unflatten(-2, (2, 2))
        forwards, backwards = matrix.unbind(-3), matrix.unbind(-2)
        vars(sin)["rotation"] = cos, forwards, backwards
    dtype = torch.promote_types(query.dtype, cos.dtype) if widens else query.dtype
    if not torch.is_grad_enabled():
        return _times(query, forwards, dtype), _times(key, forwards, dtype)
    return _Rotation.apply(query, key, (forwards, backwards, dtype))


def _times(states: Tensor, rows: tuple[Tensor, Tensor], dtype: torch.dtype) -> Tensor:
    """Each pair of matching entries in a head's two halves, times its own 2 x 2 matrix."""
    turned = torch.empty_like(states, dtype=dtype)
    shape = *states.shape[:-1], 2, -1
    first, second = states.view(shape).chunk(2, -2)
    torch.mul(first, rows[0], out=turned.view(shape)).addcmul_(second, rows[1])
    return turned


class _Rotation(Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
        (forwards, ctx.backwards, dtype), ctx.dtype = settings, query.dtype
        return _times(query, forwards, dtype), _times(key, forwards, dtype)

    @staticmethod
    def backward(ctx: Any, of_query: Tensor, of_key: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *(_times(grad, ctx.backwards, ctx.dtype) for grad in (of_query, of_key)), None
