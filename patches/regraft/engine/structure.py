"""A model's modules, listed once. Seeing that nothing has changed takes no walk through them."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from itertools import filterfalse, repeat
from typing import Any, TypeVar

from torch import nn

from regraft.core import state

Derived = TypeVar("Derived")
Table = dict[Any, Any]

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


class Look:
    """Some tables as they are now, and the `forward` of some modules and classes."""

    def __init__(
        self, tables: Sequence[Table], attributes: Sequence[Table] = (), classes: Sequence[type] = ()
    ) -> None:
        self._empty, self._filled = list(filterfalse(None, tables)), list(filter(None, tables))
        self._attributes, self._classes = attributes, classes
        self._copies, self._forwards = list(map(dict, self._filled)), self._forwards_now()

    def holds(self) -> bool:
        """No line of Python runs for each module: a model with adapters has thousands."""
        return (
            not any(self._empty) and self._filled == self._copies and self._forwards_now() == self._forwards
        )

    def _forwards_now(self) -> list[Any]:
        own = map(dict.get, self._attributes, repeat("forward"))
        return [*own, *(inspect.getattr_static(cls, "forward") for cls in self._classes)]


class Structure:
    """Valid while every module keeps its children, its hooks and its `forward`."""

    def __init__(self, model: Any) -> None:
        self.modules = dict(model.named_modules())
        del self.modules[""]  # the model is this object's key, and must be free to go
        self._attributes = [vars(module) for module in self.modules.values()]
        self._tables: list[Table] = [model._modules, *(own["_modules"] for own in self._attributes)]
        self._derived: dict[Hashable, Any] = {}
        # Embeddings get a new hook whenever checkpointing is turned on, and nothing goes around them.
        self.embeddings: nn.Module | None = None
        with contextlib.suppress(AttributeError, NotImplementedError):  # PEFT adapts any kind of module
            self.embeddings = model.get_input_embeddings()
        hooked = [vars(module) for module in self.modules.values() if module is not self.embeddings]
        self._tables += [*GLOBAL_HOOKS, *(own[name] for own in hooked for name in HOOK_TABLES)]
        self.weight_tables = [own["_parameters"] for own in self._attributes if own["_parameters"]]
        self._classes = list({type(module) for module in self.modules.values()})
        self.seen = self.look()

    def look(self) -> Look:
        return Look(self._tables, self._attributes, self._classes)

    def derived(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """A decision that holds for as long as this object does."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


def of(model: object) -> Structure:
    if not state.part(model, Structure, model).seen.holds():
        state.drop(model, Structure)
    return state.part(model, Structure, model)


def runs_own_forward(module: nn.Module) -> bool:
    """Whether its class's `forward` or a Hub kernel for it runs, at most behind a device hook."""
    if "forward" not in vars(module):
        return True
    inner = vars(module).get("_old_forward") if has_device_hook(module) else None
    return getattr(inner, "__func__", None) is type(module).forward or runs_hub_kernel(module)


def runs_hub_kernel(module: nn.Module) -> bool:
    """Whether the `kernels` package has given it another `forward`, which nobody has wrapped since."""
    own = vars(module)
    forward = own.get("_old_forward" if has_device_hook(module) else "forward")
    if "_kernel_repo" not in own or not inspect.ismethod(forward) or forward.__self__ is not module:
        return False
    return not hasattr(forward, "__wrapped__") and forward.__name__ == "forward"


def has_device_hook(module: nn.Module) -> bool:
    """Whether accelerate wraps its `forward`, and only to move the inputs to where its weights are."""
    hook = vars(module).get("_hf_hook")
    wrapper = getattr(vars(module).get("forward"), "func", None)
    is_accelerates = getattr(wrapper, "__module__", None) == "accelerate.hooks"
    return is_accelerates and all(
        type(part).__name__ == "AlignDevicesHook" and not part.offload
        for part in getattr(hook, "hooks", [hook])
    )


def can_be_bypassed(module: nn.Module) -> bool:
    """Whether nobody would miss a call of this module."""
    hooks = *GLOBAL_HOOKS, *(vars(module)[name] for name in HOOK_TABLES)
    return runs_own_forward(module) and not any(hooks)
