"""Send a model's attention calls to our own function when, and only when, its mask is a carrier.

The model's configuration is never touched: the backends that transformers looks up are wrapped, and
pass every other call through. They stay wrapped because gradient checkpointing runs layers again
during the backward pass. The handler travels on the mask, the one argument that every model hands on.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from regraft.scoring.unsupported import Unsupported

_EAGER = "eager_attention_forward"
_NO_MODULE = nn.Module()
_undo: list[Callable[[], None]] = []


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
        extras = ("position_bias", "s_aux", "head_mask")
        plain = not self.args and all(self.options.get(name) is None for name in extras)
        return self.name == "sdpa" and plain and not self.options.get("dropout")


Handler = Callable[[Backend, Tensor, Tensor, Tensor], Tensor]


class Carrier(Tensor):
    """A [1, 1, 1, N] mask that keeps its handler through `detach`, `to` and whatever else is done to it."""

    handler: Handler

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            return _route_sdpa(*args, **kwargs or {})
        operands = [a for a in tree_leaves((args, kwargs)) if isinstance(a, Tensor)]
        if any(not isinstance(a, Carrier) and a.is_floating_point() and a.numel() > 1 for a in operands):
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


def carrier(handler: Handler, length: int, device: torch.device) -> Carrier:
    # NaN, so that an attention that escapes the wrapping cannot give a plausible answer.
    # The zero keeps older mask builders from taking it for "nothing is masked" and dropping it.
    values = torch.full((1, 1, 1, length), torch.nan, device=device)
    values[..., 0] = 0
    mask = values.as_subclass(Carrier)
    mask.handler = handler
    return mask


def install(model: nn.Module) -> None:
    """Wrap the backends that this model's layers can reach."""
    for name in set(_implementations(model)) & set(ALL_ATTENTION_FUNCTIONS):
        stock = ALL_ATTENTION_FUNCTIONS[name]
        if not hasattr(stock, "routes_carriers"):
            _replace(functools.partial(ALL_ATTENTION_FUNCTIONS.register, name), name, stock)
            if ALL_ATTENTION_FUNCTIONS[name] is stock:  # a local override hides what is registered
                _replace(functools.partial(ALL_ATTENTION_FUNCTIONS.__setitem__, name), name, stock)
    homes = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    for home in map(sys.modules.get, homes):
        stock = getattr(home, "__dict__", {}).get(_EAGER)
        if stock is not None and not hasattr(stock, "routes_carriers"):
            _replace(functools.partial(setattr, home, _EAGER), "eager", stock)


def uninstall() -> None:
    while _undo:
        _undo.pop()()


def _implementations(model: nn.Module) -> Iterator[str]:
    for module in model.modules():
        if name := getattr(vars(module).get("config"), "_attn_implementation", None):
            yield name


def _replace(assign: Callable[[Any], None], name: str, stock: Callable[..., Any]) -> None:
    @functools.wraps(stock)
    def route(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, *a: Any, **k: Any
    ) -> Any:
        if isinstance(attention_mask, Carrier):
            return attention_mask.handler(Backend(name, stock, module, a, k), query, key, value), None
        return stock(module, query, key, value, attention_mask, *a, **k)

    route.routes_carriers = True  # type: ignore[attr-defined]
    assign(route)
    _undo.append(lambda: assign(stock))
