"""Send a model's attention calls to our own function when, and only when, its mask is a carrier.

The model's configuration is never touched: the backends that transformers looks up are wrapped, and
pass every other call through. They stay wrapped because gradient checkpointing runs layers again
during the backward pass. The handler travels on the mask, the one argument that every model hands on.
"""

import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward  # noqa: F401 (pins `_EAGER`)

from regraft.core import changes, state
from regraft.engine.unsupported import Unsupported

_EAGER = "eager_attention_forward"
_INDEXING = re.compile(r"index|gather|scatter|take|put|embedding|etitem__")
_NO_MODULE = nn.Module()
_watchers: list[set[nn.Module]] = []

_Slot = tuple[dict[str, Any], str]  # a table in which a model looks for its backend, and the key


@dataclass(frozen=True)
class Backend:
    """The attention that the model was loaded with, bound to one call's module and options."""

    name: str
    function: Callable[..., Any]
    module: nn.Module
    args: tuple[Any, ...]
    options: dict[str, Any]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **more: Any) -> Tensor:
        """[batch, heads, length, size] in, [batch, length, heads, size] out."""
        return self.function(self.module, query, key, value, mask, *self.args, **(self.options | more))[0]

    @property
    def is_plain_sdpa(self) -> bool:
        """Whether this call is softmax(scale q k) v and nothing more."""
        if self.function is not sdpa_attention_forward:  # whatever name it is registered under
            return False
        extras = ("position_bias", "s_aux", "head_mask")
        plain = not self.args and all(self.options.get(name) is None for name in extras)
        return plain and not self.options.get("dropout")


Handler = Callable[[Backend, Tensor, Tensor, Tensor], Tensor]


class Carrier(Tensor):
    """A [1, 1, 1, N] mask that keeps its handler through `detach`, `to` and whatever else is done to it."""

    handler: Handler

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            return _route_sdpa(*args, **kwargs or {})
        operands = [a for a in tree_leaves((args, kwargs)) if isinstance(a, Tensor)]
        computes = any(
            not isinstance(a, Carrier) and a.is_floating_point() and a.numel() > 1 for a in operands
        )
        # Its shape and its values are made up, and on CUDA an index out of range ends the process.
        if computes or (len(operands) > 1 and _INDEXING.search(func.__name__)):
            raise Unsupported("it computes with its attention mask, outside transformers' interface and SDPA")
        result = super().__torch_function__(func, types, args, kwargs)
        for made in result if isinstance(result, tuple | list) else (result,):
            if isinstance(made, Carrier) and "handler" not in vars(made):
                made.handler = next(a for a in operands if isinstance(a, Carrier)).handler
        return result


def _route_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> Tensor:
    """For models from before the attention interface, which call SDPA themselves."""
    options = {"dropout": dropout_p, "scaling": more.get("scale"), "is_causal": False}
    backend = Backend("sdpa", sdpa_attention_forward, _NO_MODULE, (), options)
    return attn_mask.handler(backend, query, key, value).transpose(1, 2)


def carrier(model: nn.Module, handler: Handler, length: int, device: torch.device) -> Carrier:
    """Also wraps the backends that the model can reach now: one may be new since the last pass."""
    _wrap_backends(model)
    # NaN, so that an attention that escapes the wrapping cannot give a plausible answer.
    # The zero keeps older mask builders from taking it for "nothing is masked" and dropping it.
    values = torch.full((1, 1, 1, length), torch.nan, device=device)
    values[..., :1].zero_()
    mask = values.as_subclass(Carrier)
    mask.handler = handler
    return mask


@contextmanager
def watched(model: nn.Module) -> Iterator[set[nn.Module]]:
    """The modules that attend through transformers' interface in the block, whatever their mask."""
    _wrap_backends(model)
    seen: set[nn.Module] = set()
    _watchers.append(seen)
    try:
        yield seen
    finally:
        _watchers.pop()


def _wrap_backends(model: nn.Module) -> None:
    lookups = state.part(model, _Lookups, model)
    for table, key in lookups.slots(lookups.names()):
        if table.get(key) is not None:
            name = "eager" if key == _EAGER else key
            changes.wrap(table, key, f"{name} attention is wrapped", functools.partial(_routed, name))


class _Lookups:
    """Where a model's layers look for their attention, found in one walk through them."""

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(config): config for config in configs if config is not None}.values())
        classes = {cls for module in model.modules() for cls in type(module).__mro__}
        names = sorted({cls.__module__ for cls in classes})
        homes = [getattr(sys.modules.get(name), "__dict__", {}) for name in names]
        self._eager = [(home, _EAGER) for home in homes if _EAGER in home]
        # A model's file can have an interface of its own, with local overrides.
        interfaces = [ALL_ATTENTION_FUNCTIONS, *(home.get("ALL_ATTENTION_FUNCTIONS") for home in homes)]
        tables = [
            getattr(one, kind, None) for one in interfaces for kind in ("_local_mapping", "_global_mapping")
        ]
        self._tables = list({id(table): table for table in tables if table is not None}.values())

    def names(self) -> tuple[str, ...]:
        return tuple(getattr(config, "_attn_implementation", None) or "eager" for config in self._configs)

    def slots(self, names: tuple[str, ...]) -> list[_Slot]:
        return [(table, name) for name in dict.fromkeys(names) for table in self._tables] + self._eager


def implementations(model: nn.Module) -> tuple[str, ...]:
    return state.part(model, _Lookups, model).names()


def functions(model: nn.Module) -> list[Any]:
    """Those through which the model can attend now."""
    lookups = state.part(model, _Lookups, model)
    return [changes.unwrapped(table[key]) for table, key in lookups.slots(lookups.names()) if table.get(key)]


def backends(model: nn.Module) -> Hashable:
    """Changes when the model would attend through other code, and not when the same code is wrapped."""
    lookups = state.part(model, _Lookups, model)
    names = lookups.names()
    return names, tuple(code_of(table.get(key)) for table, key in lookups.slots(names))


def code_of(function: Any) -> Hashable:
    """Loading a kernel from the Hub registers a new closure or partial of the same code each time."""
    function = changes.unwrapped(function)
    function = getattr(function, "func", function)
    code: Any = getattr(function, "__code__", type(function))
    return code


def _routed(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def route(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, *a: Any, **k: Any
    ) -> Any:
        if isinstance(attention_mask, Carrier):
            return attention_mask.handler(Backend(name, stock, module, a, k), query, key, value), None
        for seen in _watchers:
            seen.add(module)
        return stock(module, query, key, value, attention_mask, *a, **k)

    return route
