"""Send a model's attention calls to a handler of ours when, and only when, its mask is a `CarrierMask`.

The model's config is never touched: the backends that transformers looks up are wrapped, and pass every other
call through. They stay wrapped because gradient checkpointing runs layers again during the backward pass.
The handler travels on the mask, which is the one argument that every model hands on.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward  # noqa: F401 (pins `_EAGER`)

from regraft.core import changes, state
from regraft.engine.errors import Unsupported
from regraft.engine.model.protocols import AttentionLayer, Inputs

AttentionFunction = Callable[..., tuple]

_EAGER = "eager_attention_forward"
_INDEXING = re.compile(r"index|gather|scatter|take|put|embedding|etitem__")
_NO_MODULE = nn.Module()
_watchers: list[set[nn.Module]] = []


@dataclass(frozen=True)
class Backend:
    """The attention that the model was loaded with, bound to one call's module and options."""

    name: str
    function: AttentionFunction
    module: nn.Module
    args: tuple[object, ...]
    options: Inputs

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: object, **more: object) -> Tensor:
        """[batch, heads, length, size] in, [batch, length, heads, size] out."""
        return self.function(self.module, query, key, value, mask, *self.args, **(self.options | more))[0]

    @property
    def is_plain_sdpa(self) -> bool:
        """Whether this call is softmax(scale q k) v and nothing more."""
        if self.function is not sdpa_attention_forward or self.args:  # whatever name it is registered under
            return False
        extras = ("position_bias", "s_aux", "head_mask")
        return all(self.options.get(name) is None for name in extras) and not self.options.get("dropout")

    @property
    def is_flash(self) -> bool:
        return "flash" in self.name  # transformers' own test, which covers kernels from the Hub


Handler = Callable[[Backend, Tensor, Tensor, Tensor], Tensor]
Attend = Callable[[Backend, Tensor, Tensor, Tensor, int | None], Tensor]  # the last is the sliding window
WindowRule = Callable[[Backend], int | None]


def window_by_keyword(backend: Backend) -> int | None:
    return backend.options.get("sliding_window") or None


def window_by_config(backend: Backend) -> int | None:
    layer = cast(AttentionLayer, backend.module)
    kinds = getattr(layer.config, "layer_types", None)
    return None if kinds and "sliding" not in kinds[layer.layer_idx] else layer.config.sliding_window


def window_by_both(backend: Backend) -> int | None:
    """The layer says whether it has a window, and the mask is made from the config."""
    return window_by_keyword(backend) and cast(AttentionLayer, backend.module).config.sliding_window


def no_window(backend: Backend) -> None:
    return None


# The ways in which models say which layers have a sliding window. The probe finds which one holds.
WINDOW_RULES = window_by_keyword, window_by_config, window_by_both, no_window


class KvNumbering:
    """Numbers a pass's keys. A layer that shares KV, as in Gemma 4, is given an earlier layer's tensor."""

    def __init__(self) -> None:
        self._numbers = WeakIdKeyDictionary()  # weak, or all keys would outlive checkpointing
        self._count = 0

    def of(self, key: Tensor) -> int:
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = self._count
            self._count += 1
        return number


class CarrierMask(Tensor):
    """A [1, 1, 1, N] mask that keeps its handler through `detach`, `to` and whatever else is done to it."""

    handler: Handler

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence = (), kwargs: Any = None) -> object:
        if func is nn.functional.scaled_dot_product_attention:
            return _dispatch_sdpa(*args, **kwargs or {})
        operands = [a for a in tree_leaves((args, kwargs)) if isinstance(a, Tensor)]
        computes = any(not isinstance(a, cls) and a.is_floating_point() and a.numel() > 1 for a in operands)
        # Its shape and its values are made up, and on CUDA an index out of range ends the process.
        if computes or (len(operands) > 1 and _INDEXING.search(func.__name__)):
            place = f"in {_caller()}, outside transformers' interface and SDPA"
            raise Unsupported(f"it computes with its attention mask {place}")
        result = super().__torch_function__(func, types, args, kwargs)
        for made in result if isinstance(result, tuple | list) else (result,):
            if isinstance(made, cls) and "handler" not in vars(made):
                made.handler = next(a for a in operands if isinstance(a, cls)).handler
        return result


def _caller() -> str:
    """The function that has called torch."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    theirs = (
        x for x in frames if x.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "regraft")
    )
    return next(theirs).f_code.co_qualname


def _dispatch_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    """For models from before the attention interface, which call SDPA themselves."""
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args, strict=False)) | kwargs
    options = {"dropout": given.get("dropout_p", 0.0), "scaling": given.get("scale"), "is_causal": False}
    backend = Backend("sdpa", sdpa_attention_forward, _NO_MODULE, (), options)
    return given["attn_mask"].handler(backend, given["query"], given["key"], given["value"]).transpose(1, 2)


def carrier_mask(model: nn.Module, handler: Handler, length: int, device: torch.device) -> CarrierMask:
    """The mask for a pass. This also wraps the backends that the model can reach now: one may be new."""
    _wrap_backends(model)
    # NaN, so that an attention that escapes the wrapping cannot give a plausible answer.
    # The zero keeps older mask builders from taking it for "nothing is masked" and dropping it.
    values = torch.full((1, 1, 1, length), torch.nan, device=device)
    values[..., :1].zero_()
    mask = values.as_subclass(CarrierMask)
    mask.handler = handler
    return mask


@contextmanager
def attending_modules(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Collect the modules that attend through transformers' interface in the block, whatever their mask."""
    _wrap_backends(model)
    _watchers.append(set())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def implementations(model: nn.Module) -> tuple[str, ...]:
    """The `attn_implementation` of each of the model's configs."""
    return state.part(model, _Registries, model).names()


def functions(model: nn.Module) -> list[AttentionFunction]:
    """The functions through which the model can attend now."""
    slots = state.part(model, _Registries, model).slots()
    return [changes.unwrapped(table[key]) for table, key in slots if table.get(key)]


def backends_key(model: nn.Module) -> Hashable:
    """A value that changes when the model would attend through other code, and not when that is wrapped."""
    return implementations(model), tuple(map(code_of, functions(model)))


def code_of(function: object) -> object:
    """Loading a kernel from the Hub registers a new closure or partial of the same code each time."""
    function = changes.unwrapped(function)
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


class _Registries:
    """Where a model's layers look for their attention, found in one walk through them."""

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(config): config for config in configs if config is not None}.values())
        names = sorted({cls.__module__ for module in model.modules() for cls in type(module).__mro__})
        homes = [getattr(sys.modules.get(name), "__dict__", {}) for name in names]
        self._eager = [(home, _EAGER) for home in homes if _EAGER in home]
        # A model's file can have an interface of its own, with local overrides.
        interfaces = [ALL_ATTENTION_FUNCTIONS, *(home.get("ALL_ATTENTION_FUNCTIONS") for home in homes)]
        tables = [getattr(x, f"_{kind}_mapping", None) for x in interfaces for kind in ("local", "global")]
        self._tables = list({id(table): table for table in tables if table is not None}.values())

    def names(self) -> tuple[str, ...]:
        return tuple(getattr(config, "_attn_implementation", None) or "eager" for config in self._configs)

    def slots(self) -> list[tuple[dict[str, AttentionFunction], str]]:
        return [(table, name) for name in dict.fromkeys(self.names()) for table in self._tables] + self._eager


def _wrap_backends(model: nn.Module) -> None:
    for table, key in state.part(model, _Registries, model).slots():
        if table.get(key) is not None:
            name = "eager" if key == _EAGER else key
            changes.wrap(table, key, f"{name} attention is wrapped", functools.partial(_dispatching, name))


def _dispatching(name: str, stock: AttentionFunction) -> AttentionFunction:
    @functools.wraps(stock)
    def dispatch(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
    ) -> tuple:
        mask = args[0] if args else kwargs.pop("attention_mask", None)
        if isinstance(mask, CarrierMask):
            return mask.handler(Backend(name, stock, module, args[1:], kwargs), query, key, value), None
        for seen in _watchers:
            seen.add(module)
        return stock(module, query, key, value, mask, *args[1:], **kwargs)

    return dispatch
