"""A model's modules, listed once. Seeing that nothing has changed takes no walk through them."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, filterfalse, repeat
from operator import attrgetter, itemgetter
from typing import TypeVar, cast

from torch import Tensor, nn

from regraft.core import authors, state
from regraft.engine.model.protocols import LanguageModel
from regraft.upstream import peft

Derived = TypeVar("Derived")

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]
_CONTAINERS = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict}
_OF_A_CONTAINER = vars(nn.ParameterDict()).keys()


class Snapshot:
    """Some tables as they are now, and the `forward` of some modules and classes."""

    def __init__(self, tables: Sequence[dict], attributes: Sequence[dict], classes: Sequence[type]) -> None:
        self._empty, self._filled = list(filterfalse(None, tables)), list(filter(None, tables))
        self._attributes, self._classes = attributes, classes
        self._copies, self._forwards = list(map(dict, self._filled)), self._forwards_now()

    def is_current(self) -> bool:
        """No line of Python runs for each module: a model with adapters has thousands."""
        return (
            not any(self._empty) and self._filled == self._copies and self._forwards_now() == self._forwards
        )

    def _forwards_now(self) -> list[object]:
        own = map(dict.get, self._attributes, repeat("forward"))
        return [*own, *(inspect.getattr_static(cls, "forward") for cls in self._classes)]


class Structure:
    """A model's submodules. It is valid while each keeps its children, its hooks and its `forward`."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        del self.modules[""]  # the model is this object's key, and must be free to go
        modules, called = self.modules.values(), list(filterfalse(is_container, self.modules.values()))
        self._attributes = [vars(module) for module in called]
        self._tables: list[dict] = [model._modules, *(module._modules for module in modules)]
        self._derived: dict[Hashable, object] = {}
        # Embeddings get a new hook whenever checkpointing is turned on, and nothing goes around them.
        self.embeddings: nn.Module | None = None
        with contextlib.suppress(AttributeError, NotImplementedError):  # PEFT adapts any kind of module
            self.embeddings = cast(LanguageModel, model).get_input_embeddings()
        hooked = [vars(module) for module in called if module is not self.embeddings]
        self._tables += [*GLOBAL_HOOKS, *(own[name] for own in hooked for name in HOOK_TABLES)]
        self.weight_tables = [module._parameters for module in modules if module._parameters]
        self._classes = list(set(map(type, called)))
        self.as_listed = self.snapshot()

    def snapshot(self) -> Snapshot:
        return Snapshot(self._tables, self._attributes, self._classes)

    def derived(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """The result of `make`, kept for as long as this object is valid."""
        if key not in self._derived:
            self._derived[key] = make()
        return cast(Derived, self._derived[key])


def of(model: nn.Module) -> Structure:
    """The model's structure as it is now."""
    if not state.part(model, Structure, model).as_listed.is_current():
        state.drop(model, Structure)
    return state.part(model, Structure, model)


class ChangeDetector:
    """Sees a change to a weight, an adapter, a mode or a hook. Little Python runs for each module."""

    def __init__(self, structure: Structure, sees_embedding_hooks: bool = True) -> None:
        self._snapshot, self._modules = structure.snapshot(), structure.modules.values()
        self._adapted = list(map(vars, peft.adapted(self._modules)))
        hooked = (m for m in self._modules if sees_embedding_hooks or m is not structure.embeddings)
        self._hooks = [vars(module)[name] for module in hooked for name in HOOK_TABLES[:2]]
        # Offloading makes new weights at each call.
        tables = structure.weight_tables
        self._tables = [t for t in tables if not any(w is not None and w.is_meta for w in t.values())]
        weights = chain.from_iterable(map(dict.values, self._tables))
        self._weights = [weight for weight in weights if weight is not None and not weight.is_inference()]
        self._seen = self._read()

    def has_changed(self) -> bool:
        return not self._snapshot.is_current() or self._read() != self._seen

    def _read(self) -> list[object]:
        return [
            list(map(id, chain.from_iterable(map(dict.values, self._tables)))),
            list(map(attrgetter("_version"), self._weights)),
            list(map(Tensor.data_ptr, self._weights)),
            list(map(attrgetter("training"), self._modules)),
            sum(map(len, self._hooks)),
            list(map(itemgetter(peft.OFF), self._adapted)),
            peft.choices(self._adapted),
            [tuple(own["scaling"].values()) for own in self._adapted if isinstance(own.get("scaling"), dict)],
        ]


def is_container(module: nn.Module) -> bool:
    """Whether it only holds modules or weights, and cannot be called. With LoRA, half of all modules do."""
    return type(module) in _CONTAINERS and vars(module).keys() <= _OF_A_CONTAINER


def filled_hook_tables(modules: Iterable[nn.Module]) -> list[dict]:
    """The global ones and these modules', where they hold a hook."""
    own = chain.from_iterable(map(attrgetter(*HOOK_TABLES), modules))
    return list(filter(None, chain(GLOBAL_HOOKS, own)))


def runs_own_forward(module: nn.Module) -> bool:
    """Whether its class's `forward` or a Hub kernel for it runs, at most behind a device hook."""
    if "forward" not in vars(module):
        return True
    inner = vars(module).get("_old_forward") if _has_device_hook(module) else None
    return getattr(inner, "__func__", None) is type(module).forward or runs_hub_kernel(module)


def runs_hub_kernel(module: nn.Module) -> bool:
    """Whether the `kernels` package has given it another `forward`, which nobody has wrapped since."""
    own = vars(module)
    forward = own.get("_old_forward" if _has_device_hook(module) else "forward")
    if "_kernel_repo" not in own or not inspect.ismethod(forward) or forward.__self__ is not module:
        return False
    return not hasattr(forward, "__wrapped__") and forward.__name__ == "forward"


def can_be_bypassed(module: nn.Module) -> bool:
    """Whether nobody would miss a call of this module."""
    hooks = *GLOBAL_HOOKS, *(vars(module)[name] for name in HOOK_TABLES)
    return runs_own_forward(module) and not any(hooks)


def only_zero_watches(module: nn.Module) -> bool:
    """As `can_be_bypassed`, but for the hooks that ZeRO-3 puts on every module."""
    hooks = chain.from_iterable(vars(module)[name].values() for name in HOOK_TABLES)
    is_zeros = all(authors.home(hook).startswith("deepspeed.") for hook in hooks)
    return is_zeros and runs_own_forward(module) and not any(GLOBAL_HOOKS)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it is an `nn.Linear` with an ordinary weight, whose matmul may be done in its place."""
    if type(module) is not nn.Linear or not can_be_bypassed(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.is_floating_point()


def is_plain_when_called(module: nn.Module) -> bool:
    """As `is_plain_linear`, but FSDP2 may shard the weight outside the call of a module above."""
    if type(module) is not nn.Linear or not can_be_bypassed(module):
        return False
    weight = module.weight
    return is_plain_linear(module) or (
        type(getattr(weight, "_local_tensor", None)) is Tensor and weight.is_floating_point()
    )


def _has_device_hook(module: nn.Module) -> bool:
    """Whether accelerate wraps its `forward`, and only to move the inputs to where its weights are."""
    hook = vars(module).get("_hf_hook")
    wrapper = getattr(vars(module).get("forward"), "func", None)
    return getattr(wrapper, "__module__", None) == "accelerate.hooks" and all(
        type(part).__name__ == "AlignDevicesHook" and not vars(part)["offload"]
        for part in getattr(hook, "hooks", [hook])
    )
